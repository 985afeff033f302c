"""A LoRA layer as three matrix products, with no other pass over its output.

PEFT scales the adapter's output and then adds it, which reads and writes the output twice more. Under mixed precision
it also keeps a copy of the input for each layer that reads it, and launches a kernel to cast each weight.
"""

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear

from swiftrl.distributed import shards
from swiftrl.model.merged import is_plain_lora

PREPARED = "swiftrl_prepared"  # a LoRA layer's attribute while its block runs: its weights from `_prepared`


def suits(layer: nn.Module) -> bool:
    """The weights are read directly, which neither quantised ones nor ZeRO-3 allow."""
    return type(layer) is lora.Linear and is_plain_lora(layer) and is_whole_linear(layer.base_layer)


def is_whole_linear(layer: object) -> bool:
    return type(layer) is nn.Linear and not shards.under_zero3(layer.weight)


def forward(layer: lora.Linear, x: Tensor) -> Tensor:
    if (name := _only_adapter(layer)) is None:
        return lora.Linear.forward(layer, x)
    base, device = layer.base_layer, x.device.type
    down, up = vars(layer).get(PREPARED) or _prepared([layer])[0]
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else base.weight.dtype
    rows = x.reshape(-1, x.size(-1)).to(dtype)
    narrow = linear(layer.lora_dropout[name](rows.to(down.dtype)), down)
    output = linear(narrow, up, None if base.bias is None else base.bias.to(up.dtype)).to(dtype)
    # The large product comes last, since gradient checkpointing recomputes only up to the last saved input.
    return output.addmm_(rows, base.weight.to(dtype).T).view(*x.shape[:-1], -1)


def block_forward(
    block: nn.Module, layers: set[lora.Linear], plain: Callable[..., object], /, *args: object, **keywords: object
) -> object:
    """Run an attention block or an MLP, with the weights of its LoRA `layers` prepared at once.

    While the sampler has swapped in merged weights, the block has none of those layers.
    """
    active = [layer for layer in block.children() if layer in layers and _only_adapter(layer)]
    for layer, weights in zip(active, _prepared(active), strict=True):
        vars(layer)[PREPARED] = weights
    try:
        return plain(*args, **keywords)
    finally:
        for layer in active:
            del vars(layer)[PREPARED]


def _only_adapter(layer: lora.Linear) -> str | None:
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    return names[0] if len(names) == 1 and not (layer.disable_adapters or layer.merged) else None


def _prepared(layers: list[lora.Linear]) -> list[tuple[Tensor, Tensor]]:
    """Each layer's A times its scale, and its B, in the precision of the products."""
    if not layers:
        return []
    named = [(layer, _only_adapter(layer)) for layer in layers]
    downs, scales = [layer.lora_A[name].weight for layer, name in named], [layer.scaling[name] for layer, name in named]
    ups, device = [layer.lora_B[name].weight for layer, name in named], downs[0].device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if dtype in (None, ups[0].dtype):
        return list(zip(_scaled_copies(downs, scales, dtype), ups, strict=True))
    copies = _scaled_copies(downs + ups, scales + [1.0] * len(ups), dtype)
    return list(zip(copies[: len(downs)], copies[len(downs) :], strict=True))


def _scaled_copies(weights: list[Tensor], scales: list[float], dtype: torch.dtype | None) -> tuple[Tensor, ...]:
    """ZeRO-1 and ZeRO-2 add up the ranks' gradients in their order of arrival, so it must be the same on all ranks.

    Autograd has no fixed order for the weights of one operation. A view of each weight gives it one.
    """
    views = [weight.view_as(weight) for weight in weights] if torch.is_grad_enabled() else weights
    copies: tuple[Tensor, ...] = _ScaledCopies.apply(scales, dtype, *views)
    return copies


class _ScaledCopies(torch.autograd.Function):
    """Two kernels each way for any number of weights."""

    @staticmethod
    def forward(ctx: Any, scales: list[float], dtype: torch.dtype | None, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.scales, ctx.dtypes = scales, [weight.dtype for weight in weights]
        copies = _cast(torch._foreach_mul(weights, scales), [dtype or own for own in ctx.dtypes])
        ctx.mark_non_differentiable(*(copy for copy, own in zip(copies, weights, strict=True) if not own.requires_grad))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(_cast(gradients, ctx.dtypes), ctx.scales)


def _cast(tensors: tuple[Tensor, ...], dtypes: list[torch.dtype]) -> tuple[Tensor, ...]:
    if [tensor.dtype for tensor in tensors] == dtypes:
        return tensors
    copies = tuple(torch.empty_like(tensor, dtype=dtype) for tensor, dtype in zip(tensors, dtypes, strict=True))
    torch._foreach_copy_(copies, tensors)
    return copies
