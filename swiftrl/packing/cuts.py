"""Cutting the examples of a step into pieces, one forward pass each.

All ranks cut at the same places. So they run the same number of passes, and the tensors that TRL's losses gather
have one shape.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from swiftrl.data.media.inputs import Media
from swiftrl.packing.hooks import ForwardMode

REPEATED_SHARE = 0.05  # of a step's tokens, that splitting groups may add in order to save forward passes


@dataclass(frozen=True)
class Shape:
    """The size of one example: a conversation, a preference pair, or a sampled completion."""

    group: int  # equal for examples with the same prompt
    prompt: int
    replies: tuple[int, ...]
    units: int = 1  # how much it counts in the loss's mean: its scored tokens in SFT
    live: bool = True  # false if it is known to add nothing to the gradient

    @classmethod
    def of(
        cls, prompt: Sequence[int], *replies: int, units: int = 1, live: bool = True, media: Media | None = None
    ) -> "Shape":
        return cls(hash((*prompt, media.key) if media else tuple(prompt)), len(prompt), replies, units, live)

    @property
    def tokens(self) -> int:
        """With the prompt counted for each reply, as other tools count."""
        return self.prompt * len(self.replies) + sum(self.replies)

    @property
    def longest_row(self) -> int:
        return self.prompt + max(self.replies)


def grouped_order(shapes: Sequence[Shape]) -> list[int]:
    """Groups together, long before short and dead last, so that the ranks' examples line up."""
    longest: dict[int, int] = {}
    for shape in shapes:
        longest[shape.group] = max(longest.get(shape.group, 0), shape.longest_row)
    keys = [(not shape.live, -longest[shape.group], shape.group, -shape.longest_row) for shape in shapes]
    return sorted(range(len(shapes)), key=keys.__getitem__)


def token_count(shapes: Sequence[Shape], packing: ForwardMode) -> int:
    """At most this many tokens go through the model for one piece."""
    if not packing.packed:
        width = max(shape.prompt for shape in shapes) + max(max(shape.replies) for shape in shapes)
        return width * sum(len(shape.replies) for shape in shapes)
    live = [shape for shape in shapes if shape.live]
    if packing.share_prefix:
        prompts = sum({shape.group: shape.prompt for shape in live}.values())
    else:
        prompts = sum(shape.prompt * len(shape.replies) for shape in live)
    return prompts + sum(sum(shape.replies) for shape in live)


def batch_budget(shapes: Sequence[Shape], batch_size: int) -> int:
    """The tokens of a padded batch of the longest example."""
    return batch_size * max((len(shape.replies) * shape.longest_row for shape in shapes), default=0)


def cut(ranks: Sequence[Sequence[Shape]], packing: ForwardMode, batch_size: int, max_tokens: int | None) -> list[slice]:
    """Pieces of each rank's shapes, which are in `grouped_order`. An example that is too large goes alone."""
    # Where every rank has only dead examples, no pass is needed. One must remain, to give zero gradients.
    total = max(1, *(sum(shape.live for shape in shapes) for shapes in ranks))
    if max_tokens is None and not packing.packed:
        return [slice(start, min(start + batch_size, total)) for start in range(0, total, batch_size)]
    budget = max_tokens or max(batch_budget(shapes, batch_size) for shapes in ranks)

    filled = _cut_at(range(1, total + 1), ranks, packing, budget)
    if not packing.share_prefix:
        return filled
    edges = [end for end in range(1, total) if not any(s[end].live and s[end].group == s[end - 1].group for s in ranks)]
    aligned = _cut_at([*edges, total], ranks, packing, budget)

    def tokens(pieces: list[slice]) -> int:
        return sum(token_count(shapes[piece], packing) for shapes in ranks for piece in pieces)

    # Groups stay whole, unless that takes more forward passes only to save a few tokens of short prompts.
    if len(aligned) > len(filled) and tokens(filled) <= (1 + REPEATED_SHARE) * tokens(aligned):
        return filled
    return aligned


def _cut_at(edges: Sequence[int], ranks: Sequence[Sequence[Shape]], packing: ForwardMode, budget: int) -> list[slice]:
    """Each micro-batch ends at the last of the sorted `edges` that fits the budget, or else where it is full."""

    def tokens(start: int, end: int) -> int:
        return max(token_count(shapes[start:end], packing) for shapes in ranks)

    pieces, start, total = [], 0, edges[-1]
    while start < total:
        reach = 2
        while start + reach < total and tokens(start, start + reach) <= budget:
            reach *= 2
        ends = range(start + 1, min(total, start + reach) + 1)
        full = start + max(1, bisect_right(ends, budget, key=partial(tokens, start)))
        fitting = bisect_right(edges, full)
        end = edges[fitting - 1] if fitting and edges[fitting - 1] > start else full
        pieces.append(slice(start, end))
        start = end
    return pieces
