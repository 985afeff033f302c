"""The built-in rewards for ReAct-style tool use."""

import json
import re
from typing import Any

from swiftrl.rewards.registry import ORM, orms

MIN_OVERLAP = 0.2


class ReActFormat(ORM):
    """1 for a leading think block, then `Action:`, and later `Action Input:`."""

    def __call__(self, completions: list[str], **kwargs: object) -> list[float]:
        return [float(_is_react(text)) for text in completions]


def _is_react(text: str) -> bool:
    action = re.search(r"</think>\s*Action:", text)
    return text.startswith("<think>") and action is not None and "Action Input:" in text[action.end() :]


class ReactORM(ORM):
    """1 if the last action is the solution's, and so is its input: the same JSON, or free text that overlaps."""

    def __call__(self, completions: list[str], solution: list[object], **kwargs: object) -> list[float | None]:
        pairs = zip(completions, solution, strict=True)
        return [None if truth is None else float(_same_call(text, str(truth))) for text, truth in pairs]


def _same_call(completion: str, solution: str) -> bool:
    (action, given), (wanted_action, wanted) = _last_call(completion), _last_call(solution)
    if action != wanted_action:
        return False
    if isinstance(given, dict) or isinstance(wanted, dict):
        return bool(given == wanted)
    return given == wanted or _rouge_l(given.split(), wanted.split()) >= MIN_OVERLAP


def _last_call(text: str) -> tuple[str, Any]:
    """Return the last action and its input. A final answer has no action, and is compared as free text."""
    _, found, call = text.rpartition("Action:")
    if not found:
        return "", text.rpartition("Final Answer:")[2].strip()
    action, has_input, argument = call.partition("Observation:")[0].partition("Action Input:")
    argument = argument.strip() if has_input else "{}"
    try:
        parsed = json.loads(argument)
    except (ValueError, RecursionError):
        parsed = None
    return action.strip(), parsed if isinstance(parsed, dict) else argument


def _rouge_l(first: list[str], second: list[str]) -> float:
    """Return the F-score of the longest common subsequence."""
    lengths = [0] * (len(second) + 1)
    for word in first:
        above = lengths[:]
        for index, other in enumerate(second, 1):
            lengths[index] = above[index - 1] + 1 if word == other else max(above[index], lengths[index - 1])
    return 2 * lengths[-1] / max(1, len(first) + len(second))


orms.update(react_format=ReActFormat, toolbench=ReactORM)
