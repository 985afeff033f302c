"""Causal convolutions and recurrences over a prefix tree. Each segment continues from where its parent ended.

Nothing is detached or written in place, so autograd adds the children's gradients to the parent's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad

from swiftrl.packing.prefix_cache import PrefixCache
from swiftrl.packing.tree import Segment, path_from_root

KEYWORD = "swiftrl_recurrence"  # of a model's call
# Segments are scanned together, padded to the longest, if each fills this share of it, give or take a kernel's chunk.
LEAST_FILL, CHUNK_TOKENS = 0.75, 64


class Scan(Protocol):
    """A layer's recurrence. Inputs are [rows, tokens, ...], and a token whose inputs are all zero changes no state."""

    def __call__(self, state: Tensor | None, /, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and each row's last state. None is the state before the first token."""

    def step(self, state: Tensor, /, *inputs: Tensor) -> Tensor:
        """For decoding: one token, with inputs and outputs that have no token axis. It updates `state` in place."""

    def for_heads(self, heads: slice) -> "Scan":
        """The same recurrence, for inputs that have only these heads."""


class Recurrence(Protocol):
    """How a recurrent layer's tokens reach the tokens before them. Tensors are [rows, tokens, ...]."""

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor: ...

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor: ...


@dataclass(frozen=True)
class ScanBatch:
    """Segments of one depth and of similar length, which one call scans."""

    segments: list[int]
    width: int


class SegmentRecurrence:
    """The `Recurrence` of a packed row. Its indices are built at the first use, and shared by all layers."""

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments
        self._starts = list(accumulate((segment.length for segment in segments), initial=0))
        self._padding = self._starts[-1]  # the index of the first token that is appended to the row
        self._convolution_indices: dict[int, tuple[Tensor, Tensor]] = {}
        self._scan_layout: tuple[list[ScanBatch], Tensor, Tensor] | None = None

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor, earlier: Tensor | None = None) -> Tensor:
        """Put the tokens that precede each segment in front of it, convolve that row, and drop their outputs.

        `earlier` has the inputs that precede the segments without a parent. By default those are zeros.
        """
        reach = convolution.kernel_size[0] - 1
        if reach not in self._convolution_indices:
            self._convolution_indices[reach] = self._lay_out_convolution(reach, inputs.device)
        spread, collect = self._convolution_indices[reach]
        row = pad(inputs[0], (0, 0, 0, reach)) if earlier is None else torch.cat([inputs[0], earlier])
        row = row.index_select(0, spread).to(convolution.weight.dtype)
        outputs = conv1d(row.T[None], convolution.weight, convolution.bias, groups=convolution.groups)
        return outputs[0].T.index_select(0, collect)[None].to(inputs.dtype)

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        return self.scan_with_states(scan, inputs)[0]

    def scan_with_states(
        self, scan: Scan, inputs: Sequence[Tensor], earlier: Sequence[Tensor] = ()
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The outputs, and the state after each segment. `earlier` has the state before each without a parent."""
        self._scan_layout = self._scan_layout or self._lay_out_scans(inputs[0].device)
        batches, spread, collect = self._scan_layout
        sizes = [len(batch.segments) * batch.width for batch in batches]
        parts = [_with_padding(each).index_select(0, spread).split(sizes) for each in inputs]
        states: dict[int, Tensor] = {}
        outputs = []
        for batch, *flat in zip(batches, *parts, strict=True):
            rows = [each.unflatten(0, (len(batch.segments), batch.width)) for each in flat]
            output, last_states = scan(self._first_states(batch, states, earlier), *rows)
            states.update(zip(batch.segments, last_states.unbind(), strict=True))
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, collect)[None], states

    def _first_states(self, batch: ScanBatch, states: dict[int, Tensor], earlier: Sequence[Tensor]) -> Tensor | None:
        if parents := [parent for index in batch.segments if (parent := self.segments[index].parent) is not None]:
            return torch.stack([states[parent] for parent in parents])
        return torch.stack([earlier[index] for index in batch.segments]) if earlier else None

    def _tokens(self, index: int) -> range:
        return range(self._starts[index], self._starts[index + 1])

    def _tokens_before(self, index: int, count: int) -> list[int]:
        """The last `count` tokens of a segment's ancestors, after the appended ones if they have fewer."""
        tokens = list(range(self._padding, self._padding + count))
        for ancestor in path_from_root(self.segments, index)[:-1]:
            tokens += self._tokens(ancestor)[-count:]
        return tokens[len(tokens) - count :]

    def _lay_out_convolution(self, reach: int, device: torch.device) -> tuple[Tensor, Tensor]:
        spread: list[int] = []
        collect: list[int] = []
        for index, segment in enumerate(self.segments):
            collect += range(len(spread), len(spread) + segment.length)
            spread += [*self._tokens_before(index, reach), *self._tokens(index)]
        return _on(device, spread), _on(device, collect)

    def _lay_out_scans(self, device: torch.device) -> tuple[list[ScanBatch], Tensor, Tensor]:
        batches = scan_batches(self.segments)
        spread: list[int] = []
        collect = [0] * self._padding
        for batch in batches:
            for tokens in map(self._tokens, batch.segments):
                collect[tokens.start : tokens.stop] = range(len(spread), len(spread) + len(tokens))
                spread += [*tokens, *[self._padding] * (batch.width - len(tokens))]
        return batches, _on(device, spread), _on(device, collect)


@dataclass(frozen=True)
class ContinuedRecurrence:
    """The `Recurrence` of one layer in a pass that continues a shared prefix, or that is one and so has one segment."""

    tree: SegmentRecurrence
    cache: PrefixCache
    mixer: nn.Module

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        slot, reach = (self.mixer, "convolution"), convolution.kernel_size[0] - 1
        earlier = self.cache.earlier[slot] if self.cache.earlier else inputs.new_zeros(reach, inputs.size(2))
        last = torch.cat([earlier, inputs[0, max(0, inputs.size(1) - reach) :]])
        self.cache.record(slot, last[len(last) - reach :])
        return self.tree.convolve(convolution, inputs, earlier)

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        slot = self.mixer, "state"
        earlier = [self.cache.earlier[slot]] * len(self.tree.segments) if self.cache.earlier else []
        outputs, states = self.tree.scan_with_states(scan, inputs, earlier)
        self.cache.record(slot, states[0])
        return outputs


def scan_batches(segments: list[Segment]) -> list[ScanBatch]:
    """Parents come before their children."""
    depths = [len(path_from_root(segments, index)) for index in range(len(segments))]
    order = sorted(range(len(segments)), key=lambda index: (depths[index], -segments[index].length))
    batches: list[ScanBatch] = []
    for _, level in groupby(order, depths.__getitem__):
        batch = None
        for index in level:
            length = segments[index].length
            if batch is None or length + CHUNK_TOKENS < LEAST_FILL * batch.width:
                batch = ScanBatch([], length)
                batches.append(batch)
            batch.segments.append(index)
    return batches


def _with_padding(row: Tensor) -> Tensor:
    """From [1, tokens, ...] to [tokens + 1, ...], where the last token is zero."""
    return pad(row[0], (0, 0) * (row.ndim - 2) + (0, 1))


def _on(device: torch.device, indices: list[int]) -> Tensor:
    return torch.tensor(indices).to(device, non_blocking=True)
