"""How long the rows are: in a sample of the data, or at the flags' limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy

from swiftrl.data.encode import IGNORED, Example
from swiftrl.data.rows import PAIR_METHODS
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.planning.sizes import Sizes

SAMPLE = 128  # rows
ASSUMED = 2048  # tokens, with neither data nor --max_length


@dataclass(frozen=True)
class Row:
    prompt: int
    replies: tuple[int, ...]  # none yet, where they are to be sampled
    scored: int = 0
    images: int = 0  # tokens of the prompt

    @property
    def longest(self) -> int:
        return self.prompt + max(self.replies, default=0)


@dataclass(frozen=True)
class Lengths:
    typical: tuple[Row, ...]  # an even sample, shortest first
    longest: Row
    origin: str


def sampled(rows: Any, sizes: Any, image_ids: Sequence[int]) -> Lengths:
    """`rows` are tokenised examples, and `sizes` the tokens of each."""
    order = numpy.argsort(sizes, kind="stable")
    places = order[numpy.linspace(0, len(order) - 1, min(SAMPLE, len(order))).round().astype(int)]
    typical = [_row(rows[int(place)], image_ids) for place in places]
    longest = max((_row(rows[int(place)], image_ids) for place in order[-16:]), key=lambda row: row.longest)
    return Lengths(tuple(typical), longest, "in the data")


def _row(example: Example, image_ids: Sequence[int]) -> Row:
    ids = example.get("prompt") or example["input_ids"]
    images = sum(map(ids.count, image_ids))
    sides = [example[name] for name in ("labels", "rejected_labels") if name in example]
    starts = [next((i for i, label in enumerate(side) if label != IGNORED), len(side)) for side in sides]
    prompt = min(starts, default=len(ids))
    scored = sum(len(side) - side.count(IGNORED) for side in sides)
    return Row(prompt, tuple(len(side) - prompt for side in sides), scored, images)


def at_limits(options: Options, sizes: Sizes) -> Lengths:
    """Memory is planned for rows that are all reply, and time for rows that are half prompt."""
    limit = min(options.max_length or ASSUMED, sizes.context)
    origin = "as --max_length allows" if options.max_length else "assumed, without --max_length"
    if options.has_rewards or options.row_kind == "grpo":
        reach = min(sizes.context, (options.engine and options.vllm_max_model_len) or sizes.context)
        prompt = min(limit, max(reach - options.max_completion_length, reach // 2))
        row = Row(prompt, (), 0, _images(options, sizes, prompt))
        return Lengths((row,), row, origin)
    images, sides = _images(options, sizes, limit // 2), 1 + (options.method in PAIR_METHODS)
    rows = [Row(p, (limit - p,) * sides, (limit - p) * sides, images) for p in (limit // 2, max(1, images))]
    return Lengths((rows[0],), rows[1], origin)


def _images(options: Options, sizes: Sizes, most: int) -> int:
    """One picture a row, as large as is allowed."""
    if not sizes.patch_pixels:
        return 0
    variables = environment.media_numbers()
    pixels = min(filter(None, [options.max_pixels, variables.get("MAX_PIXELS")]), default=float("inf"))
    return int(min(most, variables.get("IMAGE_MAX_TOKEN_NUM") or pixels / (sizes.patch_pixels * sizes.patches)))


def capped(lengths: Lengths, limit: int) -> Lengths:
    """As if each longer row had shrunk to `limit` tokens."""

    def shrunk(row: Row) -> Row:
        share = min(1, limit / row.longest)
        prompt, scored, images, *replies = (ceil(share * n) for n in (row.prompt, row.scored, row.images, *row.replies))
        return Row(prompt, tuple(replies), scored, images)

    return Lengths(tuple(map(shrunk, lengths.typical)), shrunk(lengths.longest), lengths.origin)
