"""`short_answer`: word-overlap F1 between a completion and the `solution` column, as in SQuAD's scoring.

The answer alone scores 1. Every other word lowers the score, so listing guesses or repeating the prompt pays little.
"""

import re
from collections import Counter

from swiftrl.rewards import reward


def words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", text.lower()))


@reward
def short_answer(completions: list[str], solution: list[object]) -> list[float | None]:
    scores: list[float | None] = []
    for completion, truth in zip(completions, solution, strict=True):
        given, wanted = words(completion.rpartition("</think>")[2]), words(str(truth))
        overlap = 2 * (given & wanted).total() / max(1, given.total() + wanted.total())
        scores.append(None if truth is None else overlap)
    return scores
