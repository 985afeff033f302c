"""The built-in rewards, with ms-swift's names and formulas."""

import math
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from swiftrl.errors import UserError
from swiftrl.options.flag import flags_of
from swiftrl.options.groups.rlhf import RewardFlags
from swiftrl.rewards.answers import TAGGED, is_right, last_boxed
from swiftrl.rewards.registry import ORM, orms

# Any number in running text might be a guess, so without a box or tags only a stated answer counts.
STATED = re.compile(r"(?i)\banswer(?: is|:)[:*\s]*(\$\$?[^$]+\$\$?|\\\(.+?\\\)|\\\[.+?\\\])")


def _with_flags(args: object, flags: dict[str, object]) -> SimpleNamespace:
    """Merge the defaults, ms-swift 4's `args` and ms-swift 3's single flags, whose `cosine_max_len` is 1000."""
    defaults = {flag.name: flag.default for flag in flags_of(RewardFlags)} | {"cosine_max_len": 1000}
    return SimpleNamespace(**defaults | (vars(args) if args else {}) | flags)


class MathAccuracy(ORM):
    """1 if the completion's answer is mathematically equal to `solution`, else 0. None if that cannot be read."""

    def __call__(self, completions: list[str], solution: list[object], **kwargs: object) -> list[float | None]:
        return [is_right(self.answer_in(text), truth) for text, truth in zip(completions, solution, strict=True)]

    @staticmethod
    def answer_in(completion: str) -> str | None:
        if tagged := TAGGED.search(completion):
            return tagged[1]
        boxed = last_boxed(completion)
        return next(reversed(STATED.findall(completion)), None) if boxed is None else boxed


class MathORM(MathAccuracy):
    """Like MathAccuracy, but only a `\\boxed{}` answer counts."""

    @staticmethod
    def answer_in(completion: str) -> str | None:
        return last_boxed(completion)


class Format(ORM):
    """1 if the completion is `<think>...</think>`, optional white space, `<answer>...</answer>` and nothing else."""

    def __call__(self, completions: list[str], **kwargs: object) -> list[float]:
        return [float(_has_format(text)) for text in completions]


def _has_format(text: str) -> bool:
    return text.startswith("<think>") and text.endswith("</answer>") and bool(re.search(r"</think>\s*<answer>", text))


class CosineReward(ORM):
    """Half a cosine wave over length: short is best when right, long is least bad when wrong."""

    def __init__(self, args: Any = None, accuracy_orm: Callable[..., Any] | None = None, **flags: object) -> None:
        super().__init__(args)
        args = _with_flags(args, flags)
        self.accuracy_orm = accuracy_orm or MathAccuracy()
        self.max_len = args.cosine_max_len
        self.min_len_value_correct = args.cosine_min_len_value_correct
        self.max_len_value_correct = args.cosine_max_len_value_correct
        self.min_len_value_wrong = args.cosine_min_len_value_wrong
        self.max_len_value_wrong = args.cosine_max_len_value_wrong

    @staticmethod
    def cosfn(length: float, longest: float, at_longest: float, at_zero: float) -> float:
        return at_zero + (at_longest - at_zero) * (1 - math.cos(math.pi * length / longest)) / 2

    def __call__(
        self, completions: list[str], solution: list[object], response_token_ids: list[list[int]], **kwargs: object
    ) -> list[float | None]:
        accuracies = self.accuracy_orm(completions, solution, response_token_ids=response_token_ids, **kwargs)
        right = self.max_len_value_correct, self.min_len_value_correct
        wrong = self.max_len_value_wrong, self.min_len_value_wrong
        return [
            None if accuracy is None else self.cosfn(len(ids), self.max_len, *(right if accuracy >= 1 else wrong))
            for accuracy, ids in zip(accuracies, response_token_ids, strict=True)
        ]


class RepetitionPenalty(ORM):
    """`repetition_max_penalty` times the share of word n-grams that are repeats."""

    def __init__(self, args: Any = None, **flags: object) -> None:
        super().__init__(args)
        args = _with_flags(args, flags)
        self.ngram_size, self.max_penalty = args.repetition_n_grams, args.repetition_max_penalty

    def __call__(self, completions: list[str], **kwargs: object) -> list[float]:
        size, values = self.ngram_size, []
        for text in completions:
            words = text.lower().split()
            grams = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
            values.append(self.max_penalty * (1 - len(set(grams)) / len(grams)) if grams else 0.0)
        return values


class SoftOverlong(ORM):
    """0, then falling to -1 over the last `soft_cache_length` tokens before `soft_max_length`."""

    def __init__(self, args: Any = None, **flags: object) -> None:
        super().__init__(args)
        args = _with_flags(args, flags)
        limit, ramp = args.soft_max_length, args.soft_cache_length
        if ramp is None or ramp >= limit:
            raise UserError(f"the reward soft_overlong needs --soft_cache_length, below --soft_max_length ({limit}).")
        self.soft_max_length, self.soft_cache_length = limit, ramp

    def __call__(self, completions: list[str], response_token_ids: list[list[int]], **kwargs: object) -> list[float]:
        ramp = self.soft_cache_length
        return [min(0.0, (self.soft_max_length - ramp - len(ids)) / ramp) for ids in response_token_ids]


orms.update(accuracy=MathAccuracy, math=MathORM, format=Format)
orms.update(cosine=CosineReward, repetition=RepetitionPenalty, soft_overlong=SoftOverlong)
