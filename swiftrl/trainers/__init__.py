"""Thin subclasses of TRL's trainers. TRL keeps the losses; these decide what goes into each forward pass."""
