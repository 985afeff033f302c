"""A LoRA layer as three matrix products, with no other pass over its output.

PEFT scales the adapter's output and then adds it, which reads and writes the output twice more. Under mixed precision
it also keeps a copy of the input for each layer that reads it.
"""

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear

from swiftrl.distributed import shards
from swiftrl.model.merged import is_plain_lora


def suits(layer: nn.Module) -> bool:
    """The weights are read directly, which neither quantised nor sharded ones allow."""
    return type(layer) is lora.Linear and is_plain_lora(layer) and is_whole_linear(layer.base_layer)


def is_whole_linear(layer: object) -> bool:
    return type(layer) is nn.Linear and not shards.is_sharded(layer.weight)


def forward(layer: lora.Linear, x: Tensor) -> Tensor:
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.disable_adapters or layer.merged or len(names) != 1:
        return lora.Linear.forward(layer, x)
    base, name, device = layer.base_layer, names[0], x.device.type
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    mixed = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if mixed else base.weight.dtype
    rows = x.reshape(-1, x.size(-1)).to(dtype)
    narrow = linear(layer.lora_dropout[name](rows if mixed else rows.to(down.dtype)), down) * layer.scaling[name]
    output = linear(narrow, up, None if base.bias is None else base.bias.to(up.dtype)).to(dtype)
    # The large product comes last, since gradient checkpointing recomputes only up to the last saved input.
    return output.addmm_(rows, base.weight.to(dtype).T).view(*x.shape[:-1], -1)
