"""The policy's weights as another engine loads them: merged, named as in a checkpoint, and a layer at a time."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from swiftrl.distributed import shards
from swiftrl.model.merged import is_plain_lora, merged_weight
from swiftrl.model.parts import Parts

LAYER = re.compile(r"(.*?)\.(\d+)\.")  # matches the ModuleList that holds a weight's layer, and the layer's index


@dataclass(eq=False)
class Entry:
    """One tensor of the model as it would be without adapters."""

    name: str
    layer: nn.Module
    tensor: Tensor
    merged: list[LoraLayer] = field(default_factory=list)  # the adapter layers that are merged into it
    apart: LoraLayer | None = None  # the adapter layer that is sent unmerged, for the engine to apply

    @property
    def needs(self) -> list[Tensor]:
        return [self.tensor, *(p for layer in self.merged for p in _adapter_parameters(layer))]

    def value(self) -> Tensor:
        return merged_weight(self.name, self.layer, shards.whole(self.tensor), self.merged)

    @property
    def fused_with(self) -> tuple[str, int | None]:
        """A key for the weights that are sent together: an engine fuses layers with one input, such as q, k and v."""
        path = self.name.rpartition(".")[0]
        width = getattr(self.layer, "in_features", None)
        return (path.rpartition(".")[0], width) if width else (path, None)


class Weights:
    def __init__(self, model: PreTrainedModel, batches: int | None, adapters_apart: bool) -> None:
        """`batches` is how many gathers a list of layers takes. By default each layer has its own."""
        self.model, self.batches = model, batches
        entries = list(_entries(model, ""))
        paths = {module: name for name, module in model.named_modules()}
        embedding, head = (
            next(entry for entry in entries if entry.name == f"{paths[layer]}.weight")
            for layer in (model.get_input_embeddings(), model.get_output_embeddings())
        )
        self.tied = head.tensor is embedding.tensor and set(head.needs) == set(embedding.needs)
        self.entries = [entry for entry in entries if not (self.tied and entry is head)]
        parts = Parts(model)
        for entry in self.entries:
            # vLLM ignores a vision tower's adapters, so those are always merged.
            alone = len(entry.merged) == 1 and is_plain_lora(entry.merged[0]) and "default" in entry.merged[0].r
            if adapters_apart and alone and parts.of(entry.name) == "llm":
                entry.apart = entry.merged.pop()
        trained = {entry.fused_with for entry in self.entries if any(p.requires_grad for p in entry.needs)}
        self._changing = {entry for entry in self.entries if entry.fused_with in trained}

    @property
    def adapter_rank(self) -> int:
        """The highest rank among the adapters that are sent unmerged, or 0 if there are none."""
        return max((max(entry.apart.r.values()) for entry in self.entries if entry.apart), default=0)

    def buckets(self, whole: bool, wanted: bool = True) -> Iterator[dict[str, Tensor]]:
        """Yield all weights, or only the trained ones. Every rank must iterate; unless `wanted`, it only gathers."""
        sent = set(self.entries) if whole else self._changing
        for _, members in groupby([entry for entry in self.entries if entry in sent or entry.apart], self._batch):
            batch = list(members)
            needed = [p for entry in batch if entry in sent for p in entry.needs]
            needed += [p for entry in batch if entry.apart for p in _adapter_parameters(entry.apart)]
            with shards.gathered(needed):
                if wanted:
                    for _, layer in groupby(batch, _layer):
                        yield self._bucket(list(layer), sent)

    @torch.no_grad()
    def _bucket(self, entries: list[Entry], sent: set[Entry]) -> dict[str, Tensor]:
        weights = {entry.name: entry.value() for entry in entries if entry in sent}
        bucket = revert_weight_conversion(self.model, weights)
        for entry in entries:
            if layer := entry.apart:
                (active,), path = layer.active_adapters, entry.name.removesuffix(".weight")
                bucket[f"{path}.lora_A.weight"] = layer.lora_A[active].weight.detach().clone()
                bucket[f"{path}.lora_B.weight"] = layer.lora_B[active].weight.float() * layer.scaling[active]
        return dict(bucket)

    def _batch(self, entry: Entry) -> tuple[str, int]:
        layers, index = _layer(entry)
        if index < 0 or not self.batches:
            return layers, index
        return layers, index // math.ceil(len(self.model.get_submodule(layers)) / self.batches)


def _layer(entry: Entry) -> tuple[str, int]:
    found = LAYER.match(entry.name)
    return (found[1], int(found[2])) if found else (entry.name.rpartition(".")[0], -1)


def _adapter_parameters(layer: nn.Module) -> list[nn.Parameter]:
    return [parameter for name, parameter in layer.named_parameters() if "base_layer." not in name]


def _entries(module: Any, prefix: str) -> Iterator[Entry]:
    if isinstance(module, ModulesToSaveWrapper):
        module = module.modules_to_save[module.active_adapters[0]]
    adapters: list[LoraLayer] = []
    if isinstance(module, TrainableTokensWrapper):
        adapters, module = [module], module.original_module
    while isinstance(module, LoraLayer):  # fused experts have one wrapper for each of their weights
        adapters.append(module)
        module = module.base_layer
    tensors: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
    tensors |= {n: b for n, b in module.named_buffers(recurse=False) if n not in module._non_persistent_buffers_set}
    for name, tensor in tensors.items():
        own = [adapter for adapter in adapters if getattr(adapter, "parameter_name", "weight") == name]
        yield Entry(prefix + name, module, tensor, own)
    for name, child in module.named_children():
        yield from _entries(child, f"{prefix}{name}.")
