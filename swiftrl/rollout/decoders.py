"""Two ways to run a model token by token. Both prefill each prompt once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from swiftrl.data.media.inputs import Prompt
from swiftrl.model.tower import KEYWORD as ITEMS
from swiftrl.packing.attention import SegmentAttention, attention_inputs
from swiftrl.packing.media import items_of, padded_inputs, positions
from swiftrl.packing.tree import Segment

PREFILL_TOKENS = 4096  # in one pass, unless a single prompt is longer
FIRST_CAPACITY = 32  # tokens; the store doubles when it is full


class Decoder(Protocol):
    def start(self, prompts: Sequence[Prompt], owners: Tensor) -> Tensor:
        """Open a row for each item of `owners`, a sorted list of prompt indices, and return the rows' first logits."""

    def step(self, tokens: Tensor) -> Tensor:
        """Append a token to each row, and return the next logits."""

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows alone, in this order."""


def left_padded(rows: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_side="left")


def first_positions(model: Any, prompts: Sequence[Prompt]) -> Tensor:
    """Where each prompt's reply starts. M-RoPE's axes agree on text."""
    lengths = prompts[0].ids.new_tensor([[len(prompt.ids)] for prompt in prompts])
    return positions(model, [prompt.media for prompt in prompts], lengths).view(-1, len(prompts))[0]


class CacheDecoder:
    """On the model's own cache, copied for each row. It suits any architecture."""

    def __init__(self, model: Any, call: Callable[..., Any], features: bool) -> None:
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
        # Its name depends on the model and on the release of transformers.
        name = next(name for name in ("cache", "past_key_values", "cache_params") if name in output.keys())  # noqa: SIM118
        self.cache = {name: output[name]}
        return output.logits[:, -1]


@dataclass
class LayerStore:
    """Keys are float32: scores rounded to half precision are too coarse for models with large key biases."""

    prompt_keys: Tensor  # [prompts, key heads, longest prompt, size], padded on the left
    prompt_values: Tensor
    keys: Tensor  # [rows, key heads, capacity, size]
    values: Tensor


