"""Attention in one decoding step. Each prompt's keys and values are read once, for all of its rows."""

import torch
from torch import Tensor

from swiftrl.packing.attention import soft_capped
from swiftrl.packing.attention_interface import AttentionSettings
from swiftrl.rollout.kv_cache import KVCache, StepIndices, StepShape


class DecodingAttention:
    def __init__(self, cache: KVCache, shape: StepShape, indices: StepIndices) -> None:
        """It reads only the cache's tensors, so that a CUDA graph can repeat it with other `indices`."""
        self.shape, self.indices = shape, indices
        self._unvisited = iter(cache.layers)
        shared, own = indices.shared, indices.own
        self._rows, self._own = torch.arange(len(own), device=own.device), own
        self._positions = (shared + own)[:, None]
        self._width = cache.layers[0].prompt_keys.size(2) if cache.layers else 0
        # How far back each cached token lies. It is negative for a slot that the row does not use.
        in_prompt, in_row = (torch.arange(count, device=own.device) for count in (self._width, shape.length))
        to_prompt = torch.where(in_prompt < shared[:, None], self._positions - in_prompt, -1)
        self._distance = torch.cat([to_prompt, own[:, None] - in_row], dim=1)
        self._biases: dict[tuple[int | None, int | None], Tensor] = {}
        self._index_maps: dict[int, tuple[Tensor, Tensor]] = {}  # by the number of key heads

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
        layer, length = next(self._unvisited), self.shape.length
        if settings.temperature:
            query = settings.temperature.corrected(query, self._positions)
        rows, heads, _, size = query.shape
        layer.keys[self._rows, :, self._own] = key[:, :, 0].float()
        layer.values[self._rows, :, self._own] = value[:, :, 0]
        # From here on, the first axis runs over [row, key head].
        keys, values = (x[:rows, :, :length].flatten(0, 1) for x in (layer.keys, layer.values))
        with torch.autocast(query.device.type, enabled=False):
            query = query.reshape(len(keys), -1, size).float()
            scores = torch.cat([self._by_group(query, layer.prompt_keys.mT), query.bmm(keys.mT)], dim=2)
            weights = self._softmax(scores.view(rows, heads, -1), settings).reshape_as(scores)
            for_prompt, own = weights.to(value.dtype).split([self._width, length], dim=2)
            output = self._by_group(for_prompt, layer.prompt_values).baddbmm_(own, values)
        return output.view(rows, 1, heads, -1)

    def _softmax(self, scores: Tensor, settings: AttentionSettings) -> Tensor:
        """From the products of queries and keys, which are [rows, heads, keys], to the attention weights."""
        bias = self._bias(settings.window, settings.chunk)
        if settings.softcap:
            scores = bias + soft_capped(scores * settings.scale, settings.softcap)
        else:
            scores = bias.add(scores, alpha=settings.scale)
        if settings.sinks is None:
            return scores.softmax(dim=2)
        sinks = settings.sinks.float()[:, None].expand(len(scores), -1, 1)
        return torch.cat([scores, sinks], dim=2).softmax(dim=2)[:, :, :-1]

    def _bias(self, window: int | None, chunk: int | None) -> Tensor:
        if (window, chunk) not in self._biases:
            hidden = self._distance < 0
            if window:
                hidden |= self._distance >= window
            if chunk:
                hidden |= self._distance > self._positions % chunk
            self._biases[window, chunk] = torch.where(hidden, -torch.inf, 0.0)[:, None]
        return self._biases[window, chunk]

    def _by_group(self, per_row: Tensor, per_prompt: Tensor) -> Tensor:
        """Multiply each row by its prompt's matrix, with one matmul per prompt and key head."""
        slots, gather_index = self._group_indices(per_prompt.size(1))
        matrices = per_prompt[: self.shape.prompts].flatten(0, 1)
        grouped = per_row.index_select(0, gather_index).view(len(matrices), -1, per_row.size(2))
        return grouped.bmm(matrices).view(len(gather_index), per_row.size(1), -1).index_select(0, slots)

    def _group_indices(self, key_heads: int) -> tuple[Tensor, Tensor]:
        """Index maps between [row, key head] and [prompt, key head, member]. A missing member reads row 0."""
        if key_heads not in self._index_maps:
            indices, heads = self.indices, torch.arange(key_heads, device=self._own.device)
            slots = (indices.prompt[:, None] * key_heads + heads) * self.shape.group + indices.member[:, None]
            gather_index = indices.groups[:, None] * key_heads + heads[:, None]
            self._index_maps[key_heads] = slots.flatten(), gather_index.flatten()
        return self._index_maps[key_heads]
