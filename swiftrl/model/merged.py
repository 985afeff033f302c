"""A weight with its adapters merged in, as a new tensor, for sampling and export."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners import lora
from peft.utils.integrations import dequantize_module_weight
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from swiftrl.model.rounding import round_stochastically


def is_plain_lora(layer: Any) -> bool:
    """Whether `layer` is a LoRA layer on a linear layer, quantised or not, that adds only B times A."""
    plain = isinstance(layer, lora.LoraLayer) and not layer.lora_variant and not any(layer.lora_bias.values())
    return plain and isinstance(layer.base_layer, nn.Linear) and not hasattr(layer, "parameter_name")


def merged_weight(name: str, base: nn.Module, weight: Tensor, adapters: Sequence[lora.LoraLayer]) -> Tensor:
    """A weight of the layer `base` with these adapters' updates, summed in float32 and rounded stochastically.

    The weight's `name` seeds the rounding, so ranks, engines, resumed runs and exports all get the same values.
    """
    quantised = not weight.is_floating_point() and weight is getattr(base, "weight", None)
    weight = (dequantize_module_weight(base) if quantised else weight).detach()
    if not adapters:
        return weight
    if isinstance(adapters[0], TrainableTokensWrapper):  # its rows replace the base's, as they do in training
        return adapters[0].weight.detach()
    merged = weight.float()
    with torch.autocast(weight.device.type, enabled=False):
        for layer in adapters:
            for active in filter(layer.r.__contains__, layer.active_adapters):
                if active in layer.lora_variant:
                    merged = layer.lora_variant[active].merge_safe(layer, active, merged)
                elif is_plain_lora(layer):
                    down, up = layer.lora_A[active].weight.float(), layer.lora_B[active].weight.float()
                    merged = torch.addmm(merged, up, down, alpha=layer.scaling[active])
                else:
                    merged = merged + layer.get_delta_weight(active)
    return round_stochastically(merged.detach().float(), weight.dtype, name)