class SharedDecoder:
    """A prompt's keys and values are stored once, and read once a step for all of its rows."""

    def __init__(self, model: Any, call: Callable[..., Any], varlen: bool) -> None:
        self.model, self.call = model, call
        self.varlen = varlen
        self.layers: list[LayerStore] = []
        self.length = 0  # tokens in each row after its prompt
        self._seatings: dict[int, tuple[Tensor, Tensor]] = {}

    def start(self, prompts: Sequence[Prompt], owners: Tensor) -> Tensor:
        lengths = [len(prompt.ids) for prompt in prompts]
        device = owners.device
        self.owners = owners
        self.seats = torch.arange(len(owners), device=device) - torch.searchsorted(owners, owners)  # within a group
        self.group_size = int(self.seats.max()) + 1
        self.prompt_lengths = torch.tensor(lengths, device=device)
        self.first_positions = first_positions(self.model, prompts)
        self.width = max(lengths)
        count = max(1, PREFILL_TOKENS // self.width)
        logits = [self._prefill(prompts[first : first + count], first) for first in range(0, len(prompts), count)]
        return torch.cat(logits)[owners]

    def step(self, tokens: Tensor) -> Tensor:
        reach, positions = (x[self.owners, None] + self.length for x in (self.prompt_lengths, self.first_positions))
        self.length += 1
        # How far back each stored token lies; padding lies further back than the row reaches.
        self._distance = torch.arange(self.width + self.length - 1, -1, -1, device=tokens.device)
        self._padding = (self._distance > reach)[:, None, None]
        self._biases: dict[int | None, Tensor] = {}
        self._unvisited = iter(self.layers)
        inputs = attention_inputs(self._attend, tokens.device)
        return self.call(input_ids=tokens[:, None], position_ids=positions, use_cache=False, **inputs).logits[:, 0]

    def keep(self, rows: Tensor) -> None:
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero().flatten()
        prompts, self.owners = self.owners[rows].unique(return_inverse=True)
        self.seats, self._seatings = self.seats[rows], {}
        for layer in self.layers:
            layer.keys[moved], layer.values[moved] = layer.keys[rows[moved]], layer.values[rows[moved]]
            layer.keys, layer.values = layer.keys[: len(rows)], layer.values[: len(rows)]
            if len(prompts) < len(self.prompt_lengths):
                layer.prompt_keys, layer.prompt_values = layer.prompt_keys[prompts], layer.prompt_values[prompts]
        self.prompt_lengths, self.first_positions = self.prompt_lengths[prompts], self.first_positions[prompts]

    def _prefill(self, prompts: Sequence[Prompt], first: int) -> Tensor:
        """Run some prompts as one packed row, store their keys and values from slot `first`, and return logits."""
        lengths, device = [len(prompt.ids) for prompt in prompts], self.owners.device
        attend = SegmentAttention([Segment(length) for length in lengths], self.varlen)
        unvisited = iter(list(self.layers))

        def attend_and_store(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
            layer = next(unvisited, None) or self._add_layer(key.float(), value)
            for store, states in ((layer.prompt_keys, key), (layer.prompt_values, value)):
                for slot, part in enumerate(states[0].split(lengths, dim=1), first):
                    store[slot, :, -part.size(1) :] = part
            return attend(query, key, value, *settings)

        shown, places = [prompt.media for prompt in prompts], torch.arange(max(lengths), device=device)
        real = places < places.new_tensor(lengths)[:, None]
        return self.call(
            input_ids=torch.cat([prompt.ids for prompt in prompts])[None],
            position_ids=positions(self.model, shown, places.expand_as(real))[..., real].unsqueeze(-2),
            **({ITEMS: items_of(shown)} if any(shown) else {}),
            logits_to_keep=torch.tensor(list(accumulate(lengths)), device=device) - 1,
            use_cache=False,
            **attention_inputs(attend_and_store, device),
        ).logits[0]

    def _add_layer(self, key: Tensor, value: Tensor) -> LayerStore:
        sizes = [(len(self.prompt_lengths), self.width), (len(self.owners), FIRST_CAPACITY)]
        stores = [x.new_zeros(rows, x.size(1), tokens, x.size(3)) for rows, tokens in sizes for x in (key, value)]
        self.layers.append(LayerStore(*stores))
        return self.layers[-1]

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, dropout: float
    ) -> Tensor:
        layer, length = next(self._unvisited), self.length
        if length > layer.keys.size(2):
            layer.keys, layer.values = (pad(x, (0, 0, 0, x.size(2))) for x in (layer.keys, layer.values))
        layer.keys[:, :, length - 1 : length], layer.values[:, :, length - 1 : length] = key, value
        rows, heads, _, size = query.shape
        # From here on the first axis has a place for each row and key head.
        keys, values = (x[:, :, :length].flatten(0, 1) for x in (layer.keys, layer.values))
        with torch.autocast(query.device.type, enabled=False):
            query = query.reshape(len(keys), -1, size).float()
            scores = torch.cat([self._by_group(query, layer.prompt_keys.mT), query.bmm(keys.mT)], dim=2)
            scores = self._bias(window).add(scores.view(rows, 1, heads, -1), alpha=scale).view_as(scores)
            for_prompt, own = scores.softmax(dim=2).to(value.dtype).split([self.width, length], dim=2)
            output = self._by_group(for_prompt, layer.prompt_values).baddbmm_(own, values)
        return output.view(rows, 1, heads, -1)

    def _bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            hidden = self._padding | (self._distance >= window) if window else self._padding
            self._biases[window] = torch.where(hidden, -torch.inf, 0.0)
        return self._biases[window]

    def _by_group(self, per_row: Tensor, per_prompt: Tensor) -> Tensor:
        """Each row times its prompt's matrix, as one product a prompt and key head."""
        places, occupants = self._seating(per_prompt.size(1))
        matrices = per_prompt.flatten(0, 1)
        seated = per_row.index_select(0, occupants).view(len(matrices), -1, per_row.size(2))
        return seated.bmm(matrices).view(len(occupants), per_row.size(1), -1).index_select(0, places)

    def _seating(self, key_heads: int) -> tuple[Tensor, Tensor]:
        """Each row and key head's place among the groups' seats, and the reverse. An empty seat borrows the first."""
        if key_heads not in self._seatings:
            heads = torch.arange(key_heads, device=self.owners.device)
            places = ((self.owners[:, None] * key_heads + heads) * self.group_size + self.seats[:, None]).flatten()
            occupants = places.new_zeros(len(self.prompt_lengths) * key_heads * self.group_size)
            occupants[places] = torch.arange(len(places), device=places.device)
            self._seatings[key_heads] = places, occupants
        return self._seatings[key_heads]
