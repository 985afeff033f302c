"""The interface between a trainer and a sampling engine. It uses token ids, never text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count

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
    stream: bool = False  # report the tokens so far at each step; for a request of one completion
    episode: int | None = None  # for one turn of a multi-turn episode, whose KV cache the next turn then reuses


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # with the stop token or stop word that ended it
    log_probs: list[float]  # over the whole vocabulary at the sampling temperature, before any filter or penalty
    truncated: bool  # it ran out of tokens


@dataclass(frozen=True)
class Output:
    request_id: int
    completions: list[Completion]
    finished: bool  # false only for a request that streams


OutputCallback = Callable[[Output], None]


class Session(ABC):
    """An engine that is ready to sample. A request can be added at any time, even while others are decoding."""

    def __init__(self) -> None:
        self.waiting: dict[int, Request] = {}  # added since the last step, by id
        self._ids = count()

    def add_request(self, request: Request) -> int:
        """Queue a request for the next step, and return its id. Ids count up from 0."""
        request_id = next(self._ids)
        self.waiting[request_id] = request
        return request_id

    def take_waiting(self) -> dict[int, Request]:
        waiting, self.waiting = self.waiting, {}
        return waiting

    @abstractmethod
    def step(self) -> list[Output]:
        """Start the waiting requests and advance the others. Return those that finished, and those that stream."""

    @abstractmethod
    def has_unfinished(self) -> bool:
        """Whether to step again. It can be true on a rank with no requests, if other ranks need it to step too."""

    def end_episode(self, episode: int) -> None:  # noqa: B027
        """Say that no further turn follows. vLLM's prefix cache needs no such hint."""

    def on_any_rank(self, true_here: bool) -> bool:
        """Whether it is true on any of the ranks that step this session together. They must all call it."""
        return true_here


class Engine(ABC):
    @abstractmethod
    def session(self, sampling: Sampling) -> AbstractContextManager[Session]:
        """Sample from the policy as it is now. All ranks must open a session together, even those with no requests."""

    def close(self) -> None:  # noqa: B027
        """Shut the engine down, on all ranks together. Most engines have nothing to release."""

    def generate(self, requests: Sequence[Request], sampling: Sampling, *callbacks: OutputCallback) -> list[Completion]:
        """The completions of each request in turn. Callbacks get each output at once; its id is the request's index."""
        completions: dict[int, list[Completion]] = {}
        with self.session(sampling) as session:
            request_ids = [session.add_request(request) for request in requests]
            while session.has_unfinished():
                for output in session.step():
                    completions[output.request_id] = output.completions
                    for callback in callbacks:
                        callback(output)
        return [completion for request_id in request_ids for completion in completions[request_id]]
