"""How long the rows are: in a sample of the data, or at the flags' limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import ceil
from statistics import median_high

import numpy
from datasets import Dataset

from swiftrl.data.encode import IGNORED, Example
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.packing.tree import common_length
from swiftrl.planning.sizes import Sizes

SAMPLE = 128  # rows
ASSUMED = 2048  # tokens, with neither data nor --max_length


@dataclass(frozen=True)
class RowLengths:
    prompt: int
    responses: tuple[int, ...]  # response lengths; empty if the completions are still to be sampled
    scored: int = 0
    images: int = 0  # image tokens in the prompt

    @property
    def longest(self) -> int:
        return self.prompt + max(self.responses, default=0)


@dataclass(frozen=True)
class Lengths:
    typical: tuple[RowLengths, ...]  # an even sample, shortest first
    longest: RowLengths
    origin: str
    common_start: int = 0  # tokens that a typical row shares with others, such as a system prompt


def sampled(rows: Dataset, sizes: numpy.ndarray, image_ids: Sequence[int], options: Options) -> Lengths:
    """`rows` are tokenised examples, and `sizes` the tokens of each."""
    order = numpy.argsort(sizes, kind="stable")
    indices = order[numpy.linspace(0, len(order) - 1, min(SAMPLE, len(order))).round().astype(int)]
    examples = [rows[int(index)] for index in indices]
    typical = [_row(example, image_ids, options) for example in examples]
    longest = max((_row(rows[int(index)], image_ids, options) for index in order[-16:]), key=lambda row: row.longest)
    prompts = sorted(_ids(example)[: row.prompt] for example, row in zip(examples, typical, strict=True))
    starts = [] if longest.images else [common_length(list(pair)) for pair in pairwise(prompts)]
    return Lengths(tuple(typical), longest, "in the data", median_high(starts or [0]))


def _ids(example: Example) -> list[int]:
    return example.get("prompt") or example["input_ids"]


def _row(example: Example, image_ids: Sequence[int], options: Options) -> RowLengths:
    ids = _ids(example)
    images = sum(map(ids.count, image_ids))
    if options.has_task:
        texts = [ids[start:end] for start, end in pairwise(accumulate(example["lengths"], initial=0))]
        if "reranker" in options.task_type:
            texts = sorted(texts, key=len)[-1 - options.max_negative_samples :]
        prompt = min(common_length(texts), *(len(text) - 1 for text in texts))
        return RowLengths(prompt, tuple(len(text) - prompt for text in texts), len(texts), images)
    sides = [example[name] for name in ("labels", "rejected_labels") if name in example]
    starts = [next((i for i, label in enumerate(side) if label != IGNORED), len(side)) for side in sides]
    prompt = min(starts, default=len(ids))
    scored = sum(len(side) - side.count(IGNORED) for side in sides)
    return RowLengths(prompt, tuple(len(side) - prompt for side in sides), scored, images)


def at_limits(options: Options, sizes: Sizes) -> Lengths:
    """Assume rows at the flags' limits: all response for the memory estimate, half prompt for the time estimate."""
    limit = min(options.max_length or ASSUMED, sizes.context)
    origin = "as --max_length allows" if options.max_length else "assumed, without --max_length"
    if options.row_kind == "prompts":
        context = min(sizes.context, (options.engine and options.vllm_max_model_len) or sizes.context)
        prompt = min(limit, max(context - options.max_completion_length, context // 2))
        row = RowLengths(prompt, (), 0, _images(options, sizes, prompt))
        return Lengths((row,), row, origin)
    images = _images(options, sizes, limit // 2)
    if options.has_task:
        texts = {"seq_cls": 1, "embedding": 2 + (options.infonce_hard_negatives or 0)}
        count = texts.get(options.task_type, 1 + options.max_negative_samples)
        row = RowLengths(max(1, images), (limit - max(1, images),) * count, count, images)
        return Lengths((row,), row, origin)
    sides = 2 if options.row_kind == "pairs" else 1
    rows = [RowLengths(p, (limit - p,) * sides, (limit - p) * sides, images) for p in (limit // 2, max(1, images))]
    return Lengths((rows[0],), rows[1], origin)


def _images(options: Options, sizes: Sizes, most: int) -> int:
    """The image tokens in a row, assuming one image of the largest allowed size."""
    if not sizes.patch_pixels:
        return 0
    variables = environment.media_numbers()
    pixels = min(filter(None, [options.max_pixels, variables.get("MAX_PIXELS")]), default=float("inf"))
    return int(min(most, variables.get("IMAGE_MAX_TOKEN_NUM") or pixels / (sizes.patch_pixels * sizes.patches)))


def capped(lengths: Lengths, limit: int) -> Lengths:
    """Scale each row that is longer than `limit` tokens down to that length."""

    def shrunk(row: RowLengths) -> RowLengths:
        share = min(1, limit / row.longest)
        prompt, scored, images, *responses = (
            ceil(share * n) for n in (row.prompt, row.scored, row.images, *row.responses)
        )
        return RowLengths(prompt, tuple(responses), scored, images)

    return Lengths(tuple(map(shrunk, lengths.typical)), shrunk(lengths.longest), lengths.origin)
