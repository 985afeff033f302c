"""`count`: 1 if the completion gives one number, in digits or as a word, and it is the column `solution`.

Only the `<answer>` span is read, if there is one. Several different numbers score 0, so listing guesses does not pay.
"""

import re

from swiftrl.rewards import reward

WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
NAMES = {word: value for value, word in enumerate(WORDS.split())}
NUMBER = re.compile(rf"-?\d{{1,15}}(?:\.\d+)?|\b(?:{'|'.join(NAMES)})\b")


def numbers(text: str) -> set[float]:
    answer = text.lower().split("<answer>", 1)[-1].partition("</answer>")[0]
    return {float(NAMES.get(found, found)) for found in NUMBER.findall(answer)}


@reward
def count(completions: list[str], solution: list[object]) -> list[float | None]:
    pairs = zip(completions, (numbers(str(truth)) for truth in solution), strict=True)
    return [float(numbers(text) == truth) if len(truth) == 1 else None for text, truth in pairs]
