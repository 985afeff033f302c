"""Linear layers for sampling: LoRA merged into a scratch copy, so that the base weights are never written to."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn


class FrozenLinear(nn.Module):
    """With `rows`, the weight is laid out for oneDNN, which is several times faster than F.linear on a few rows."""

    def __init__(self, weight: Tensor, bias: Tensor | None, rows: int | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows) if rows else weight
        self.bias = None if bias is None else bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(x.to(self.weight.dtype), self.weight, self.bias, "none", [], "")
        return nn.functional.linear(x, self.weight, self.bias)


@contextmanager
def merged_weights(
    model: nn.Module, repack_for_rows: int | None = None, leave: Collection[nn.Module] = ()
) -> Iterator[None]:
    """Swap in merged layers, and put the trained ones back after. Adapters that cannot be merged run as they are."""
    swapped: list[tuple[nn.Module, str, nn.Module]] = []

    def swap_children(parent: nn.Module) -> None:
        for name, child in list(parent.named_children()):
            if child in leave:
                continue
            if (frozen := _frozen(child, repack_for_rows)) is not None:
                swapped.append((parent, name, child))
                setattr(parent, name, frozen)
            elif not isinstance(child, BaseTunerLayer):
                swap_children(child)

    try:
        with torch.no_grad():
            swap_children(model)
        yield
    finally:
        for parent, name, child in swapped:
            setattr(parent, name, child)


def _frozen(layer: Any, rows: int | None) -> FrozenLinear | None:
    adapted = type(layer) is lora.Linear and not layer.lora_variant and not any(layer.lora_bias.values())
    base = layer.base_layer if adapted else layer
    if type(base) is not nn.Linear:
        return None
    repack = rows if base.weight.is_cpu and torch.backends.mkldnn.is_available() else None
    if not adapted and not repack:
        return None
    return FrozenLinear(merged_weight(layer) if adapted else base.weight.detach(), base.bias, repack)


def merged_weight(layer: Any) -> Tensor:
    """Summed in float32, so that the update is rounded once."""
    weight = layer.base_layer.weight.detach()
    merged = weight.float()
    with torch.autocast(weight.device.type, enabled=False):
        for name in layer.active_adapters:
            if name in layer.lora_A:
                down, up = layer.lora_A[name].weight.float(), layer.lora_B[name].weight.float()
                merged = torch.addmm(merged, up, down, alpha=layer.scaling[name])
    return merged.to(weight.dtype)
