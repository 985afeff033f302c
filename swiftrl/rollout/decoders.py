"""Two ways to run a model token by token. Both prefill each prompt once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from swiftrl.data.media.inputs import Prompt
from swiftrl.model.tower import KEYWORD as ITEMS
from swiftrl.packing.attention import soft_capped
from swiftrl.packing.attention_interface import AttentionSettings, mixing_inputs
from swiftrl.packing.media import items_of, padded_inputs, positions, segment_attention
from swiftrl.packing.tree import Segment
from swiftrl.rollout.recurrent_cache import DecodingRecurrence, RecordingRecurrence

PREFILL_TOKENS = 4096  # in one forward pass, unless a single prompt is longer
FIRST_CAPACITY = 32  # tokens; the KV cache doubles when it is full


class Decoder(Protocol):
    def start(self, prompts: Sequence[Prompt], owners: Tensor) -> Tensor:
        """Start one row per entry of `owners`, a sorted tensor of prompt indices, and return their first logits."""

    def step(self, tokens: Tensor) -> Tensor:
        """Append a token to each row, and return the next logits."""

    def keep(self, rows: Tensor) -> None:
        """Keep only these rows, in this order."""


def left_padded(rows: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_side="left")


def first_positions(model: PreTrainedModel, prompts: Sequence[Prompt]) -> Tensor:
    """The position id of each prompt's first completion token. On text, all M-RoPE axes have the same one."""
    lengths = prompts[0].ids.new_tensor([[len(prompt.ids)] for prompt in prompts])
    return positions(model, [prompt.media for prompt in prompts], lengths).view(-1, len(prompts))[0]


class CacheDecoder:
    """Decodes with the model's own KV cache, copied for each row. It works for any architecture."""

    def __init__(self, model: PreTrainedModel, call: Callable[..., Any], features: bool) -> None:
        self.model, self.call, self.features = model, call, features
        self.cache: dict[str, Any] = {}

    def start(self, prompts: Sequence[Prompt], owners: Tensor) -> Tensor:
        self.mask = left_padded([torch.ones_like(prompt.ids) for prompt in prompts])
        self.positions = first_positions(self.model, prompts)
        inputs = padded_inputs(self.model, [prompt.media for prompt in prompts], self.mask, self.features)
        logits = self._run(left_padded([prompt.ids for prompt in prompts]), **inputs)
        self.keep(owners)
        return logits[owners]

    def step(self, tokens: Tensor) -> Tensor:
        self.mask, self.positions = pad(self.mask, (0, 1), value=1), self.positions + 1
        return self._run(tokens[:, None], position_ids=self.positions[:, None] - 1)

    def keep(self, rows: Tensor) -> None:
        self.mask, self.positions = self.mask[rows], self.positions[rows]
        for cache in self.cache.values():
            cache.reorder_cache(rows)  # linear-attention layers have no batch_select_indices

    def _run(self, ids: Tensor, **inputs: Any) -> Tensor:
        output = self.call(
            input_ids=ids, attention_mask=self.mask, use_cache=True, logits_to_keep=1, **inputs, **self.cache
        )
        # The cache's name depends on the model and on the release of transformers.
        name = next(name for name in ("cache", "past_key_values", "cache_params") if name in output.keys())  # noqa: SIM118
        self.cache = {name: output[name]}
        return output.logits[:, -1]


@dataclass
class LayerStore:
    """One layer's KV cache. Keys are float32: half-precision scores are too coarse for large key biases."""

    prompt_keys: Tensor  # [prompts, key heads, longest prompt, size], padded on the left
    prompt_values: Tensor
    keys: Tensor  # [rows, key heads, capacity, size]
    values: Tensor


