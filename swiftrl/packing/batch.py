"""A micro-batch as a model takes it. It is built on the host, and copied to the device without waiting for that."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, islice
from typing import TypeVar

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from swiftrl.data.media.inputs import Media
from swiftrl.model import tower
from swiftrl.packing import row_shard
from swiftrl.packing.attention import SegmentAttention
from swiftrl.packing.attention_interface import mixing_inputs
from swiftrl.packing.media import items_of, padded_inputs, positions, segment_attention
from swiftrl.packing.mode import ForwardMode
from swiftrl.packing.recurrence import SegmentRecurrence
from swiftrl.packing.sequence import TokenSequence
from swiftrl.packing.shared_prefix import SharedPrefix
from swiftrl.packing.tree import Node, Segment, prefix_tree

Value = TypeVar("Value")
# Every rank must run every layer, forward and backward, so a micro-batch with nothing to compute gets this token.
DUMMY = TokenSequence([0], prompt_length=1, output_positions=[])


@dataclass(frozen=True)
class PackedBatch:
    """A head gives one value for each output position, in the order of the sequences."""

    inputs: dict[str, object]  # the keywords of the model's call
    output_index: Tensor  # [outputs]: which of all the batch's tokens each output is read from
    targets: Tensor  # [outputs]: the token that each output predicts
    sequences: list[TokenSequence]
    repeats: Tensor  # [rows, tokens], on the host: how many sequences each token stands for, which is 0 for padding
    output_counts: list[int]  # for each sequence
    start: int = 0  # the sequences' first tokens that are left out, since an earlier pass has computed them
    prefix: SharedPrefix | None = None  # which has the states of those tokens
    pass_numbers: Iterator[int] = field(default_factory=count)  # counts the forward passes over this batch

    def by_unit(self, sequence_counts: list[int]) -> "PackedBatch":
        """The same batch, in whose `mask` and rows the outputs of each unit's sequences form one row."""
        counts = iter(self.output_counts)
        return replace(self, output_counts=[sum(islice(counts, size)) for size in sequence_counts])

    @cached_property
    def mask(self) -> Tensor:
        """[sequences, most outputs]: true where `in_rows` puts a value."""
        return self.to_device(self._host_mask)

    def in_rows(self, values: Tensor) -> Tensor:
        """A head's values with one row for each sequence, padded with zeros."""
        return values.new_zeros(self.mask.numel()).index_copy(0, self._row_index, values).view_as(self.mask)

    def stack(self, rows: list[Tensor]) -> Tensor:
        """Values that the host has for each sequence's outputs, in the shape of `mask` and on the device.

        A row with a single value has that value at each output.
        """
        stacked = torch.zeros(self._host_mask.shape)
        for target, row, size in zip(stacked, rows, self.output_counts, strict=True):
            target[:size] = row[:size]
        return self.to_device(stacked)

    def to_device(self, values: Tensor) -> Tensor:
        return values.to(self.targets.device, non_blocking=True)

    def release_features(self) -> None:
        """Drop the cached vision features, or the GPU would hold those of a whole step."""
        for item in items_of([sequence.media for sequence in self.sequences]):
            item.feature_cache.clear()

    @cached_property
    def _host_mask(self) -> Tensor:
        counts = self.output_counts
        return torch.arange(max([1, *counts])) < torch.tensor(counts, dtype=torch.long)[:, None]

    @cached_property
    def _row_index(self) -> Tensor:
        return self.to_device(self._host_mask.flatten().nonzero().flatten())


def pack(sequences: list[TokenSequence], mode: ForwardMode, model: PreTrainedModel, start: int = 0) -> PackedBatch:
    """`model` is a causal language model. The result also suits others that read the same tokens and media."""
    start = start if any(sequence.output_positions for sequence in sequences) else 0
    laid_out = _packed_row(sequences, mode, model, start) if mode.packed else _padded_rows(sequences, mode, model)
    inputs, output_index, repeats = laid_out
    # An output at a sequence's last token, where a reward model has one, predicts nothing.
    targets = [s.ids[min(position + 1, len(s.ids) - 1)] for s in sequences for position in s.output_positions]
    return PackedBatch(
        {name: _moved(value, model.device) for name, value in inputs.items()},
        _moved(torch.tensor(output_index, dtype=torch.long), model.device),
        _moved(torch.tensor(targets, dtype=torch.long), model.device),
        sequences,
        repeats,
        [len(sequence.output_positions) for sequence in sequences],
        start,
    )


