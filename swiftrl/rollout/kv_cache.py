"""The built-in sampler's KV cache. A prompt is stored once, and each row stores only the tokens that follow it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from swiftrl.data.media.inputs import Prompt

FIRST_CAPACITY = 32  # tokens of each row; it doubles when a row is full
ROW_FIELDS = 5


@dataclass
class LayerStore:
    """One layer's KV cache. Keys are float32: half-precision scores are too coarse for large key biases."""

    prompt_keys: Tensor  # [prompts, key heads, longest prompt, size]; finished prompts' slots may follow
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


@dataclass(frozen=True)
class StepIndices:
    """On the device. All but `groups` have one entry for each row."""

    shared: Tensor
    own: Tensor
    positions: Tensor
    prompt: Tensor  # its slot in the cache
    member: Tensor  # the row's number among those of its prompt
    groups: Tensor  # [prompts, group]: the rows of each prompt


@dataclass(frozen=True)
class StepShape:
    """The sizes of one decoding step's tensors."""

    rows: int
    prompts: int
    group: int  # the most rows of one prompt
    length: int  # the most tokens that a row has after its prompt, with this step's

    def split(self, indices: Tensor) -> StepIndices:
        per_row, groups = indices.split([ROW_FIELDS * self.rows, self.prompts * self.group])
        shared, own, positions, prompt, member = per_row.view(self.rows, ROW_FIELDS).T
        return StepIndices(shared, own, positions, prompt, member, groups.view(self.prompts, self.group))


class KVCache:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.layers: list[LayerStore] = []
        self.recurrent_states: list[Tensor] = []  # each is [rows, ...]; finished rows' slots may follow
        self.prompts: list[CachedPrompt] = []
        self.rows: list[CachedRow] = []
        self.paused: dict[int, PausedRow] = {}  # by episode
        self.awaiting_rows: CachedPrompt | None = None  # the prompt of a group that has only partly started
        self.capacity = FIRST_CAPACITY

    @property
    def longest_prompt(self) -> int:
        return max(len(prompt.tokens.ids) for prompt in self.prompts)

    def on_device(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.long).to(self.device, non_blocking=True)

    def add_rows(self, rows: list[CachedRow]) -> None:
        """Make room for these rows and their prompts. The caller fills in their keys and values."""
        first, known = len(self.rows), len(self.prompts)
        self.rows += rows
        self.prompts = list(dict.fromkeys([*self.prompts, *(row.prompt for row in rows)]))
        prompt_shape, row_shape = self._shapes()
        is_replaced = not self.layers or len(self.layers[0].keys) < row_shape[0] or self.capacity < row_shape[1]
        if is_replaced:
            self.capacity = row_shape[1]
        for layer in self.layers:
            layer.prompt_keys = _resized(layer.prompt_keys[:known], *prompt_shape)
            layer.prompt_values = _resized(layer.prompt_values[:known], *prompt_shape)
            if is_replaced:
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
        earlier = [states[: len(self.rows) - len(per_row)] for states in self.recurrent_states]
        self.recurrent_states = [torch.cat(pair) for pair in zip(earlier, added, strict=True)] if earlier else added

    def copy_rows(self, sources: dict[int, int], others: Sequence[Tensor] = ()) -> None:
        """Give each of these rows the keys and values of its source, and also its entries in `others`."""
        self._copy(sources, [*others, *(x for layer in self.layers for x in (layer.keys, layer.values))])

    def _copy(self, sources: dict[int, int], stores: list[Tensor]) -> None:
        if sources:
            targets, originals = self.on_device([list(sources), list(sources.values())])
            for store in stores:
                store[targets] = store[originals]

    def keep(self, kept: list[int]) -> None:
        """Keep these rows in this order, and the prompts that they, paused rows or waiting rows continue.

        All is moved within its tensor, whose address a CUDA graph may hold.
        """
        self.rows = [self.rows[index] for index in kept]
        self.copy_rows(_moves(kept), self.recurrent_states)

        needed = {row.prompt for row in self.rows} | {paused.row.prompt for paused in self.paused.values()}
        needed.update(filter(None, [self.awaiting_rows]))
        if len(needed) < len(self.prompts):
            order = without_holes([prompt in needed for prompt in self.prompts])
            self.prompts = [self.prompts[slot] for slot in order]
            self._copy(_moves(order), [x for layer in self.layers for x in (layer.prompt_keys, layer.prompt_values)])

    def pause(self, index: int, episode: int, tokens: Prompt) -> None:
        row = self.rows[index]
        layers = [(x.keys[index, :, : row.own].clone(), x.values[index, :, : row.own].clone()) for x in self.layers]
        self.paused[episode] = PausedRow(row, tokens, layers, [x[index].clone() for x in self.recurrent_states])

    def restore(self, index: int, paused: PausedRow, count: int) -> None:
        """Copy the first `count` of a paused row's own tokens into a row."""
        for layer, (keys, values) in zip(self.layers, paused.layers, strict=True):
            layer.keys[index, :, :count], layer.values[index, :, :count] = keys[:, :count], values[:, :count]

    @property
    def step_shape(self) -> StepShape:
        """The least that the next decoding step needs."""
        group = max(Counter(row.prompt for row in self.rows).values())
        return StepShape(len(self.rows), len(self.prompts), group, max(row.own for row in self.rows) + 1)

    def grow_for_step(self) -> None:
        if max(row.own for row in self.rows) == self.capacity:
            for layer in self.layers:
                stores = layer.keys[: len(self.rows)], layer.values[: len(self.rows)]
                layer.keys, layer.values = (pad(store, (0, 0, 0, self.capacity)) for store in stores)
            self.capacity *= 2

    def indices(self, shape: StepShape) -> list[int]:
        """All that a decoding step must know of the rows, as `StepShape.split` reads it. Padding gets zeros."""
        slots = {prompt: slot for slot, prompt in enumerate(self.prompts)}
        groups: list[list[int]] = [[] for _ in range(shape.prompts)]
        per_row = []
        for index, row in enumerate(self.rows):
            slot = slots[row.prompt]
            per_row += [row.shared, row.own, row.next_position, slot, len(groups[slot])]
            groups[slot].append(index)
        per_row += [0] * (ROW_FIELDS * shape.rows - len(per_row))
        return per_row + [index for group in groups for index in group + [0] * (shape.group - len(group))]

    def _shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The count and the tokens of the prompts' stores, and those of the rows'."""
        capacity = max(FIRST_CAPACITY, 1 << max(row.own for row in self.rows).bit_length())
        return (len(self.prompts), self.longest_prompt), (len(self.rows), capacity)


def without_holes(alive: list[bool]) -> list[int]:
    """The indices of those that are alive. The last ones fill the gaps, so that little of the cache is copied."""
    count = sum(alive)
    spare = [index for index in range(count, len(alive)) if alive[index]]
    return [index if alive[index] else spare.pop() for index in range(count)]


def _moves(order: list[int]) -> dict[int, int]:
    return {target: source for target, source in enumerate(order) if target != source}


def _resized(store: Tensor, count: int, tokens: int) -> Tensor:
    growth = (0, 0, 0, tokens - store.size(2), 0, 0, 0, count - len(store))
    return pad(store, growth) if any(growth) else store
