"""Importing torch and the trainers quickly, and making other tools' module names importable."""

import gc
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec


@cache
def import_and_freeze_gc(*names: str) -> None:
    """Import modules and hide their millions of objects from the garbage collector, which DeepSpeed often runs."""
    gc.disable()
    try:
        for name in names:
            import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def install_modules(paths: Iterable[str], names: Mapping[str, object]) -> None:
    """Create modules in this process alone, each of which has all these names. Parents must come first."""
    for path in paths:
        module = sys.modules[path] = module_from_spec(ModuleSpec(path, loader=None, is_package=True))
        vars(module).update(names)
        parent, _, child = path.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
