"""Examples of token ids and labels: their shapes, and their padded batches."""

from typing import Any

import torch
from trl.trainer.utils import pad

from swiftrl.data.encode import IGNORED, Example
from swiftrl.data.media.inputs import KEYWORD as MEDIA
from swiftrl.data.media.inputs import Media
from swiftrl.packing.cuts import Shape

Batch = dict[str, Any]


def row_shape(example: Example) -> Shape:
    ids, labels, media = example["input_ids"], example["labels"], example.get("media")
    prompt, units = _shared_prompt(ids, labels, media), len(labels) - labels.count(IGNORED)
    return Shape.of(prompt, len(ids) - len(prompt), units=units, live=units > 0, media=media)


def pair_shape(example: Example) -> Shape:
    chosen, rejected = example["input_ids"], example["rejected_ids"]
    media, other = example.get("media"), example.get("rejected_media")
    prompt = _shared_prompt(chosen, example["labels"], media)
    same_media = (media and media.key) == (other and other.key)
    if not same_media or prompt != _shared_prompt(rejected, example["rejected_labels"], other):
        prompt = []
    return Shape.of(prompt, len(chosen) - len(prompt), len(rejected) - len(prompt), media=media)


def row_batch(examples: list[Example], pad_id: int) -> Batch:
    """Padded on the right."""
    ids = [torch.tensor(example["input_ids"]) for example in examples]
    batch = {
        "input_ids": pad(ids, pad_id),
        "attention_mask": pad([torch.ones_like(row) for row in ids]),
        "labels": pad([torch.tensor(example["labels"]) for example in examples], IGNORED),
    }
    if any(example.get("weights") for example in examples):
        batch["weights"] = pad([torch.tensor(e["weights"] or [1.0] * len(e["labels"])) for e in examples])
    return batch | media_of([example.get("media") for example in examples])


def sides(pairs: list[Example]) -> list[Example]:
    """All chosen rows, then all rejected."""
    names = (("input_ids", "labels", "media"), ("rejected_ids", "rejected_labels", "rejected_media"))
    return [dict(zip(names[0], map(pair.get, side), strict=True)) for side in names for pair in pairs]


def media_of(shown: list[Media | None]) -> Batch:
    return {MEDIA: shown} if any(shown) else {}


def first_target(labels: list[int], start: int = 0) -> int:
    return next((index for index in range(start, len(labels)) if labels[index] != IGNORED), len(labels))


def reply_start(example: Example) -> int:
    """Where another reply could take this one's place. All media stay in the prompt."""
    media = example.get("media")
    return first_target(example["labels"], media.end if media else 0)


def _shared_prompt(ids: list[int], labels: list[int], media: Media | None) -> list[int]:
    """What other rows could share: all before the first target, unless media come after that."""
    start = first_target(labels)
    return [] if media and media.end > start else ids[:start]
