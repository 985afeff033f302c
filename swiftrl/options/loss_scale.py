"""--loss_scale's modifiers, which weight parts of a response."""

import re
from collections.abc import Iterator

from swiftrl.errors import UserError, did_you_mean
from swiftrl.thinking import EMPTY_THINKING

BASES = ("default", "last_round", "all")
# With no budget for thinking, Seed-OSS says so in a fixed sentence.
NO_BUDGET = r"\A<seed:think><seed:cot_budget_reflect>The current thinking budget is 0[^<]*</[^<]*</seed:think>\s*"
PATTERNS = {
    "ignore_empty_think": (re.compile(f"{EMPTY_THINKING.pattern}|{NO_BUDGET}"), 0.0),
    "ignore_think_prefix": (re.compile(r"\A<think>\n?"), 0.0),
    "hermes": (re.compile(r"(?s)<tool_call>.+?</tool_call>"), 2.0),
}

# For each keyword, its own weight and that of the text up to the next keyword. The numbers are ms-swift's.
PROSE = {"Thought:": (1, 1), "Final Answer:": (1, 1), "Observation:": (2, 0)}
REACT = PROSE | {"Action:": (2, 2), "Action Input:": (2, 2)}
CALLS = (
    "Name:", "Action:", "ACTION:", "Tool:", "Command", "Arguments:", "action input", "ACTION_INPUT:", "Action Input:",
)  # fmt: skip
KEYWORDS = {
    "react": REACT,
    "alpha_umi": REACT | {"Next:": (2, 2)},
    "qwen": {"✿FUNCTION✿:": (2, 2), "✿ARGS✿:": (2, 2), "✿RETURN✿:": (1, 1), "✿RESULT✿:": (2, 0)},
    "agentflan": PROSE | dict.fromkeys(CALLS, (1, 3)),
}
AGENTFLAN_QUESTIONS = (
    "What is the tool you want to use",
    "What are the required parameter names",
    "What is the value of",
)


def parse_loss_scale(text: str) -> tuple[str, list[str]]:
    """Parse `base[+modifier...]`. A modifier alone implies the base `default`."""
    words = text.split("+")
    known = [*BASES, *PATTERNS, *KEYWORDS]
    base = words.pop(0) if words[0] in BASES else "default"
    for word in words:
        if word not in known or word in BASES:
            raise UserError(
                f"--loss_scale {text} is not supported.{did_you_mean(word, known)} Give {', '.join(BASES)}, "
                f"with any of +{' +'.join([*PATTERNS, *KEYWORDS])}."
            )
    return base, words


def weighted_spans(response: str, question: str, modifier: str) -> Iterator[tuple[int, int, float]]:
    """Yield the start, end and weight factor of each part of a response that the modifier applies to."""
    if modifier in PATTERNS:
        pattern, weight = PATTERNS[modifier]
        yield from ((*found.span(), weight) for found in pattern.finditer(response))
    elif modifier == "agentflan" and any(words in question for words in AGENTFLAN_QUESTIONS):
        yield 0, len(response), 3.0
    else:
        marks = list(re.finditer("|".join(map(re.escape, KEYWORDS[modifier])), response))
        for mark, end in zip(marks, [*(later.start() for later in marks[1:]), len(response)], strict=False):
            own, following = KEYWORDS[modifier][mark[0]]
            yield mark.start(), mark.end(), own
            yield mark.end(), end, following
