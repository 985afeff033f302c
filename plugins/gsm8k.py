"""Rewards for GSM8K and other problems whose answer is one number.

`gsm8k_accuracy`: 1 if the last number marked by `####` or `\\boxed{}` equals the row's. It reads the column
`solution`, a bare number or a worked answer that ends in `#### 72`.
`gsm8k_format`: 1 if the completion has exactly one `####`, and ends with the number after it.
"""

import re
from decimal import Decimal

from swiftrl.rewards import ORM, orms

NUMBER = r"\\?\$?\s*(-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?)"
MARKED = re.compile(rf"(?:####|\\boxed\{{)\s*+{NUMBER}")
FINAL = re.compile(rf"####\s*+{NUMBER}\.?\s*\Z")


def marked_number(text: str) -> Decimal | None:
    found = MARKED.findall(text)
    return Decimal(found[-1].replace(",", "")) if found else None


class Gsm8kAccuracy(ORM):
    def __call__(self, completions: list[str], solution: list[object], **kwargs: object) -> list[float | None]:
        truths = [marked_number(f"#### {truth}") for truth in solution]
        pairs = zip(completions, truths, strict=True)
        return [None if truth is None else float(marked_number(text) == truth) for text, truth in pairs]


class Gsm8kFormat(ORM):
    def __call__(self, completions: list[str], **kwargs: object) -> list[float]:
        return [float(text.count("####") == 1 and bool(FINAL.search(text))) for text in completions]


orms["gsm8k_accuracy"] = Gsm8kAccuracy
orms["gsm8k_format"] = Gsm8kFormat