def _packed_row(
    sequences: list[TokenSequence], mode: ForwardMode, model: PreTrainedModel, start: int
) -> tuple[dict[str, object], list[int], Tensor]:
    nodes = prefix_tree(sequences, mode.share_prefix, start)
    if not nodes:
        sequences, nodes = [DUMMY], [Node([0], 0, 1)]
    ids: list[int] = []
    packed_index = [numpy.zeros(len(sequence.ids), dtype=int) for sequence in sequences]  # where each token went
    for node in nodes:
        for member in node.members:
            packed_index[member][node.start : node.end] = numpy.arange(len(ids), len(ids) + node.end - node.start)
        ids += sequences[node.members[0]].ids[node.start : node.end]
    output_index = [
        index for s, own in zip(sequences, packed_index, strict=True) for index in own[s.output_positions].tolist()
    ]

    segments = [Segment(node.end - node.start, node.parent) for node in nodes]
    media = [sequences[node.members[0]].media for node in nodes]
    held_media = [own if node.start == 0 else None for node, own in zip(nodes, media, strict=True)]
    read = None if sequences[0].in_router_loss else sorted(set(output_index))
    if start:
        attention = SegmentAttention(_after_prefix(segments, start), mode.varlen, read)
    else:
        attention = segment_attention(model, segments, held_media, mode.varlen, read)
    inputs = mixing_inputs(attention, SegmentRecurrence(segments), model.device)
    inputs |= {"input_ids": torch.tensor([ids]), "position_ids": _position_ids(nodes, media, model)}
    if mode.ranks.size > 1:
        inputs[row_shard.KEYWORD] = row_shard.RowShard.of(mode.ranks, len(ids), output_index, model.device)
    if any(held_media):
        inputs[tower.KEYWORD] = items_of(held_media)
    repeats = numpy.repeat([len(node.members) for node in nodes], [segment.length for segment in segments])
    return inputs, output_index, torch.from_numpy(repeats)[None]


def _after_prefix(segments: list[Segment], length: int) -> list[Segment]:
    """The same tree below a root whose keys and values are all cached."""
    children = [Segment(segment.length, 0 if segment.parent is None else segment.parent + 1) for segment in segments]
    return [Segment(length, cached=length), *children]


def _position_ids(nodes: list[Node], media: list[Media | None], model: PreTrainedModel) -> Tensor:
    """Each token keeps the position that it has in its own sequence. Under M-RoPE that is one for each axis."""
    parts = [
        positions(model, [own], torch.arange(node.start, node.end)[None])
        for node, own in zip(nodes, media, strict=True)
    ]
    axes = max((part.shape[:-1] for part in parts), key=len)
    return torch.cat([part.expand(*axes, -1) for part in parts], dim=-1)


def _padded_rows(
    sequences: list[TokenSequence], mode: ForwardMode, model: PreTrainedModel
) -> tuple[dict[str, object], list[int], Tensor]:
    """Padded on the right."""
    sequences = sequences or [DUMMY]
    rows = [torch.tensor(sequence.ids[: sequence.padded_length]) for sequence in sequences]
    ids = pad_sequence(rows, batch_first=True, padding_value=model.config.get_text_config().pad_token_id or 0)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    inputs: dict[str, object] = {"input_ids": ids, "attention_mask": mask}
    inputs |= padded_inputs(model, [sequence.media for sequence in sequences], mask, mode.features)
    if any(sequence.second_segment for sequence in sequences):
        starts = torch.tensor([sequence.second_segment or len(sequence.ids) for sequence in sequences])
        inputs["token_type_ids"] = (torch.arange(ids.size(1)) >= starts[:, None]) * mask
    output_index = [row * ids.size(1) + position for row, s in enumerate(sequences) for position in s.output_positions]
    return inputs, output_index, mask


def _moved(value: Value, device: torch.device) -> Value:
    return value.to(device, non_blocking=True) if isinstance(value, Tensor) else value  # type: ignore[return-value]
