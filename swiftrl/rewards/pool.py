"""Scoring in parallel with the trainer, and handling rewards that fail."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from queue import SimpleQueue
from typing import TYPE_CHECKING

from swiftrl.options.options import Options
from swiftrl.rewards.build import build_rewards, wants_tokenizer
from swiftrl.rewards.extras import Extras
from swiftrl.rewards.scorer import RewardError, Scorer
from swiftrl.rewards.styles import Sample
from swiftrl.rewards.worker import InProcessWorker, Worker

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, TrainerState

Runner = InProcessWorker | Worker
MAX_WASTED = 60  # seconds spent on retries that fail too, as when a service is down


@dataclass
class RewardResult:
    samples: Sequence[Sample]
    scores: list[list[float]]  # a list for each sample
    failed: set[int] = field(default_factory=set)
    error: RewardError | None = None  # the first error
    is_fatal: bool = False
    extras: Extras = field(default_factory=Extras)


class Pool:
    def __init__(self, runners: Sequence[Runner], skips: bool, retrying: float) -> None:
        """If a reward raises, it is retried on each completion alone, for at most `retrying` seconds.

        Unless `skips` is set, the retries only serve to find the first completion at fault.
        """
        self.runners, self.skips, self.retrying = runners, skips, retrying
        self._idle: SimpleQueue[Runner] = SimpleQueue()
        self._threads = ThreadPoolExecutor(len(runners)) if isinstance(runners[0], Worker) else None
        try:
            for runner in runners:
                self.labels, self._calls = runner.ready()
                self._idle.put(runner)
        except BaseException:
            self.close(0)
            raise

    @classmethod
    def of(
        cls, options: Options, tokenizer: "PreTrainedTokenizerBase | None", columns: Mapping[str, set[str]]
    ) -> "Pool":
        """Build the pool for --reward_funcs: worker processes if there is a timeout, or else the trainer's process."""
        skips = options.reward_on_error == "skip"
        if not (options.reward_timeout and options.reward_funcs):
            scorer = Scorer(build_rewards(options, tokenizer), columns, options.reward_concurrency)
            return cls([InProcessWorker(scorer)], skips, math.inf)
        tokenizer = tokenizer if wants_tokenizer(options) else None  # unpickling it makes a worker import transformers
        workers = [Worker(options, tokenizer, columns) for _ in range(options.reward_num_workers or 1)]
        return cls(workers, skips, options.reward_timeout)

    def submit(self, samples: Sequence[Sample], state: "TrainerState", seed: int) -> Future[RewardResult]:
        if self._threads:
            return self._threads.submit(self._score, samples, state, seed)
        done: Future[RewardResult] = Future()
        done.set_result(self._score(samples, state, seed))
        return done

    def close(self, patience: float) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
        for runner in self.runners:
            runner.close(patience)

    def _score(self, samples: Sequence[Sample], state: "TrainerState", seed: int) -> RewardResult:
        runner = self._idle.get()
        scored = RewardResult(samples, [[math.nan] * len(self.labels) for _ in samples])

        def call(rewards: list[int], indices: Sequence[int]) -> RewardError | None:
            try:
                results, extras = runner.score(rewards, [samples[index] for index in indices], state, seed)
            except RewardError as error:
                error.sample = None if indices[1:] else indices[0]
                scored.is_fatal = error.kind == "returned"
                # The first error that names its completion is the one to show.
                if scored.is_fatal or not scored.error or (scored.error.sample is None and error.kind == "raised"):
                    scored.error = error
                return error
            scored.extras.add(extras, indices)
            for reward, values in zip(rewards, results, strict=True):
                for index, value in zip(indices, values, strict=True):
                    scored.scores[index][reward] = value
            return None

        def one_by_one(rewards: list[int]) -> Iterator[int]:
            """Retry each completion alone. Yield the indices of those that fail again, or that there is no time for."""
            started, wasted = time.monotonic(), 0.0
            for index in range(len(samples)):
                now = time.monotonic()
                if scored.is_fatal or now - started > self.retrying or wasted > MAX_WASTED or call(rewards, [index]):
                    wasted += time.monotonic() - now
                    yield index

        try:
            for rewards in self._calls:
                if scored.is_fatal:
                    break
                if error := call(rewards, range(len(samples))):
                    retries = error.kind == "raised" and self.retrying and samples[1:]
                    failed = one_by_one(rewards) if retries else range(len(samples))
                    scored.failed.update(failed if self.skips else islice(failed, 1))
                    scored.is_fatal |= not self.skips
        finally:
            self._idle.put(runner)
        return scored
