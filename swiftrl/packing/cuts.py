"""Cutting the examples of a step into pieces, one forward pass each.

All ranks cut at the same places. So they run the same number of passes, and the tensors that TRL's losses gather
have one shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from swiftrl.data.media.inputs import Media
from swiftrl.packing.hooks import Packing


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


def token_count(shapes: Sequence[Shape], packing: Packing) -> int:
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


def cut(ranks: Sequence[Sequence[Shape]], packing: Packing, batch_size: int, max_tokens: int | None) -> list[slice]:
    """Pieces of each rank's shapes, which are in `grouped_order`. An example that is too large goes alone."""
    # Where every rank has only dead examples, no pass is needed. One must remain, to give zero gradients.
    total = max(1, *(sum(shape.live for shape in shapes) for shapes in ranks))
    if max_tokens is None and not packing.packed:
        return [slice(start, min(start + batch_size, total)) for start in range(0, total, batch_size)]
    budget = max_tokens or batch_size * max(len(s.replies) * s.longest_row for shapes in ranks for s in shapes)

    def fits(start: int, end: int) -> bool:
        return all(token_count(shapes[start:end], packing) <= budget for shapes in ranks)

    def splits_no_group(place: int) -> bool:
        return place == total or not any(s[place].live and s[place].group == s[place - 1].group for s in ranks)

    pieces, start = [], 0
    while start < total:
        end = start + 1
        while end < total and fits(start, end + 1):
            end += 1
        if packing.share_prefix:
            end = next((place for place in range(end, start, -1) if splits_no_group(place)), end)
        pieces.append(slice(start, end))
        start = end
    return pieces