class SharedDecoder:
    """Decodes with a KV cache that stores each prompt once, and reads it once per step for all of its rows.

    In a hybrid's recurrent layers, each row starts from a copy of the state at its prompt's end.
    """

    def __init__(self, model: PreTrainedModel, call: Callable[..., Any], varlen: bool) -> None:
        self.model, self.call = model, call
        self.varlen = varlen
        self.layers: list[LayerStore] = []
        self.recurrent_states: list[Tensor] = []  # each is [rows, ...]
        self.length = 0  # tokens in each row after its prompt
        self._index_maps: dict[int, tuple[Tensor, Tensor]] = {}

    def start(self, prompts: Sequence[Prompt], owners: Tensor) -> Tensor:
        lengths = [len(prompt.ids) for prompt in prompts]
        device = owners.device
        self.owners = owners
        self.slot_in_group = torch.arange(len(owners), device=device) - torch.searchsorted(owners, owners)
        self.group_size = int(self.slot_in_group.max()) + 1
        self.prompt_lengths = torch.tensor(lengths, device=device)
        self.first_positions = first_positions(self.model, prompts)
        self.width = max(lengths)
        count = max(1, PREFILL_TOKENS // self.width)
        parts = [self._prefill(prompts[first : first + count], first) for first in range(0, len(prompts), count)]
        logits, states = zip(*parts, strict=True)
        self.recurrent_states = [torch.cat(layer)[owners] for layer in zip(*states, strict=True)]
        return torch.cat(logits)[owners]

    def step(self, tokens: Tensor) -> Tensor:
        lengths, positions = (x[self.owners, None] + self.length for x in (self.prompt_lengths, self.first_positions))
        self.length += 1
        # The distance back to each cached token. A distance beyond the row's length is padding.
        self._distance = torch.arange(self.width + self.length - 1, -1, -1, device=tokens.device)
        self._row_lengths = lengths
        self._biases: dict[tuple[int | None, int | None], Tensor] = {}
        self._unvisited = iter(self.layers)
        inputs = mixing_inputs(self._attend, DecodingRecurrence(self.recurrent_states), tokens.device)
        return self.call(input_ids=tokens[:, None], position_ids=positions, use_cache=False, **inputs).logits[:, 0]

    def keep(self, rows: Tensor) -> None:
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero().flatten()
        prompts, self.owners = self.owners[rows].unique(return_inverse=True)
        self.slot_in_group = self.slot_in_group[rows]
        self._index_maps = {}
        for layer in self.layers:
            layer.keys[moved], layer.values[moved] = layer.keys[rows[moved]], layer.values[rows[moved]]
            layer.keys, layer.values = layer.keys[: len(rows)], layer.values[: len(rows)]
            if len(prompts) < len(self.prompt_lengths):
                layer.prompt_keys, layer.prompt_values = layer.prompt_keys[prompts], layer.prompt_values[prompts]
        for states in self.recurrent_states:
            states[moved] = states[rows[moved]]
        self.recurrent_states = [states[: len(rows)] for states in self.recurrent_states]
        self.prompt_lengths, self.first_positions = self.prompt_lengths[prompts], self.first_positions[prompts]

    def _prefill(self, prompts: Sequence[Prompt], first: int) -> tuple[Tensor, list[Tensor]]:
        """Run some prompts as one packed row, and store their keys and values from slot `first`.

        Returns their logits, and their recurrent states.
        """
        lengths, device = [len(prompt.ids) for prompt in prompts], self.owners.device
        segments, media = [Segment(length) for length in lengths], [prompt.media for prompt in prompts]
        attend = segment_attention(self.model, segments, media, self.varlen)
        recurrence = RecordingRecurrence(segments)
        unvisited = iter(list(self.layers))

        def attend_and_store(query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
            layer = next(unvisited, None) or self._add_layer(key.float(), value)
            for store, states in ((layer.prompt_keys, key), (layer.prompt_values, value)):
                for slot, part in enumerate(states[0].split(lengths, dim=1), first):
                    store[slot, :, -part.size(1) :] = part
            return attend(query, key, value, settings)

        offsets = torch.arange(max(lengths), device=device)
        real = offsets < offsets.new_tensor(lengths)[:, None]
        logits = self.call(
            input_ids=torch.cat([prompt.ids for prompt in prompts])[None],
            position_ids=positions(self.model, media, offsets.expand_as(real))[..., real].unsqueeze(-2),
            **({ITEMS: items_of(media)} if any(media) else {}),
            logits_to_keep=torch.tensor(list(accumulate(lengths)), device=device) - 1,
            use_cache=False,
            **mixing_inputs(attend_and_store, recurrence, device),
        ).logits[0]
        return logits, recurrence.states

    def _add_layer(self, key: Tensor, value: Tensor) -> LayerStore:
        sizes = [(len(self.prompt_lengths), self.width), (len(self.owners), FIRST_CAPACITY)]
        stores = [x.new_zeros(rows, x.size(1), tokens, x.size(3)) for rows, tokens in sizes for x in (key, value)]
        self.layers.append(LayerStore(*stores))
        return self.layers[-1]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
        layer, length = next(self._unvisited), self.length
        if settings.temperature:
            query = settings.temperature.corrected(query, self._row_lengths)
        if length > layer.keys.size(2):
            layer.keys, layer.values = (pad(x, (0, 0, 0, x.size(2))) for x in (layer.keys, layer.values))
        layer.keys[:, :, length - 1 : length], layer.values[:, :, length - 1 : length] = key, value
        rows, heads, _, size = query.shape
        # From here on, the first axis runs over [row, kv_head].
        keys, values = (x[:, :, :length].flatten(0, 1) for x in (layer.keys, layer.values))
        with torch.autocast(query.device.type, enabled=False):
            query = query.reshape(len(keys), -1, size).float()
            scores = torch.cat([self._by_group(query, layer.prompt_keys.mT), query.bmm(keys.mT)], dim=2)
            weights = self._softmax(scores.view(rows, heads, -1), settings).reshape_as(scores)
            for_prompt, own = weights.to(value.dtype).split([self.width, length], dim=2)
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
            farthest = self._row_lengths % chunk if chunk else self._row_lengths
            if window:
                farthest = farthest.clamp(max=window - 1)
            self._biases[window, chunk] = torch.where(self._distance > farthest, -torch.inf, 0.0)[:, None]
        return self._biases[window, chunk]

    def _by_group(self, per_row: Tensor, per_prompt: Tensor) -> Tensor:
        """Multiply each row by its prompt's matrix, with one matmul per prompt and KV head."""
        slots, gather_index = self._group_indices(per_prompt.size(1))
        matrices = per_prompt.flatten(0, 1)
        grouped = per_row.index_select(0, gather_index).view(len(matrices), -1, per_row.size(2))
        return grouped.bmm(matrices).view(len(gather_index), per_row.size(1), -1).index_select(0, slots)

    def _group_indices(self, key_heads: int) -> tuple[Tensor, Tensor]:
        """Index maps between [row, kv_head] and [prompt, kv_head, slot]. Slots of finished rows point at row 0."""
        if key_heads not in self._index_maps:
            groups = self.owners[:, None] * key_heads + torch.arange(key_heads, device=self.owners.device)
            slots = (groups * self.group_size + self.slot_in_group[:, None]).flatten()
            gather_index = slots.new_zeros(len(self.prompt_lengths) * key_heads * self.group_size)
            gather_index[slots] = torch.arange(len(slots), device=slots.device)
            self._index_maps[key_heads] = slots, gather_index
        return self._index_maps[key_heads]
