"""Thin subclasses of TRL's trainers. They decide what goes into each pass, and add the losses that TRL lacks."""
