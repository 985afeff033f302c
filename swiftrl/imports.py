"""Importing torch and the trainers makes millions of objects that never die."""

import gc
from functools import cache
from importlib import import_module


@cache
def import_and_freeze_gc(*names: str) -> None:
    """The collector is kept away from them. It would visit each on every full pass, and DeepSpeed asks for many."""
    gc.disable()
    try:
        for name in names:
            import_module(name)
    finally:
        gc.freeze()
        gc.enable()
