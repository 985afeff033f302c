"""A weight with its adapters merged in, as a new tensor, for sampling and export."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners import lora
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


def is_plain_lora(layer: Any) -> bool:
    """An adapter on a linear layer, quantised or not, that adds B times A and nothing else."""
    plain = isinstance(layer, lora.LoraLayer) and not layer.lora_variant and not any(layer.lora_bias.values())
    return plain and isinstance(layer.base_layer, nn.Linear) and not hasattr(layer, "parameter_name")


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
