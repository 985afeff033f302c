"""Weights for sampling: LoRA merged into a scratch copy, so that the base weights are never written to."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from swiftrl.model.merged import is_plain_lora, merged_weight


class FrozenLinear(nn.Module):
    """A linear layer for inference. With `rows`, its weight is packed for oneDNN, which is faster on few rows."""

    def __init__(self, weight: Tensor, bias: Tensor | None, rows: int | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows) if rows else weight
        self.bias = None if bias is None else bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(x.to(self.weight.dtype), self.weight, self.bias, "none", [], "")
        return nn.functional.linear(x, self.weight, self.bias)


@contextmanager
def merged_weights(model: nn.Module, repack_for_rows: int | None, leave: Collection[nn.Module]) -> Iterator[None]:
    """Swap in merged layers, and put the trained ones back after. Adapters that cannot be merged run as they are."""
    swapped: list[tuple[nn.Module, str, nn.Module]] = []

    def swap_children(parent: nn.Module, prefix: str) -> None:
        for name, child in list(parent.named_children()):
            if child in leave:
                continue
            if (frozen := _frozen(prefix + name, child, repack_for_rows)) is not None:
                swapped.append((parent, name, child))
                setattr(parent, name, frozen)
            elif not isinstance(child, BaseTunerLayer):
                swap_children(child, f"{prefix}{name}.")

    try:
        with torch.no_grad():
            swap_children(model, "")
        yield
    finally:
        for parent, name, child in swapped:
            setattr(parent, name, child)


def _frozen(path: str, layer: Any, rows: int | None) -> nn.Module | None:
    if isinstance(layer, TrainableTokensWrapper):  # it would copy the whole table for every token
        plain = copy.copy(layer.original_module)
        plain._parameters = plain._parameters | {"weight": nn.Parameter(layer.weight, requires_grad=False)}
        return _frozen(path, plain, rows) or plain
    adapted = is_plain_lora(layer)
    base = layer.base_layer if adapted else layer
    if type(base) is not nn.Linear:
        return None
    repack = rows if _suits_onednn(base.weight) else None
    if not adapted and not repack:
        return None
    weight = merged_weight(f"{path}.weight", base, base.weight, [layer] if adapted else [])
    return FrozenLinear(weight, base.bias, repack)


def _suits_onednn(weight: Tensor) -> bool:
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())  # AVX2 alone is not
