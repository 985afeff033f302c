"""The training step, and the trainers of TRL that it runs in. What a step learns is a `Method`."""
