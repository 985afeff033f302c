"""The ways of learning, one to a file. Each is a `Method`, and has a row in `options/method_table.py`."""
