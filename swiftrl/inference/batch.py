"""Inference on a data set: each rank samples a batch and scores it, and all get the results in the rows' order."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from transformers import TrainerState

from swiftrl.console import quoted, say
from swiftrl.data.encode import Example
from swiftrl.data.loaded import LoadedRow, LoadRows
from swiftrl.distributed.mesh import Mesh
from swiftrl.inference.chat import StreamPrinter
from swiftrl.inference.generate import Generator
from swiftrl.inference.metrics import reference_scores
from swiftrl.inference.records import record_of
from swiftrl.inference.results import Metrics, Record
from swiftrl.losses.advantages import total_rewards
from swiftrl.rewards.styles import Sample
from swiftrl.rollout.collector import Rewards
from swiftrl.rollout.multi_turn.loop import EpisodeLoop
from swiftrl.rollout.multi_turn.monitor import EpisodeMonitor
from swiftrl.runs.context import StopTraining


@dataclass(frozen=True)
class BatchInference:
    """If a reward or an environment fails, it raises StopTraining on every rank."""

    generator: Generator
    rewards: Rewards
    load: LoadRows  # decodes the prompts' media
    mesh: Mesh
    episode_loop: EpisodeLoop | None = None
    keep_unscored: Callable[[list[Record]], None] = lambda records: None  # gets a batch whose scoring failed
    monitor: EpisodeMonitor = field(default_factory=EpisodeMonitor)

    def batches(
        self, rows: Sequence[Example], labels: list[str], done: int = 0
    ) -> Iterator[tuple[list[Record], Metrics]]:
        """Yield the completions of the rows from index `done` on. `labels` names each row's data set."""
        options, mesh = self.generator.options, self.mesh
        size, has_several_sets = options.num_generations, len(set(labels)) > 1
        completions = options.write_batch_size if options.use_vllm else options.max_batch_size
        step = 1 if options.stream else options.num_sampling_batch_size or max(1, completions // size)
        for start in range(done, len(rows), step * mesh.size):
            share = min(step, math.ceil((len(rows) - start) / mesh.size))  # so that the last rows use all ranks too
            first = start + mesh.rank * share
            prompts = self.load([rows[index] for index in range(first, min(first + share, len(rows)))])
            records, metrics = self._episodes(prompts, first) if self.episode_loop else self._batch(prompts, first)
            if has_several_sets:
                for index, record in enumerate(records):
                    record["val_dataset"] = labels[first + index // size]
            yield mesh.concatenate(records)[0], mesh.concatenate(metrics)[0]

    def _batch(self, prompts: list[LoadedRow], first: int) -> tuple[list[Record], Metrics]:
        options = self.generator.options
        if not options.stream:
            return self._scored(self.generator.answer(prompts, first), first)
        say(f"<<< {quoted(self.generator.source.readable(prompts[0]['prompt'])[-300:], 300)}")
        printer = StreamPrinter()
        samples = self.generator.answer(prompts, first, printer.show if options.num_generations == 1 else None)
        for sample in samples:
            printer.end(sample.text)
        return self._scored(samples, first)

    def _episodes(self, prompts: list[LoadedRow], first: int) -> tuple[list[Record], Metrics]:
        """An episode that failed is written with its `error`, and has no score."""
        assert self.episode_loop
        played, size = self.generator.play(prompts, first, self.episode_loop), self.generator.options.num_generations
        scored = zip(*self._scored([each.sample for each in played if not each.error], first), strict=True)
        records, metrics = [], []
        for index, each in enumerate(played):
            record, own = (self._record(each.sample) | {"error": each.error}, {}) if each.error else next(scored)
            records.append(record | {"row_index": first + index // size})  # an environment's prompts may all be equal
            metrics.append(own | each.metrics)
        if reason := self.monitor.reason_to_stop(played, self.mesh):
            self.keep_unscored(records)
            raise StopTraining(reason)
        return records, metrics

    def _record(self, sample: Sample) -> Record:
        return record_of(sample, self.generator.source.tokenizer)

    def _scored(self, samples: list[Sample], first: int) -> tuple[list[Record], Metrics]:
        records, metric = list(map(self._record, samples)), self.generator.options.metric
        try:
            rewards = self._rewards(samples, first) if self.rewards.scoring.labels else [{} for _ in samples]
        except BaseException:
            self.keep_unscored(records)
            raise
        metrics = []
        for sample, record, own in zip(samples, records, rewards, strict=True):
            scores = own | reference_scores(metric, sample.text, record["labels"])
            record |= scores
            length, truncated = len(sample.token_ids), float(sample.truncated)
            metrics.append(scores | {"completions/mean_length": length, "completions/clipped_ratio": truncated})
        return records, metrics

    def _rewards(self, samples: Sequence[Sample], first: int) -> Metrics:
        options, scoring = self.generator.options, self.rewards.scoring
        state = TrainerState(global_step=1, max_steps=1)  # a reward that follows a schedule sees training as over
        part = options.num_generations if options.reward_num_workers else max(1, len(samples))
        for start in range(0, len(samples), part):
            scoring.start(start, samples[start : start + part], state, options.seed, first)
        with torch.no_grad():
            scores, calls = scoring.finish(samples, state)
            for plugin in () if samples else self.rewards.sharded_plugins:  # other ranks may still have rows
                plugin.run_dummy_forwards()
        complaint, failed = scoring.verdict(calls)
        if complaint:
            raise StopTraining(complaint)
        scoring.count_skipped(samples, scores, failed)
        names = [f"rewards/{label}" for label in scoring.labels]
        table = torch.tensor(scores, dtype=torch.float64).view(-1, len(names))
        totals = total_rewards(table, torch.tensor(options.reward_weights))
        return [
            _numbers(scoring.extras.of(index)) | dict(zip(names, own, strict=True)) | {"reward": total}
            for index, (own, total) in enumerate(zip(scores, totals.tolist(), strict=True))
        ]


def _numbers(extras: dict[str, object]) -> dict[str, float]:
    return {f"rewards/{name}": float(value) for name, value in extras.items() if isinstance(value, int | float)}
