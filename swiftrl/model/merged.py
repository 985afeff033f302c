"""Weights for sampling: LoRA merged into a scratch copy, so that the base weights are never written to."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn

ROWS_MEASURED = 32  # of each weight


class Rounding:
    """How much of the adapters' update is left once it is merged into half-precision weights."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def add(self, base: Tensor, exact: Tensor, rounded: Tensor) -> None:
        if rounded.dtype != torch.float32:
            base, exact, rounded = (tensor[:ROWS_MEASURED].float() for tensor in (base, exact, rounded))
            self._sums.append(torch.stack([(exact - base).square().sum(), (rounded - exact).square().sum()]))

    def take(self) -> float | None:
        """One less the rounding error's square over the update's, since the last call. None if there was no update."""
        sums, self._sums = self._sums, []
        update, error = torch.stack(sums).sum(dim=0).tolist() if sums else (0, 0)
        return max(0.0, 1 - error / update) if update else None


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
    model: nn.Module, repack_for_rows: int | None, leave: Collection[nn.Module], rounding: Rounding
) -> Iterator[None]:
    """Swap in merged layers, and put the trained ones back after. Adapters that cannot be merged run as they are."""
    swapped: list[tuple[nn.Module, str, nn.Module]] = []

    def swap_children(parent: nn.Module) -> None:
        for name, child in list(parent.named_children()):
            if child in leave:
                continue
            if (frozen := _frozen(child, repack_for_rows, rounding)) is not None:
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


def is_plain_lora(layer: Any) -> bool:
    """An adapter on a linear layer, quantised or not, that adds B times A and nothing else."""
    plain = isinstance(layer, lora.LoraLayer) and not layer.lora_variant and not any(layer.lora_bias.values())
    return plain and isinstance(layer.base_layer, nn.Linear) and not hasattr(layer, "parameter_name")


def _frozen(layer: Any, rows: int | None, rounding: Rounding) -> FrozenLinear | None:
    adapted = is_plain_lora(layer)
    base = layer.base_layer if adapted else layer
    if type(base) is not nn.Linear:
        return None
    repack = rows if _suits_onednn(base.weight) else None
    if not adapted and not repack:
        return None
    return FrozenLinear(merged_weight(base, base.weight, [layer] * adapted, rounding), base.bias, repack)


def _suits_onednn(weight: Tensor) -> bool:
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())  # AVX2 alone is not


def merged_weight(base: Any, weight: Tensor, adapters: Sequence[Any], rounding: Rounding) -> Tensor:
    """A weight of the layer `base` with these adapters' updates. Summed in float32, so that they are rounded once."""
    quantised = not weight.is_floating_point() and weight is getattr(base, "weight", None)
    weight = (dequantize_module_weight(base) if quantised else weight).detach()
    if not adapters:
        return weight
    merged = weight.float()
    with torch.autocast(weight.device.type, enabled=False):
        for layer in adapters:
            for name in filter(layer.r.__contains__, layer.active_adapters):
                if name in layer.lora_variant:
                    merged = layer.lora_variant[name].merge_safe(layer, name, merged)
                elif is_plain_lora(layer):
                    down, up = layer.lora_A[name].weight.float(), layer.lora_B[name].weight.float()
                    merged = torch.addmm(merged, up, down, alpha=layer.scaling[name])
                else:
                    merged = merged + layer.get_delta_weight(name)
    rounded = merged.to(weight.dtype)
    rounding.add(weight, merged, rounded)
    return rounded
