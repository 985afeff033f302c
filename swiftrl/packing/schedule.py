"""A step's micro-batches in the order in which they run, with the prefixes that they share.

Two kinds of prefix are kept from one micro-batch to the next: the prompt of a group that is too large for one, and the
start of all of a rank's sequences, such as a system prompt. Each rank splits its own units. The ranks then add empty
micro-batches until they run the same forward and backward passes, as DeepSpeed needs.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, zip_longest

from swiftrl.packing.micro_batches import REPEATED_SHARE, UnitSize, grouped_order, split_micro_batches, token_count
from swiftrl.packing.mode import ForwardMode
from swiftrl.packing.sequence import Unit, sequences_of
from swiftrl.packing.shared_prefix import SharedPrefix
from swiftrl.packing.tree import KEYS_PER_SAVED_TOKEN, MIN_SHARED_TOKENS

Indices = list[int]  # of the units in one micro-batch


@dataclass(frozen=True)
class Shape:
    """What the ranks tell each other of a `Split`: mainly its numbers of micro-batches."""

    large_groups: list[int]
    others: int
    shares_start: bool
    saved_tokens: int


@dataclass(frozen=True)
class Split:
    large_groups: list[list[Indices]]  # for each group whose prompt is kept, its micro-batches; the most come first
    others: list[Indices]
    shares_start: bool = False
    saved_tokens: int = 0  # by keeping the large groups' prompts

    @property
    def shape(self) -> Shape:
        return Shape(list(map(len, self.large_groups)), len(self.others), self.shares_start, self.saved_tokens)

    @property
    def parts(self) -> int:
        """How many passes would compute the start of the sequences, if it were not kept."""
        return len(self.large_groups) + len(self.others)


@dataclass(frozen=True)
class MicroBatch:
    indices: Indices
    prefix: SharedPrefix | None = None  # which it continues
    finishes: tuple[SharedPrefix, ...] = ()  # the prefixes that no later micro-batch continues, innermost first


def split_step(
    sizes: Sequence[UnitSize], mode: ForwardMode, batch_size: int, budget: int | None, common_start: int | None
) -> Split:
    """`common_start` is the number of tokens that all the units start with, or None if no prefix may be kept."""
    split = _split(sizes, mode, batch_size, budget, keeps_prompts=common_start is not None)
    if not budget or not common_start or common_start < MIN_SHARED_TOKENS:
        return split
    prompts = len({size.group for size in sizes if size.has_outputs})
    once = token_count(sizes, mode) - (prompts - 1) * common_start
    if (split.parts - 1) * common_start <= REPEATED_SHARE * once:
        return split
    # The budget counts the start with every prompt. Now it counts once, and each sequence pays for its copied keys.
    sequences = Counter(size.group for size in sizes for _ in size.completions)
    copies = {group: -(-common_start * count // KEYS_PER_SAVED_TOKEN) for group, count in sequences.items()}
    saved = [min(size.prompt, max(0, common_start - copies[size.group])) for size in sizes]
    shorter = [replace(size, prompt=size.prompt - tokens) for size, tokens in zip(sizes, saved, strict=True)]
    split = _split(shorter, mode, batch_size, max(1, budget - max(saved)), keeps_prompts=True)
    return replace(split, shares_start=split.parts > 1)


def _split(
    sizes: Sequence[UnitSize], mode: ForwardMode, batch_size: int, budget: int | None, keeps_prompts: bool
) -> Split:
    def micro_batches(indices: Indices) -> list[Indices]:
        return [indices[part] for part in split_micro_batches([sizes[i] for i in indices], mode, batch_size, budget)]

    order = [index for index in grouped_order(sizes) if sizes[index].has_outputs]
    if not (keeps_prompts and budget):
        return Split([], micro_batches(order))
    large_groups, others, saved_tokens = [], [], 0
    for _, group in groupby(order, lambda index: sizes[index].group):
        members = list(group)
        tokens = token_count([sizes[index] for index in members], mode)
        parts = micro_batches(members) if tokens > budget else [members]
        if (repeated := (len(parts) - 1) * sizes[members[0]].prompt) > REPEATED_SHARE * tokens:
            large_groups.append(parts)
            saved_tokens += repeated
        else:
            others += members
    return Split(sorted(large_groups, key=len, reverse=True), micro_batches(others), saved_tokens=saved_tokens)


def aligned(split: Split, shapes: Sequence[Shape]) -> Split:
    """This rank's split in the shape that all ranks use. Where it has no large group, other micro-batches fill in."""
    counts = [max(column) for column in zip_longest(*(shape.large_groups for shape in shapes), fillvalue=0)]
    large_groups, others = [], split.others
    for count, parts in zip_longest(counts, split.large_groups):
        if parts is None:
            parts, others = others[:count], others[count:]
        large_groups.append(_padded(parts, count))
    left = max(shape.others - sum(counts[len(shape.large_groups) :]) for shape in shapes)
    # A step without outputs keeps one pass, to give zero gradients.
    others = _padded(others, max(left, 0 if counts else 1))
    return Split(large_groups, others, any(shape.shares_start for shape in shapes))


def waits_more_than_it_saves(shapes: Sequence[Shape], budget: int) -> bool:
    """Whether the ranks' large groups match so badly that, in lockstep, computing prompts again would be faster."""
    common = aligned(Split([], []), shapes).shape
    added = sum(common.large_groups) + common.others - max(sum(each.large_groups) + each.others for each in shapes)
    return bool(common.large_groups) and added * budget > max(shape.saved_tokens for shape in shapes)


def _padded(micro_batches: list[Indices], count: int) -> list[Indices]:
    return micro_batches + [[] for _ in range(count - len(micro_batches))]


def schedule(split: Split, units: Sequence[Unit[object]]) -> list[MicroBatch]:
    start = SharedPrefix(sequences_of(list(units))) if split.shares_start else None
    micro_batches = []
    for parts in split.large_groups:
        prompt = SharedPrefix(sequences_of([units[index] for index in chain(*parts)]), start)
        micro_batches += _finishing(prompt, [MicroBatch(indices, prompt) for indices in parts])
    micro_batches += [MicroBatch(indices, start) for indices in split.others]
    return _finishing(start, micro_batches) if start else micro_batches


def _finishing(prefix: SharedPrefix, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
    *earlier, last = micro_batches
    return [*earlier, replace(last, finishes=(*last.finishes, prefix))]
