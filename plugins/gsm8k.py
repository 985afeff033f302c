"""Rewards for GSM8K and other problems whose answer is one number.

`gsm8k_accuracy`: 1 if the last answer marked by `####` or `\\boxed{}` equals the row's. It reads the column
`solution`, or else GSM8K's own `answer`: a bare number, or a worked answer that ends in `#### 72`.
`gsm8k_format`: 1 if the completion has exactly one `####`, and ends with the number after it.
"""

import re

from swiftrl.rewards import ORM, MathAccuracy, orms

NUMBER = r"\\?\$?\s*(-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?)"
FINAL = re.compile(rf"####\s*+{NUMBER}\.?\s*\Z")


def last_marked(text: str) -> str:
    """Return only the last marked answer, in a form that the `accuracy` reward reads."""
    hashes, box = text.rfind("####"), text.rfind("\\boxed")
    if box > hashes or hashes < 0:
        return text[box:] if box >= 0 else ""
    line = text[hashes + 4 :].strip().partition("\n")[0]
    return f"<answer>{line}</answer>"


class Gsm8kAccuracy(ORM):
    def __call__(
        self,
        completions: list[str],
        solution: list[object] | None = None,
        answer: list[object] | None = None,
        **kwargs: object,
    ) -> list[float | None]:
        if solution is None and answer is None:
            raise ValueError("the data has neither a `solution` nor an `answer` column. Rename one with --columns")
        absent = [None] * len(completions)
        pairs = zip(solution or absent, answer or absent, strict=True)
        truths = [worked if own is None else own for own, worked in pairs]
        return MathAccuracy()(list(map(last_marked, completions)), truths)


class Gsm8kFormat(ORM):
    def __call__(self, completions: list[str], **kwargs: object) -> list[float]:
        return [float(text.count("####") == 1 and bool(FINAL.search(text))) for text in completions]


orms["gsm8k_accuracy"] = Gsm8kAccuracy
orms["gsm8k_format"] = Gsm8kFormat
