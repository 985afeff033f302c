"""A row's `objects`, written into its `<ref-object>` and `<bbox>` tags as the model's family writes them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swiftrl.data.media.specs import MediaSpec
from swiftrl.data.rows import BadRow, Message

# The formats of an object's name and of its box. `corners` is like (1,2),(3,4) and `numbers` like [1, 2, 3, 4].
STYLES = {
    "legacy": ("<|object_ref_start|>{}<|object_ref_end|>", "<|box_start|>{corners}<|box_end|>"),
    "new": ("{}", "{numbers}"),
    "internvl": ("<ref>{}</ref>", "<box>[{numbers}]</box>"),
    "plain": ("{}", "[{corners}]"),
}


@dataclass(frozen=True)
class Grounding:
    style: str
    in_pixels: bool  # of the resized image; otherwise from 0 to 1000

    @classmethod
    def of(cls, model_type: str, norm_bbox: str | None, qwen_style: str) -> "Grounding":
        style = qwen_style if model_type.startswith("qwen") else "internvl" if model_type == "internvl" else "plain"
        return cls(style, norm_bbox == "none" if norm_bbox else model_type == "qwen2_5_vl")

    def boxes(self, objects: dict[str, Any], images: list[MediaSpec]) -> list[list[int]]:
        boxes, owners = (_list(objects, name) for name in ("bbox", "image_id"))
        if (unit := objects.get("bbox_type") or "real") not in ("real", "norm1"):
            raise BadRow("`objects.bbox_type` is not real or norm1")
        scaled = []
        for box, owner in zip(boxes, owners + [0] * len(boxes), strict=False):
            if not isinstance(box, list) or len(box) not in (2, 4) or not all(map(_is_number, box)):
                raise BadRow("an item of `objects.bbox` is not four numbers, or two for a point")
            if not isinstance(owner, int) or not 0 <= owner < len(images):
                raise BadRow("`objects.image_id` names an image that the row does not have")
            old = images[owner].original if unit == "real" else (1, 1)
            new = images[owner].size if self.in_pixels else (1000, 1000)
            axes = [sorted(round(value / old[axis] * new[axis]) for value in box[axis::2]) for axis in (0, 1)]
            scaled.append([value for corner in zip(*axes, strict=True) for value in corner])
        return scaled

    def written(self, messages: list[Message], objects: dict[str, Any], boxes: list[list[int]]) -> list[Message]:
        name_form, box_form = STYLES[self.style]
        fillings: dict[str, Iterator[str]] = {
            "<ref-object>": (name_form.format(name) for name in _list(objects, "ref")),
            "<bbox>": (box_form.format(corners=_corners(box), numbers=box) for box in boxes),
        }

        def filling(tag: re.Match[str]) -> str:
            if (text := next(fillings[tag[0]], None)) is None:
                raise BadRow(f"there are more {tag[0]} tags than `objects` has items")
            return text

        return [message | {"content": re.sub("|".join(fillings), filling, message["content"])} for message in messages]


def _list(objects: dict[str, Any], name: str) -> list[Any]:
    if not isinstance(items := objects.get(name) or [], list):
        raise BadRow(f"`objects.{name}` is not a list")
    return items


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _corners(box: list[int]) -> str:
    return ",".join(f"({x},{y})" for x, y in zip(box[::2], box[1::2], strict=True))
