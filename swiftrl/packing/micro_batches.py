"""Splitting units into micro-batches of up to a token budget."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from swiftrl.packing.mode import ForwardMode
from swiftrl.packing.sequence import TokenSequence, Unit
from swiftrl.packing.tree import prefix_tree

# To save forward passes, repeated prompts may add this share to a step's tokens, and a repeated system prompt as much.
REPEATED_SHARE = 0.024


@dataclass(frozen=True)
class UnitSize:
    """What the ranks tell each other of a unit, and what the planner knows of one."""

    group: int  # equal for units with the same prompt
    prompt: int  # tokens
    completions: tuple[int, ...]  # the tokens that each sequence has after the prompt
    count: int = 1  # its share of the loss's denominator
    has_outputs: bool = True  # false for a unit that adds nothing to the gradient
    repeated: int = 0  # of the completions' tokens, those that an episode's sequences share with each other

    @classmethod
    def of(cls, unit: Unit[object]) -> "UnitSize":
        first, *others = unit.sequences
        prompt = first.ids[: first.prompt_length]
        key = _prompt_key(first)
        if first.media_end > first.prompt_length or any(_prompt_key(other) != key for other in others):
            prompt, key = [], ()
        completions = tuple(len(sequence.ids) - len(prompt) for sequence in unit.sequences)
        has_outputs = any(sequence.output_positions for sequence in unit.sequences)
        repeated = 0
        if first.is_branch:
            computed = sum(node.end - node.start for node in prefix_tree(unit.sequences, share_prefix=True))
            repeated = max(0, len(prompt) + sum(completions) - computed)
        return cls(hash(key), len(prompt), completions, unit.count, has_outputs, repeated)

    @property
    def tokens(self) -> int:
        """With the prompt counted for each completion, as other tools count."""
        return self.prompt * len(self.completions) + sum(self.completions)

    @property
    def longest_sequence(self) -> int:
        return self.prompt + max(self.completions)


def _prompt_key(sequence: TokenSequence) -> tuple[int, ...]:
    """Only integers, so that its hash is the same on all ranks."""
    prompt = sequence.ids[: sequence.prompt_length]
    return (*prompt, sequence.media.key) if sequence.media else tuple(prompt)


def grouped_order(sizes: Sequence[UnitSize]) -> list[int]:
    """Groups together and long before short, which keeps padding low and the ranks' micro-batches alike."""
    longest: dict[int, int] = {}
    for size in sizes:
        longest[size.group] = max(longest.get(size.group, 0), size.longest_sequence)
    keys = [(-longest[size.group], size.group, -size.longest_sequence) for size in sizes]
    return sorted(range(len(sizes)), key=keys.__getitem__)


def token_count(sizes: Sequence[UnitSize], mode: ForwardMode) -> int:
    """At most this many tokens go through the model for a micro-batch of these units."""
    if not mode.packed:
        width = max((size.longest_sequence for size in sizes), default=0)
        return width * sum(len(size.completions) for size in sizes)
    computed = [size for size in sizes if size.has_outputs]
    if mode.share_prefix:
        prompts = sum({size.group: size.prompt for size in computed}.values())
        prompts -= sum(size.repeated for size in computed)
    else:
        prompts = sum(size.prompt * len(size.completions) for size in computed)
    return prompts + sum(sum(size.completions) for size in computed)


def batch_budget(sizes: Sequence[UnitSize], batch_size: int) -> int:
    """The tokens of a padded batch of the longest unit."""
    return batch_size * max((len(size.completions) * size.longest_sequence for size in sizes), default=0)


def split_micro_batches(
    sizes: Sequence[UnitSize], mode: ForwardMode, batch_size: int, budget: int | None
) -> list[slice]:
    """Slices of units that are in `grouped_order`. A unit that is too large for the budget goes alone.

    Without a budget, each slice has `batch_size` units.
    """
    total = len(sizes)
    if budget is None or not total:
        return [slice(start, start + batch_size) for start in range(0, total, batch_size)]
    filled = _split_at(range(1, total + 1), sizes, mode, budget)
    if not mode.share_prefix:
        return filled
    between_groups = [end for end in range(1, total) if sizes[end].group != sizes[end - 1].group]
    whole = _split_at([*between_groups, total], sizes, mode, budget)

    def tokens(slices: list[slice]) -> int:
        return sum(token_count(sizes[part], mode) for part in slices)

    # Groups stay whole, unless that takes more forward passes only to save a few tokens of short prompts.
    if len(whole) > len(filled) and tokens(filled) <= (1 + REPEATED_SHARE) * token_count(sizes, mode):
        return filled
    return whole


def _split_at(edges: Sequence[int], sizes: Sequence[UnitSize], mode: ForwardMode, budget: int) -> list[slice]:
    """Each micro-batch ends at the last of the sorted `edges` that fits the budget, or else where it is full."""

    def tokens(start: int, end: int) -> int:
        return token_count(sizes[start:end], mode)

    slices: list[slice] = []
    start = 0
    while start < edges[-1]:
        most = 2  # doubled until that many units no longer fit, which keeps the search below short
        while start + most < edges[-1] and tokens(start, start + most) <= budget:
            most *= 2
        ends = range(start + 1, min(edges[-1], start + most) + 1)
        full = start + max(1, bisect_right(ends, budget, key=partial(tokens, start)))
        fitting = bisect_right(edges, full)
        end = edges[fitting - 1] if fitting and edges[fitting - 1] > start else full
        slices.append(slice(start, end))
        start = end
    return slices
