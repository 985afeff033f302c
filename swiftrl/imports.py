"""Importing torch and the trainers, which creates millions of objects that live as long as the process."""

import gc
from functools import cache
from importlib import import_module


@cache
def import_and_freeze_gc(*names: str) -> None:
    """Import modules and hide their objects from the garbage collector, whose full passes DeepSpeed often forces."""
    gc.disable()
    try:
        for name in names:
            import_module(name)
    finally:
        gc.freeze()
        gc.enable()
