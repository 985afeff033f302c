"""`box_iou`: how well the completion's boxes cover those of the row's `objects`, from 0 to 1.

Boxes are matched one to one, best overlap first. The sum of their intersections over unions is divided by the larger
count, so both a missed box and a spare one cost. They are read as (x1,y1),(x2,y2) or [x1, y1, x2, y2], in the model's
own coordinates, and only from the `<answer>` span if there is one.
"""

import re
from typing import Any

from swiftrl.rewards import reward

NUMBER = r"\s*(-?\d{1,9}(?:\.\d+)?)\s*"
BOX = re.compile(rf"[(\[]{NUMBER},{NUMBER}(?:\)\s*,\s*\(|,){NUMBER},{NUMBER}[)\]]")

Box = list[float]


def area(box: Box) -> float:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def iou(first: Box, second: Box) -> float:
    common = area([*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:])])
    return common and common / (area(first) + area(second) - common)


def matched_overlap(given: list[Box], wanted: list[Box]) -> float:
    pairs = sorted(((iou(a, b), i, j) for i, a in enumerate(given) for j, b in enumerate(wanted)), reverse=True)
    total, matched_given, matched_wanted = 0.0, set(), set()
    for overlap, i, j in pairs:
        if i not in matched_given and j not in matched_wanted:
            total += overlap
            matched_given.add(i)
            matched_wanted.add(j)
    return total / max(len(given), len(wanted))


@reward
def box_iou(completions: list[str], objects: list[dict[str, Any] | None]) -> list[float | None]:
    scores: list[float | None] = []
    for text, truth in zip(completions, objects, strict=True):
        answer = text.split("<answer>", 1)[-1].partition("</answer>")[0]
        given = [list(map(float, box)) for box in BOX.findall(answer)]
        wanted = [box for box in (truth or {}).get("scaled_bbox", []) if len(box) == 4]
        scores.append(matched_overlap(given, wanted) if wanted else None)
    return scores
