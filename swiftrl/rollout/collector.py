"""Collecting a rollout: its prompts are sampled, and the completions are scored by the rewards and logged."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from statistics import fmean

import torch
from torch import Tensor, nn
from trl.trainer.utils import nanstd

from swiftrl.data.loaded import LoadedRow
from swiftrl.losses.advantages import total_rewards, zero_variance
from swiftrl.rewards.scoring import Scoring
from swiftrl.rewards.sharded import ShardedPlugin
from swiftrl.rewards.styles import Sample
from swiftrl.rollout.buffer import RolloutBuffer
from swiftrl.rollout.completions import sample_of
from swiftrl.rollout.engine import Completion, Output, OutputCallback, Request
from swiftrl.rollout.episodes import Episode
from swiftrl.rollout.generation import Generation
from swiftrl.rollout.multi_turn.results import marked_text
from swiftrl.rollout.offload import CpuOffloader
from swiftrl.rollout.vllm.remote import Remote
from swiftrl.runs.completions import CompletionLog
from swiftrl.runs.context import StopTraining
from swiftrl.runs.meter import Meter


@dataclass(frozen=True)
class Rewards:
    scoring: Scoring
    models: list[nn.Module]  # the reward models
    sharded_plugins: list[ShardedPlugin]  # those that call them, under ZeRO-3
    completion_log: CompletionLog | None
    has_solutions: bool  # whether the data has a column `solution`, for that log


@dataclass(frozen=True)
class ScoredEpisode:
    """An episode, with what only the completion log needs."""

    episode: Episode
    sample: Sample
    extras: dict[str, object]  # what the rewards reported beside their scores


class RolloutCollector:
    def __init__(
        self, generation: Generation, rewards: Rewards, buffer: RolloutBuffer, offloader: CpuOffloader
    ) -> None:
        self.generation = generation
        self.context = generation.context
        self.options = generation.context.options
        self.rewards = rewards
        self.buffer = buffer
        self.offloader = offloader

    @property
    def group_size(self) -> int:
        return self.options.num_generations if self.context.training else self.options.num_generations_eval

    def collect(
        self,
        prompts: list[LoadedRow],
        next_prompts: list[LoadedRow],
        meanwhile: Callable[[list[Episode]], None],
        attempt: int = 0,
    ) -> list[ScoredEpisode]:
        """`prompts` has a row for each of this rank's completions. `meanwhile` runs while the rewards are computed."""
        seed_key = (attempt,) if attempt else ()
        if self.generation.episode_loop:
            return self._collect_multi_turn(prompts, meanwhile, seed_key)
        completions, samples = self._sample(prompts, next_prompts, seed_key)
        episodes = [
            Episode(
                row["prompt"], completion.token_ids, row.get("media"), row["place"], completion.truncated,
                torch.tensor(completion.log_probs), scores=[],
            )
            for row, completion in zip(prompts, completions, strict=True)
        ]  # fmt: skip
        meanwhile(episodes)
        for episode, scores in zip(episodes, self._scores(samples), strict=True):
            episode.scores = scores
        extras = map(self.rewards.scoring.extras.of, range(len(samples)))
        return list(map(ScoredEpisode, episodes, samples, extras))

    def _collect_multi_turn(
        self, prompts: list[LoadedRow], meanwhile: Callable[[list[Episode]], None], seed_key: tuple[int, ...]
    ) -> list[ScoredEpisode]:
        """An episode that failed never reaches the rewards, and has no score."""
        number = self.buffer.micro_step // self.buffer.period  # of the rollout; a step may have several
        played = self.generation.play(self._numbered(prompts), self.group_size, number, *seed_key)
        samples = [each.sample for each in played if not each.error]
        size = self.group_size if self.options.reward_num_workers else len(played)
        for first in range(0, len(samples), size or 1):
            self._start_scoring(first, samples[first : first + size], seed_key)
        meanwhile([each.episode for each in played])
        scores = iter(enumerate(self._scores(samples)))
        rollout = []
        for each in played:
            if each.error:
                each.episode.scores = [math.nan] * len(self.rewards.scoring.labels)
                rollout.append(ScoredEpisode(each.episode, each.sample, {"error": each.error}))
            else:
                index, each.episode.scores = next(scores)
                rollout.append(ScoredEpisode(each.episode, each.sample, self.rewards.scoring.extras.of(index)))
        return rollout

    def _start_scoring(self, first: int, samples: list[Sample], seed_key: tuple[int, ...]) -> None:
        context = self.context
        with context.clock.phase("reward"):
            key = self.options.seed, context.mesh.rank, context.split, self.buffer.micro_step, *seed_key
            self.rewards.scoring.start(first, samples, context.trainer_state(), *key)

    def gather_scores(self, episodes: list[Episode]) -> tuple[Tensor, slice]:
        """[completions of all ranks, rewards], and which of those rows are this rank's."""
        scores, own = self.context.mesh.concatenate([episode.scores for episode in episodes])
        return torch.tensor(scores, dtype=torch.float32), own

    def log(self, rollout: list[ScoredEpisode], scores: Tensor, own: slice) -> None:
        """Add the rollout's metrics, and its completions to the log. Its advantages must be known."""
        context, labels = self.context, self.rewards.scoring.labels
        rewards = total_rewards(scores, torch.tensor(self.options.reward_weights))
        if labels:  # a teacher may be all that GRPO learns from
            by_batch = self.options.scale_rewards == "batch"
            add_reward_metrics(context.meter, scores, labels, rewards, self.group_size, by_batch)
            self._add_channel_rewards(rollout, rewards[own].tolist())
        self._add_length_metrics(rollout)
        if completion_log := self.rewards.completion_log:
            completion_log.add(list(map(self._record, rollout, rewards[own].tolist())), context.split)

    def _add_channel_rewards(self, rollout: list[ScoredEpisode], rewards: list[float]) -> None:
        for scored, reward in zip(rollout, rewards, strict=True):
            row = scored.sample.row
            if self.options.enable_channel_loss or row.columns.get("data_source"):
                scores = zip(self.rewards.scoring.labels, scored.episode.scores, strict=True)
                values = {"reward": reward} | {f"rewards/{label}/mean": score for label, score in scores}
                self.context.meter.add({f"{name}_{row.channel}": value for name, value in values.items()}, 1)

    def _sample(
        self, prompts: list[LoadedRow], next_prompts: list[LoadedRow], seed_key: tuple[int, ...]
    ) -> tuple[list[Completion], list[Sample]]:
        """The rewards start on the whole rollout, or with --reward_num_workers on each group as it finishes."""
        context = self.context
        samples: dict[int, list[Sample]] = {}  # by the index of the first

        def start_scoring(first: int, completions: list[Completion]) -> None:
            with context.clock.phase("reward"):
                samples[first] = list(map(partial(sample_of, self.generation.source), prompts[first:], completions))
            self._start_scoring(first, samples[first], seed_key)

        def score_group(output: Output) -> None:
            start_scoring(edges[output.request_id], list(map(self.generation.without_placeholders, output.completions)))

        requests = self._requests(prompts, context.global_step, *seed_key)
        if self.options.reward_num_workers:
            edges = list(accumulate((request.count for request in requests), initial=0))
            completions = self._generate(requests, next_prompts, score_group)
        else:
            edges = [0, len(prompts)] if prompts else []
            completions = self._generate(requests, next_prompts)
        for first, end in pairwise(edges):
            if first not in samples:
                start_scoring(first, completions[first:end])
        return completions, [sample for first in sorted(samples) for sample in samples[first]]

    def _requests(self, prompts: list[LoadedRow], *seed_key: int) -> list[Request]:
        return self.generation.requests(self._numbered(prompts), self.group_size, *seed_key)

    def _numbered(self, prompts: list[LoadedRow]) -> list[tuple[int, LoadedRow]]:
        # In training all ranks have equally many. In evaluation they have whole groups, so any multiple will do.
        return list(enumerate(prompts, self.context.mesh.rank * len(prompts)))

    def _generate(
        self, requests: list[Request], next_prompts: list[LoadedRow], *callbacks: OutputCallback
    ) -> list[Completion]:
        """With --async_generate, take what was sampled during the last rollout's steps, and start on the next."""
        generation, buffer, context = self.generation, self.buffer, self.context
        if not (self.options.async_generate and context.training):
            return generation.generate(requests, *callbacks)
        if buffer.next_completions:
            with context.clock.phase("generate"):
                completions = list(map(generation.without_placeholders, buffer.next_completions.result()))
            buffer.next_completions = None
        else:  # the first rollout of an epoch
            completions = generation.generate(requests, *callbacks)
        next_micro_step = (buffer.micro_step // buffer.period + 1) * buffer.period
        step = next_micro_step // self.options.gradient_accumulation_steps
        if next_prompts and step < context.trainer_state().max_steps and isinstance(generation.engine, Remote):
            generation.require_finite_weights()
            with context.clock.phase("generate"):
                buffer.next_completions = generation.engine.submit(
                    self._requests(next_prompts, step), generation.sampling
                )
        return completions

    def _scores(self, samples: list[Sample]) -> list[list[float]]:
        context, scoring = self.context, self.rewards.scoring
        with self.offloader.on_device(*self.rewards.models), context.clock.phase("reward"), torch.no_grad():
            scores, calls = scoring.finish(samples, context.trainer_state())
            if not samples:  # at the end of the held-out rows, which other ranks may still be scoring
                for plugin in self.rewards.sharded_plugins:
                    plugin.run_dummy_forwards()
        context.wait_for_ranks()
        complaint, unscored = scoring.verdict(calls)
        if complaint:
            scoring.close(patience=0)
            raise StopTraining(complaint)
        scoring.count_skipped(samples, scores, unscored)
        if self.options.reward_on_error == "skip":
            total = sum(context.mesh.gather(len(samples)))
            context.meter.add({"frac_reward_failed": unscored / max(1, total)}, total)
        for name, value in scoring.extras.metrics:
            context.meter.add({name: value}, 1)
        return scores

    def _add_length_metrics(self, rollout: list[ScoredEpisode]) -> None:
        own = [(len(each.episode.prompt), len(each.sample.token_ids), each.episode.truncated) for each in rollout]
        prompts, lengths, truncated = zip(*self.context.mesh.concatenate(own)[0], strict=True)
        state = self.context.trainer_state()
        if self.context.training:
            state.num_input_tokens_seen += sum(prompts) + sum(lengths)
        metrics = {
            "num_tokens": state.num_input_tokens_seen,
            "completions/mean_length": fmean(lengths),
            "completions/min_length": float(min(lengths)),
            "completions/max_length": float(max(lengths)),
            "completions/clipped_ratio": fmean(truncated),
        }
        self.context.meter.add(metrics, len(lengths))

    def _record(self, scored: ScoredEpisode, reward: float) -> dict[str, object]:
        episode, sample, source = scored.episode, scored.sample, self.generation.source
        record = scored.extras | {"prompt": source.readable(episode.prompt)}
        if source.multimodal:
            record["media"] = episode.media.labels if episode.media else []
        record |= {
            "question": next(m["content"] for m in reversed(sample.messages) if m["role"] != "assistant"),
            "completion": sample.text,
            **dict(zip(self.rewards.scoring.labels, episode.scores, strict=True)),
            "reward": reward,
            "advantages": None if episode.advantages is None else episode.advantages.mean().item(),
        }
        if sample.transcript:
            record |= {"episode": marked_text(episode, source), "messages": sample.messages}
        if self.rewards.has_solutions:
            record["solution"] = sample.value("solution")
        return record


def add_reward_metrics(
    meter: Meter, scores: Tensor, labels: list[str], rewards: Tensor, group_size: int, by_batch: bool
) -> None:
    """`scores` is [completions of all ranks, rewards], and `rewards` has their weighted sums.

    As in ms-swift, `reward_std` is the mean spread within a group, unless advantages are scaled `by_batch`.
    """
    columns = {f"rewards/{label}/mean": column for label, column in zip(labels, scores.T, strict=True)}
    for name, values in (columns | {"reward": rewards}).items():  # each mean is weighted by its scored completions
        meter.add({name: values.nanmean().item()}, int(values.isfinite().sum()))
    metrics = {f"rewards/{label}/std": nanstd(column) for label, column in zip(labels, scores.T, strict=True)}
    grouped = rewards.view(1, -1) if by_batch or group_size == 1 else rewards.view(-1, group_size)
    metrics["reward_std"] = nanstd(grouped, dim=1).nan_to_num(0.0).mean()
    metrics["frac_reward_missing"] = rewards.isnan().float().mean()
    if group_size > 1:
        metrics["frac_reward_zero_std"] = zero_variance(rewards, group_size).float().mean()
    meter.add({name: value.item() for name, value in metrics.items()}, len(rewards))
