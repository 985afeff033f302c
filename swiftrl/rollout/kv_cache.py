"""The built-in sampler's KV cache. A prompt is stored once, and each row stores only the tokens that follow it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from swiftrl.data.media.inputs import Prompt

FIRST_CAPACITY = 32  # tokens of each row; it doubles when a row is full


@dataclass
class LayerStore:
    """One layer's KV cache. Keys are float32: half-precision scores are too coarse for large key biases."""

    prompt_keys: Tensor  # [prompts, key heads, longest prompt, size]
    prompt_values: Tensor
    keys: Tensor  # [rows, key heads, capacity, size]; after the last row there may be room for more
    values: Tensor


@dataclass(eq=False)
class CachedPrompt:
    tokens: Prompt
    # What a row starts from. They are kept after the prefill only while further rows may come.
    logits: Tensor | None = None
    recurrent_states: list[Tensor] = field(default_factory=list)


@dataclass
class CachedRow:
    prompt: CachedPrompt
    shared: int  # it continues this many of the prompt's tokens: all, unless a later turn was rendered differently
    own: int  # the tokens that it has after those
    next_position: int


@dataclass(frozen=True)
class PausedRow:
    """A row between two turns of its episode."""

    row: CachedRow
    tokens: Prompt  # all that it holds, from the start of the prompt
    layers: list[tuple[Tensor, Tensor]]  # its own keys and values
    recurrent_states: list[Tensor]


class KVCache:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.layers: list[LayerStore] = []
        self.recurrent_states: list[Tensor] = []  # each is [rows, ...]
        self.prompts: list[CachedPrompt] = []
        self.rows: list[CachedRow] = []
        self.paused: dict[int, PausedRow] = {}  # by episode
        self.awaiting_rows: CachedPrompt | None = None  # the prompt of a group that has only partly started
        self._group_indices: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def longest_prompt(self) -> int:
        return max(len(prompt.tokens.ids) for prompt in self.prompts)

    def on_device(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.long).to(self.device, non_blocking=True)

    def add_rows(self, rows: list[CachedRow]) -> None:
        """Make room for these rows and their prompts. The caller fills in their keys and values."""
        first = len(self.rows)
        self.rows += rows
        self.prompts = list(dict.fromkeys([*self.prompts, *(row.prompt for row in rows)]))
        self._group_indices = {}
        prompt_shape, row_shape = self._shapes()
        for layer in self.layers:
            layer.prompt_keys = _resized(layer.prompt_keys, *prompt_shape)
            layer.prompt_values = _resized(layer.prompt_values, *prompt_shape)
            if len(layer.keys) < row_shape[0] or layer.keys.size(2) < row_shape[1]:
                layer.keys, layer.values = (_resized(x[:first], *row_shape) for x in (layer.keys, layer.values))
            else:  # a weight of zero would not hide a NaN that a finished row left here
                layer.keys[first : len(self.rows)].zero_()
                layer.values[first : len(self.rows)].zero_()

    def add_layer(self, key: Tensor, value: Tensor) -> LayerStore:
        """The first prefill finds out each layer's heads and sizes."""
        like = key.float(), value
        stores = [x.new_zeros(count, x.size(1), tokens, x.size(3)) for count, tokens in self._shapes() for x in like]
        self.layers.append(LayerStore(*stores))
        return self.layers[-1]

    def add_recurrent_states(self, per_row: list[list[Tensor]]) -> None:
        added = [torch.stack(states) for states in zip(*per_row, strict=True)]
        earlier = self.recurrent_states
        self.recurrent_states = [torch.cat(pair) for pair in zip(earlier, added, strict=True)] if earlier else added

    def copy_rows(self, sources: dict[int, int], others: Sequence[Tensor] = ()) -> None:
        """Give each of these rows the keys and values of its source, and also its entries in `others`."""
        if sources:
            targets, originals = self.on_device([list(sources), list(sources.values())])
            for store in (*others, *(x for layer in self.layers for x in (layer.keys, layer.values))):
                store[targets] = store[originals]

    def keep(self, kept: list[int]) -> None:
        """Keep these rows in this order, and the prompts that they, paused rows or waiting rows continue."""
        self.rows = [self.rows[index] for index in kept]
        self._group_indices = {}
        self.copy_rows(
            {target: source for target, source in enumerate(kept) if target != source}, self.recurrent_states
        )
        self.recurrent_states = [states[: len(kept)] for states in self.recurrent_states]

        needed = {row.prompt for row in self.rows} | {paused.row.prompt for paused in self.paused.values()}
        needed.update(filter(None, [self.awaiting_rows]))
        if len(needed) < len(self.prompts):
            index = self.on_device([slot for slot, prompt in enumerate(self.prompts) if prompt in needed])
            self.prompts = [prompt for prompt in self.prompts if prompt in needed]
            for layer in self.layers:
                layer.prompt_keys, layer.prompt_values = layer.prompt_keys[index], layer.prompt_values[index]

    def pause(self, index: int, episode: int, tokens: Prompt) -> None:
        row = self.rows[index]
        layers = [(x.keys[index, :, : row.own].clone(), x.values[index, :, : row.own].clone()) for x in self.layers]
        self.paused[episode] = PausedRow(row, tokens, layers, [x[index].clone() for x in self.recurrent_states])

    def restore(self, index: int, paused: PausedRow, count: int) -> None:
        """Copy the first `count` of a paused row's own tokens into a row."""
        for layer, (keys, values) in zip(self.layers, paused.layers, strict=True):
            layer.keys[index, :, :count], layer.values[index, :, :count] = keys[:, :count], values[:, :count]

    def group_indices(self, key_heads: int) -> tuple[Tensor, Tensor]:
        """Index maps between [row, key head] and [prompt, key head, slot]. Slots without a row point at row 0."""
        if key_heads not in self._group_indices:
            members: dict[CachedPrompt, list[int]] = {prompt: [] for prompt in self.prompts}
            for index, row in enumerate(self.rows):
                members[row.prompt].append(index)
            group_size = max(map(len, members.values()))
            first_slots = [0] * len(self.rows)
            for number, group in enumerate(members.values()):
                for slot, index in enumerate(group):
                    first_slots[index] = number * key_heads * group_size + slot
            slots = (torch.tensor(first_slots)[:, None] + group_size * torch.arange(key_heads)).flatten()
            gather_index = slots.new_zeros(len(members) * key_heads * group_size)
            gather_index[slots] = torch.arange(len(slots))
            slots, gather_index = (x.to(self.device, non_blocking=True) for x in (slots, gather_index))
            self._group_indices[key_heads] = slots, gather_index
        return self._group_indices[key_heads]

    def _shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The count and the tokens of the prompts' stores, and those of the rows'."""
        capacity = max(FIRST_CAPACITY, 1 << max(row.own for row in self.rows).bit_length())
        return (len(self.prompts), self.longest_prompt), (len(self.rows), capacity)


def _resized(store: Tensor, count: int, tokens: int) -> Tensor:
    growth = (0, 0, 0, tokens - store.size(2), 0, 0, 0, count - len(store))
    return pad(store, growth) if any(growth) else store
