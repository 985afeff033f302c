"""Weights for sampling: LoRA merged into a scratch copy, so that the base weights are never written to.

In that copy, projections that read the same input are one matrix.
"""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from swiftrl.model.merged import is_plain_lora, merged_weight

FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # children of one module, with the same input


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


class FusedLinear:
    """Several linear layers in one matrix product. The first to be called computes the outputs of all."""

    def __init__(self, weights: list[Tensor], biases: list[Tensor | None], rows: int | None) -> None:
        self.sizes = [len(weight) for weight in weights]
        filled = [own.new_zeros(len(own)) if bias is None else bias for own, bias in zip(weights, biases, strict=True)]
        has_bias = any(bias is not None for bias in biases)
        self.linear = FrozenLinear(torch.cat(weights), torch.cat(filled) if has_bias else None, rows)
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # the input and the output of each part not yet called

    def output(self, part: int, x: Tensor) -> Tensor:
        if part not in self._waiting or self._waiting[part][0] is not x:
            outputs = self.linear.forward(x).split(self.sizes, dim=-1)
            self._waiting = {index: (x, output) for index, output in enumerate(outputs)}
        return self._waiting.pop(part)[1]


class FusedPart(nn.Module):
    def __init__(self, fused: FusedLinear, part: int) -> None:
        super().__init__()
        self.fused, self.part = fused, part

    def forward(self, x: Tensor) -> Tensor:
        return self.fused.output(self.part, x)


@contextmanager
def merged_weights(model: nn.Module, repack_for_rows: int | None, leave: Collection[nn.Module]) -> Iterator[None]:
    """Swap in merged layers, and put the trained ones back after. Adapters that cannot be merged run as they are.

    Without `repack_for_rows`, no layer is fused or repacked, so a model can still read its `weight`.
    """
    swapped: list[tuple[nn.Module, str, nn.Module]] = []

    def swap_children(parent: nn.Module, prefix: str) -> None:
        fused = _fused(parent, prefix, repack_for_rows) if repack_for_rows else {}
        for name, child in list(parent.named_children()):
            if child in leave:
                continue
            if (frozen := fused.get(name) or _frozen(prefix + name, child, repack_for_rows)) is not None:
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


def _fused(parent: nn.Module, prefix: str, rows: int) -> dict[str, nn.Module]:
    """The stand-ins for a module's children, by name. Only layers that are copied in any case are fused."""
    parts: dict[str, nn.Module] = {}
    for names in FUSED:
        layers: list[Any] = [getattr(parent, name, None) for name in names]
        if not all(_is_copied(layer, rows) for layer in layers):
            continue
        weights = [_weight(prefix + name, layer) for name, layer in zip(names, layers, strict=True)]
        if len({(weight.size(1), weight.dtype, weight.device) for weight in weights}) == 1:
            repack = rows if _suits_onednn(weights[0]) else None
            fused = FusedLinear(weights, [_base(layer).bias for layer in layers], repack)
            parts |= {name: FusedPart(fused, index) for index, name in enumerate(names)}
    return parts


def _frozen(path: str, layer: Any, rows: int | None) -> nn.Module | None:
    if isinstance(layer, TrainableTokensWrapper):  # it would copy the whole table for every token
        plain = copy.copy(layer.original_module)
        plain._parameters = plain._parameters | {"weight": nn.Parameter(layer.weight, requires_grad=False)}
        return _frozen(path, plain, rows) or plain
    if not _is_copied(layer, rows):
        return None
    base = _base(layer)
    return FrozenLinear(_weight(path, layer), base.bias, rows if _suits_onednn(base.weight) else None)


def _is_copied(layer: Any, rows: int | None) -> bool:
    """Whether it has an adapter to merge, or a weight to repack."""
    base = _base(layer)
    return type(base) is nn.Linear and (base is not layer or bool(rows and _suits_onednn(base.weight)))


def _base(layer: Any) -> Any:
    return layer.base_layer if is_plain_lora(layer) else layer


def _weight(path: str, layer: Any) -> Tensor:
    base = _base(layer)
    return merged_weight(f"{path}.weight", base, base.weight, [] if base is layer else [layer])


def _suits_onednn(weight: Tensor) -> bool:
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())  # AVX2 alone is not
