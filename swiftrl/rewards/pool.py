"""Scoring beside the trainer, and what a reward's failure means."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from swiftrl.options.options import Options
from swiftrl.rewards.build import build_rewards, wants_tokenizer
from swiftrl.rewards.scorer import RewardError, Scorer
from swiftrl.rewards.styles import Sample
from swiftrl.rewards.worker import InTrainer, Worker

Runner = InTrainer | Worker


@dataclass
class Scored:
    samples: Sequence[Sample]
    scores: list[list[float]]  # a list for each sample
    failed: set[int] = field(default_factory=set)
    error: RewardError | None = None  # the first
    is_fatal: bool = False


class Pool:
    def __init__(self, runners: Sequence[Runner], skips: bool, isolates: bool = True) -> None:
        """If it `isolates`, a reward that raised is called again for each completion, so that few go unscored."""
        self.runners, self.skips, self.isolates = runners, skips, isolates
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
    def of(cls, options: Options, tokenizer: Any, columns: Mapping[str, set[str]]) -> "Pool":
        """For --reward_funcs."""
        skips = options.reward_on_error == "skip"
        if not (options.reward_timeout and options.reward_funcs):
            return cls(
                [InTrainer(Scorer(build_rewards(options, tokenizer), columns, options.reward_concurrency))], skips
            )
        tokenizer = tokenizer if wants_tokenizer(options) else None  # it would have each worker import transformers
        return cls([Worker(options, tokenizer, columns) for _ in range(options.reward_num_workers or 1)], skips)

    def submit(self, samples: Sequence[Sample], state: Any, seed: int) -> Future[Scored]:
        if self._threads:
            return self._threads.submit(self._score, samples, state, seed)
        done: Future[Scored] = Future()
        done.set_result(self._score(samples, state, seed))
        return done

    def close(self, patience: float) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
        for runner in self.runners:
            runner.close(patience)

    def _score(self, samples: Sequence[Sample], state: Any, seed: int) -> Scored:
        runner, scored = self._idle.get(), Scored(samples, [[math.nan] * len(self.labels) for _ in samples])

        def call(rewards: list[int], places: Sequence[int]) -> None:
            try:
                results = runner.score(rewards, [samples[place] for place in places], state, seed)
            except RewardError as error:
                scored.is_fatal = not self.skips or error.kind == "returned"
                if not scored.error or scored.is_fatal:
                    error.sample = places[error.sample or 0] if error.sample is not None or not places[1:] else None
                    scored.error = error
                if error.kind == "raised" and self.isolates and places[1:]:
                    for place in (place for place in places if not scored.is_fatal):
                        call(rewards, [place])
                else:
                    scored.failed.update(places)
                return
            for reward, values in zip(rewards, results, strict=True):
                for place, value in zip(places, values, strict=True):
                    scored.scores[place][reward] = value

        try:
            for rewards in (rewards for rewards in self._calls if not scored.is_fatal):
                call(rewards, range(len(samples)))
        finally:
            self._idle.put(runner)
        return scored
