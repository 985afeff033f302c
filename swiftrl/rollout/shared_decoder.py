"""The built-in sampler's own decoder. A prompt is prefilled once, and a later turn prefills only its new tokens.

In a hybrid's recurrent layers, each row starts from a copy of the state at its prompt's end.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from swiftrl.data.bins import fill_in_order
from swiftrl.data.media.inputs import MediaTensors, Prompt
from swiftrl.model.families import recurrent_kind
from swiftrl.model.parts import placeholder_ids
from swiftrl.model.tower import KEYWORD as ITEMS
from swiftrl.packing.attention_interface import AttentionSettings, mixing_inputs
from swiftrl.packing.media import positions, segment_attention
from swiftrl.packing.tree import MIN_SHARED_TOKENS, Segment, common_length
from swiftrl.rollout.decoders import next_position
from swiftrl.rollout.decoding_attention import DecodingAttention
from swiftrl.rollout.decoding_graph import DecodingGraph
from swiftrl.rollout.kv_cache import CachedPrompt, CachedRow, KVCache, LayerStore, PausedRow, StepShape
from swiftrl.rollout.recurrent_cache import DecodingRecurrence, RecordingRecurrence

PREFILL_TOKENS = 4096  # in one forward pass, unless a single prompt is longer
KEYS_PER_TOKEN = 16  # this many cached tokens count as one of those

KeysAndValues = tuple[Tensor, Tensor]  # each is [key heads, tokens, size]


@dataclass(eq=False)
class Prefill:
    """Tokens to run through the model, of which the first `cached` are in the KV cache already."""

    tokens: Prompt
    cached: int
    # Stores a layer's new keys and values, and returns those of all the tokens.
    store: Callable[[LayerStore, Tensor, Tensor], KeysAndValues]
    recurrent_states: list[Tensor] = field(default_factory=list)  # after the cached tokens, and then after all
    logits: Tensor | None = None


class SharedDecoder:
    can_add_rows = True

    def __init__(self, model: PreTrainedModel, call: Callable[..., Any], varlen: bool, cuda_graphs: bool) -> None:
        self.model, self.call, self.varlen = model, call, varlen
        self.cache = KVCache(model.device)
        self._graph = DecodingGraph(self.cache) if cuda_graphs else None
        self._is_hybrid = any(map(recurrent_kind, model.modules()))

    def start(
        self, prompts: Sequence[Prompt], owners: list[int], episodes: list[int | None], more_follow: bool = False
    ) -> Tensor:
        cache = self.cache
        known = {_identity(prompt.tokens): prompt for prompt in cache.prompts if prompt.logits is not None}
        stored = [known.setdefault(_identity(prompt), CachedPrompt(prompt)) for prompt in prompts]
        rows: list[CachedRow] = []
        resumed: dict[int, tuple[PausedRow, int]] = {}  # by index in the cache, with the number of tokens to reuse
        # Episodes that have gone alike so far have equal turns. The first is prefilled, and the others copy it.
        first_with: dict[CachedPrompt, int] = {}
        copies: dict[int, int] = {}
        first_row, first_prompt = len(cache.rows), len(cache.prompts)
        for index, (owner, episode) in enumerate(zip(owners, episodes, strict=True), first_row):
            prompt, paused = prompts[owner], None if episode is None else cache.paused.pop(episode, None)
            continued, shared = stored[owner], len(prompt.ids)
            if stored[owner] in first_with:
                copies[index] = first_with[stored[owner]]
                continued, shared = rows[copies[index] - first_row].prompt, rows[copies[index] - first_row].shared
            elif paused and (reused := self._reusable(paused, prompt)):
                resumed[index], first_with[stored[owner]] = (paused, reused), index
                continued, shared = paused.row.prompt, min(reused, paused.row.shared)
            rows.append(CachedRow(continued, shared, len(prompt.ids) - shared, next_position(self.model, prompt)))
        cache.add_rows(rows)
        if self._graph:
            self._graph.rows_added()

        new_prompts = cache.prompts[first_prompt:]
        whole = list(map(self._new_prompt, range(first_prompt, len(cache.prompts))))
        turns = {index: self._resume(index, prompts[owners[index - first_row]], *resumed[index]) for index in resumed}
        for batch in (*_batches(whole), *_batches(list(turns.values()))):
            self._prefill(batch)
        for prompt_entry, prefill in zip(new_prompts, whole, strict=True):
            prompt_entry.logits, prompt_entry.recurrent_states = prefill.logits, prefill.recurrent_states

        cache.copy_rows(copies)
        ends = [turns.get(copies.get(index, index)) or row.prompt for index, row in enumerate(rows, first_row)]
        cache.add_recurrent_states([end.recurrent_states for end in ends])
        logits = torch.stack([end.logits for end in ends if end.logits is not None])
        cache.awaiting_rows = stored[-1] if more_follow else None
        if all(episode is None for episode in episodes):
            for prompt_entry in {*stored} - {cache.awaiting_rows}:
                prompt_entry.logits, prompt_entry.recurrent_states = None, []
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        cache = self.cache
        cache.grow_for_step()
        if self._graph:
            logits = self._graph.step(self._forward, tokens)
        else:
            logits = self._forward(tokens, shape := cache.step_shape, cache.on_device(cache.indices(shape)))
        for row in cache.rows:
            row.own += 1
            row.next_position += 1
        return logits

    def _forward(self, tokens: Tensor, shape: StepShape, packed_indices: Tensor) -> Tensor:
        indices, states = shape.split(packed_indices), [each[: shape.rows] for each in self.cache.recurrent_states]
        inputs = mixing_inputs(DecodingAttention(self.cache, shape, indices), DecodingRecurrence(states), tokens.device)
        inputs |= {"input_ids": tokens[:, None], "position_ids": indices.positions[:, None]}
        return self.call(use_cache=False, **inputs).logits[:, 0]

    def keep(self, rows: list[int]) -> None:
        self.cache.keep(rows)

    def pause(self, row: int, episode: int, tokens: Prompt) -> None:
        self.cache.pause(row, episode, tokens)

    def release(self, episode: int) -> None:
        self.cache.paused.pop(episode, None)

    def _reusable(self, paused: PausedRow, prompt: Prompt) -> int:
        """How many of the prompt's first tokens the paused row holds. One is always left, to give the logits."""
        count = common_length([paused.tokens.ids.tolist(), prompt.ids[:-1].tolist()])
        held = [item.key for item, _ in self._items(paused.tokens)]
        for number, (item, span) in enumerate(self._items(prompt)):
            # Images of one size have the same token ids, and an image cannot be encoded in part.
            if span.stop > count or held[number : number + 1] != [item.key]:
                count = min(count, span.start)
                break
        is_whole = count == len(paused.tokens.ids)
        return count if is_whole or not paused.recurrent_states else 0  # a recurrent state cannot be rewound

    def _items(self, prompt: Prompt) -> Iterator[tuple[MediaTensors, range]]:
        """Each image or video, with the tokens from its first placeholder to its last."""
        if not prompt.media:
            return
        indices = torch.isin(prompt.ids, torch.tensor(placeholder_ids(self.model.config))).nonzero().flatten()
        parts = indices.split([item.placeholders for item in prompt.media.items])
        for item, part in zip(prompt.media.items, parts, strict=True):
            yield item, range(int(part[0]), int(part[-1]) + 1)

    def _new_prompt(self, slot: int) -> Prefill:
        """What it has in common with the prompt before it, such as a system prompt, is copied from that."""
        prompt, before = self.cache.prompts[slot].tokens, self.cache.prompts[slot - 1].tokens
        can_copy = slot and not (prompt.media or before.media or self._is_hybrid)
        common = common_length([before.ids.tolist(), prompt.ids[:-1].tolist()]) if can_copy else 0
        copied, end = common if common >= MIN_SHARED_TOKENS else 0, len(prompt.ids)

        def store(layer: LayerStore, keys: Tensor, values: Tensor) -> KeysAndValues:
            for stored, new in ((layer.prompt_keys, keys), (layer.prompt_values, values)):
                stored[slot, :, copied:end] = new
                if copied:
                    stored[slot, :, :copied] = stored[slot - 1, :, :copied]
            if not copied:
                return keys, values
            return layer.prompt_keys[slot, :, :end].to(keys.dtype), layer.prompt_values[slot, :, :end]

        return Prefill(prompt, copied, store)

    def _resume(self, index: int, prompt: Prompt, paused: PausedRow, reused: int) -> Prefill:
        row = self.cache.rows[index]
        slot, kept, shared, own = self.cache.prompts.index(row.prompt), reused - row.shared, row.shared, row.own
        self.cache.restore(index, paused, kept)

        def store(layer: LayerStore, keys: Tensor, values: Tensor) -> KeysAndValues:
            layer.keys[index, :, kept:own], layer.values[index, :, kept:own] = keys, values
            all_keys = torch.cat([layer.prompt_keys[slot, :, :shared], layer.keys[index, :, :own]], dim=1)
            all_values = torch.cat([layer.prompt_values[slot, :, :shared], layer.values[index, :, :own]], dim=1)
            return all_keys.to(keys.dtype), all_values

        return Prefill(prompt, reused, store, paused.recurrent_states)

    def _prefill(self, batch: list[Prefill]) -> None:
        """Run the tokens that are not cached as one packed row."""
        device, media = self.cache.device, [each.tokens.media for each in batch]
        segments = [Segment(len(each.tokens.ids), cached=each.cached) for each in batch]
        counts = [segment.queries for segment in segments]
        attend = segment_attention(self.model, segments, media, self.varlen)
        earlier = [torch.stack(states) for states in zip(*(each.recurrent_states for each in batch), strict=True)]
        recurrence = RecordingRecurrence(counts, earlier)
        unvisited = iter(list(self.cache.layers))

        def store_and_attend(query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
            layer = next(unvisited, None) or self.cache.add_layer(key, value)
            parts = zip(batch, key[0].split(counts, dim=1), value[0].split(counts, dim=1), strict=True)
            stored = [each.store(layer, keys, values) for each, keys, values in parts]
            if any(each.cached for each in batch):
                key, value = (torch.cat(states, dim=1)[None] for states in zip(*stored, strict=True))
            return attend(query, key, value, settings)

        offsets = torch.arange(max(counts))
        indices = offsets + torch.tensor([each.cached for each in batch])[:, None]
        position_ids = positions(self.model, media, indices)[..., offsets < torch.tensor(counts)[:, None]]
        items = [item for each in batch for item, span in self._items(each.tokens) if span.start >= each.cached]
        last_tokens = self.cache.on_device([end - 1 for end in accumulate(counts)])
        logits = self.call(
            input_ids=torch.cat([each.tokens.ids[each.cached :] for each in batch])[None].to(device, non_blocking=True),
            position_ids=position_ids.unsqueeze(-2).to(device, non_blocking=True),
            **({ITEMS: items} if items else {}),
            logits_to_keep=last_tokens,
            use_cache=False,
            **mixing_inputs(store_and_attend, recurrence, device),
        ).logits[0]
        logits = logits if len(logits) == len(batch) else logits[last_tokens]  # Qwen2-Audio keeps all
        for number, each in enumerate(batch):
            each.logits, each.recurrent_states = logits[number], [states[number] for states in recurrence.states]


def _identity(prompt: Prompt) -> object:
    return prompt.ids.numpy().tobytes(), prompt.media and prompt.media.key


def _batches(prefills: list[Prefill]) -> list[list[Prefill]]:
    sizes = [len(each.tokens.ids) - each.cached + each.cached // KEYS_PER_TOKEN for each in prefills]
    return [[prefills[index] for index in batch] for batch in fill_in_order(sizes, PREFILL_TOKENS)]
