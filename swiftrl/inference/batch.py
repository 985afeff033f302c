"""Inference on a data set: sample a batch, score it, write it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from datasets import Dataset
from tqdm import tqdm
from transformers import TrainerState

from swiftrl.console import quoted, say
from swiftrl.data.loaded import LoadedRow, LoadRows
from swiftrl.errors import Stopped
from swiftrl.inference.chat import StreamPrinter
from swiftrl.inference.generate import Generator
from swiftrl.inference.results import Results, record_of
from swiftrl.inference.scores import Scores
from swiftrl.losses.advantages import total_rewards
from swiftrl.rewards.scoring import Scoring
from swiftrl.rewards.styles import Sample
from swiftrl.rollout.multi_turn.loop import EpisodeLoop
from swiftrl.rollout.multi_turn.monitor import EpisodeMonitor
from swiftrl.rollout.multi_turn.results import PlayedEpisode


@dataclass(frozen=True)
class BatchInference:
    generator: Generator
    scoring: Scoring
    results: Results
    load: LoadRows  # decodes the prompts' media
    episode_loop: EpisodeLoop | None = None
    monitor: EpisodeMonitor = field(default_factory=EpisodeMonitor)

    def run(self, rows: Dataset) -> Scores:
        options = self.generator.options
        size = options.num_generations
        scores = Scores(size, options.pass_threshold)
        completions = options.write_batch_size if options.use_vllm else options.max_batch_size
        step = 1 if options.stream else max(1, completions // size)
        passable = [*(f"rewards/{label}" for label in self.scoring.labels), "acc"]
        with tqdm(total=len(rows), unit="row", dynamic_ncols=True, disable=options.stream or None) as bar:
            for first in range(0, len(rows), step):
                prompts = self.load([rows[index] for index in range(first, min(first + step, len(rows)))])
                if self.episode_loop:
                    measures = self._episodes(self.generator.play(prompts, first, self.episode_loop), first)
                else:
                    measures = self._scored_and_written(self._answers(prompts, first), first)
                for start in range(0, len(measures), size):
                    scores.add(measures[start : start + size], passable)
                bar.update(len(prompts))
        return scores

    def _episodes(self, played: list[PlayedEpisode], first: int) -> list[dict[str, float]]:
        """An episode that failed is written with its `error`, and has no score."""
        measures = []
        for error, run in groupby(played, lambda each: each.error):
            samples = [each.sample for each in run]
            if error:
                self.results.add(record_of(sample) | {"error": error} for sample in samples)
            measures += [{} for _ in samples] if error else self._scored_and_written(samples, first)
        if reason := self.monitor.reason_to_stop(played, None):
            raise Stopped(2, f"error: {reason}\nThe episodes so far are in {self.results.path}.")
        return [own | each.metrics for own, each in zip(measures, played, strict=True)]

    def _answers(self, prompts: list[LoadedRow], first: int) -> list[Sample]:
        options = self.generator.options
        if not options.stream:
            return self.generator.answer(prompts, first)
        say(f"<<< {quoted(self.generator.source.readable(prompts[0]['prompt'])[-300:], 300)}")
        printer = StreamPrinter()
        samples = self.generator.answer(prompts, first, printer.show if options.num_generations == 1 else None)
        for sample in samples:
            printer.end(sample.text)
        return samples

    def _scored_and_written(self, samples: list[Sample], first: int) -> list[dict[str, float]]:
        """Score and write the completions, and return each one's metrics. They are written even if a reward fails."""
        options = self.generator.options
        rewards = [dict[str, float]() for _ in samples]
        try:
            rewards = self._rewards(samples, first) if self.scoring.labels else rewards
        finally:
            self.results.add(record_of(sample) | own for sample, own in zip(samples, rewards, strict=True))
        return [
            own
            | ({"acc": _equals_label(sample)} if options.metric else {})
            | {"completions/mean_length": len(sample.token_ids), "completions/clipped_ratio": float(sample.truncated)}
            for sample, own in zip(samples, rewards, strict=True)
        ]

    def _rewards(self, samples: Sequence[Sample], first: int) -> list[dict[str, float]]:
        options, scoring = self.generator.options, self.scoring
        state = TrainerState(global_step=1, max_steps=1)  # a reward that follows a schedule sees training as over
        part = options.num_generations if options.reward_num_workers else len(samples)
        for start in range(0, len(samples), part):
            scoring.start(start, samples[start : start + part], state, options.seed, first)
        with torch.no_grad():
            scores, calls = scoring.finish(samples, state)
        complaint, failed = scoring.verdict(calls)
        if complaint:
            raise Stopped(2, f"error: {complaint}\nThe completions so far are in {self.results.path}.")
        scoring.count_skipped(samples, scores, failed)
        totals = total_rewards(torch.tensor(scores, dtype=torch.float64), torch.tensor(options.reward_weights))
        names = [f"rewards/{label}" for label in scoring.labels]
        return [
            _numbers(scoring.extras.of(index)) | dict(zip(names, own, strict=True)) | {"reward": total}
            for index, (own, total) in enumerate(zip(scores, totals.tolist(), strict=True))
        ]


def _numbers(extras: dict[str, object]) -> dict[str, float]:
    return {f"rewards/{name}": float(value) for name, value in extras.items() if isinstance(value, int | float)}


def _equals_label(sample: Sample) -> float:
    label = sample.row.columns.get("labels")
    return math.nan if label is None else float(sample.text.strip() == str(label).strip())
