"""Telling whether a module computes as a known one does. Most families copy Llama's code under names of their own."""

from types import CodeType

from torch import nn


def is_written_like(module: nn.Module, known: type[nn.Module], *methods: str) -> bool:
    """Whether its `forward` and these methods have the bytecode of `known`'s, and nothing has replaced `forward`."""
    pairs = [(getattr(type(module), name, None), getattr(known, name)) for name in ("forward", *methods)]
    return "forward" not in vars(module) and all(_bytecode(own) == _bytecode(other) for own, other in pairs)


def _bytecode(function: object) -> tuple[object, ...] | None:
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType):
        return None
    numbers = [constant for constant in code.co_consts if isinstance(constant, int | float)]
    return code.co_code, code.co_names, code.co_argcount, numbers
