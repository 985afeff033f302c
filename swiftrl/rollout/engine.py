"""The interface between a trainer and a sampling engine. It uses token ids, never text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from swiftrl.data.media.inputs import Media


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy, with log-probabilities at temperature 1
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_ids: tuple[int, ...] = ()
    stop_words: tuple[str, ...] = ()
    banned_ids: tuple[int, ...] = ()  # never sampled


@dataclass(frozen=True)
class Request:
    """One group. Completion i is drawn with the seed `seed + i`, whatever else is in the batch."""

    prompt_ids: Sequence[int]
    count: int
    max_tokens: int
    seed: int
    media: Media | None = None
    finished: Callable[[list["Completion"]], None] | None = None  # may be called before other requests finish
    growing: Callable[[list[int]], None] | None = None  # streams a single completion's ids so far


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # with the stop token or stop word that ended it
    log_probs: list[float]  # over the whole vocabulary at the sampling temperature, before any filter or penalty
    truncated: bool  # it ran out of tokens


class Engine(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """The completions of each request in turn, from the policy as it is now."""
