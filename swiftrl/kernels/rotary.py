"""The rotary embedding in three kernels a tensor, forward and backward, in place of five and seven."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from swiftrl.packing.attention_interface import KEYWORD

NAME = "apply_rotary_pos_emb"  # of the function in each family's file
Rotary = Callable[..., tuple[Tensor, Tensor]]


def suits(module: nn.Module) -> bool:
    return "forward" not in vars(module) and _with_our_rotary(type(module).forward) is not None


def forward(attention: nn.Module, *args: object, **keywords: object) -> object:
    """Calls that are not on swiftrl's attention keep the decorators of the class's `forward`."""
    ours = _with_our_rotary(type(attention).forward) if KEYWORD in keywords else None
    return (ours or type(attention).forward)(attention, *args, **keywords)


@cache
def _with_our_rotary(class_forward: Callable[..., object]) -> Callable[..., object] | None:
    """A copy of an attention class's `forward`, in which the name of the rotary function means ours."""
    plain = inspect.unwrap(class_forward)
    if not isinstance(plain, FunctionType) or NAME not in plain.__code__.co_names:
        return None
    theirs: Any = plain.__globals__.get(NAME)
    if not _rotates_halves(theirs):
        return None
    names = plain.__globals__ | {NAME: partial(_apply, theirs)}
    copy = FunctionType(plain.__code__, names, plain.__name__, plain.__defaults__, plain.__closure__)
    copy.__kwdefaults__ = plain.__kwdefaults__
    return copy


def _rotates_halves(theirs: Rotary) -> bool:
    """Some families rotate neighbouring pairs, or take other arguments."""
    query, key, cos, sin = torch.arange(256.0, device="cpu").sin().view(4, 2, 2, 2, 8)
    try:
        got = torch.stack(theirs(query, key, cos[0], sin[0]))
    except Exception:  # whatever it raises, it is another function
        return False
    return torch.allclose(got, torch.stack(_apply(theirs, query, key, cos[0], sin[0])), atol=1e-5)


def _apply(theirs: Rotary, *args: Tensor, **keywords: object) -> tuple[Tensor, ...]:
    if len(args) != 4 or keywords:
        return theirs(*args, **keywords)
    query, key, cos, sin = args
    if cos.ndim != 3 or cos.size(2) != query.size(3) or cos.requires_grad:  # such as a rotation of part of each head
        return theirs(*args)
    cos, sin = cos[:, None], sin[:, None]
    return _Rotation.apply(query, key, cos, sin) if torch.is_grad_enabled() else _rotated((query, key), cos, sin)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return _rotated((query, key), cos, sin)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_rotated(gradients, cos, sin, transposed=True), None, None


def _rotated(tensors: tuple[Tensor, ...], cos: Tensor, sin: Tensor, transposed: bool = False) -> tuple[Tensor, ...]:
    sign = -1 if transposed else 1
    first_sin, second_sin = sin.chunk(2, dim=3)[::sign]
    outputs = tuple(x * cos for x in tensors)
    for x, output in zip(tensors, outputs, strict=True):
        (first, second), (first_output, second_output) = x.chunk(2, dim=3), output.chunk(2, dim=3)
        first_output.addcmul_(second, first_sin, value=-sign)
        second_output.addcmul_(first, second_sin, value=sign)
    return outputs
