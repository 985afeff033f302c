"""What GRPO and PPO share: prompts -> rollout -> rewards -> advantages, and a buffer from which steps take episodes."""

from abc import abstractmethod
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from swiftrl.data.loaded import LoadedRow
from swiftrl.losses.output import LossOutput
from swiftrl.methods.policy_objective import PolicyObjective
from swiftrl.methods.rollout_correction import RolloutCorrection
from swiftrl.model.head import Head, LogProbHead
from swiftrl.packing.batch import PackedBatch
from swiftrl.packing.forward import ModelCall, Outputs
from swiftrl.packing.sequence import Unit
from swiftrl.rollout.buffer import RolloutBuffer
from swiftrl.rollout.collector import RolloutCollector, ScoredEpisode
from swiftrl.rollout.completions import sampling_of
from swiftrl.rollout.episodes import Episode
from swiftrl.runs.context import StopTraining
from swiftrl.train.data_order import Step
from swiftrl.train.engines import start_generation, stop_generation
from swiftrl.train.method import Method, Resources
from swiftrl.train.reference import Reference
from swiftrl.train.runner import ModelRunner, to_host


class OnPolicyMethod(Method[Episode]):
    objective: PolicyObjective

    def __init__(self, runner: ModelRunner, resources: Resources) -> None:
        super().__init__(runner, resources)
        assert resources.rewards
        self.rewards = resources.rewards
        self.reward_weights = torch.tensor(self.options.reward_weights, dtype=torch.float32)
        self.head = LogProbHead(self.options.temperature, ("entropy",))
        self.sampling = sampling_of(self.options, runner.source)
        self.buffer = RolloutBuffer(self.options)
        self.correction = RolloutCorrection(self.options)
        self.reference = Reference(runner) if self.options.has_reference else None
        self.callbacks += filter(None, (self.rewards.completion_log, self.reference))
        for plugin in self.rewards.sharded_plugins:
            plugin.shard(runner.backend)
        self._mean_loss_tokens = 1.0  # the mean of that field over this step's episodes

    @abstractmethod
    def compute_advantages(self, episodes: list[Episode], scores: Tensor, own: slice) -> None:
        """Fill in the advantages. `scores` is [completions of all ranks, rewards], and `scores[own]` is theirs."""

    def setup(self) -> None:
        runner, options = self.runner, self.options
        # Models are offloaded before the engine starts, so that vLLM finds their memory free.
        if options.offload_ref_model and runner.models.reference is not None:
            runner.offloader.add(runner.models.reference)
        if options.offload_reward_model:
            for model in self.rewards.models:
                runner.offloader.add(model)
        self.generation = start_generation(runner, self.resources, self.sampling)
        self.engine = self.generation.engine
        self.collector = RolloutCollector(self.generation, self.rewards, self.buffer, runner.offloader)

    def close(self) -> None:
        self.rewards.scoring.close(patience=10)
        self.rewards.scoring.report_totals()
        stop_generation(self.generation)

    def prepare(self, step: Step[LoadedRow]) -> list[list[Unit[Episode]]]:
        micro_batches = self._training_episodes(step) if self.context.training else self._held_out_episodes(step)
        tokens = self.runner.for_model_ranks([episode.mean_loss_tokens for episode in chain(*micro_batches)])
        self._mean_loss_tokens = fmean(tokens) if any(tokens) else 1.0  # without tokens the loss is 0 in any case
        return [list(map(self.unit, episodes)) for episodes in micro_batches]

    def unit(self, episode: Episode) -> Unit[Episode]:
        return Unit(episode.sequences, episode, location=episode.location)

    def forward(self, model: ModelCall, batch: PackedBatch, units: list[Unit[Episode]]) -> Outputs:
        """The losses see one row for each episode, however many sequences it has."""
        by_episode = batch.by_unit([len(unit.sequences) for unit in units]) if units else batch
        return super().forward(model, by_episode, units)

    def loss(self, outputs: Outputs, units: list[Unit[Episode]]) -> LossOutput:
        return self.objective.loss(outputs, [unit.inputs for unit in units], self.correction, self._mean_loss_tokens)

    def _training_episodes(self, step: Step[LoadedRow]) -> list[list[Episode]]:
        """For each micro-batch, the step has the prompts of the whole rollout that it belongs to."""
        buffer = self.buffer
        at_start = buffer.micro_step, buffer.episodes, buffer.next_completions
        micro_batches = []
        try:
            for prompts, next_prompts in zip(step.micro_batches, step.next_prompts, strict=True):
                if buffer.is_used_up:
                    buffer.episodes = self._rollout(prompts, next_prompts)
                micro_batches.append(buffer.next_micro_batch())
        except StopTraining:  # the checkpoint that is now saved must repeat this whole step
            buffer.micro_step, buffer.episodes, buffer.next_completions = at_start
            raise
        return micro_batches

    def _held_out_episodes(self, step: Step[LoadedRow]) -> list[list[Episode]]:
        """Each prompt's group is one micro-batch."""
        size = self.options.num_generations_eval
        episodes = self._rollout([row for row in step.rows for _ in range(size)], [])
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]

    def _rollout(self, prompts: list[LoadedRow], next_prompts: list[LoadedRow]) -> list[Episode]:
        rollout = self.collect(prompts, next_prompts)
        episodes = [scored.episode for scored in rollout]
        scores, own = self.collector.gather_scores(episodes)
        self.compute_advantages(episodes, scores, own)
        self.collector.log(rollout, scores, own)
        return episodes

    def collect(self, prompts: list[LoadedRow], next_prompts: list[LoadedRow]) -> list[ScoredEpisode]:
        """Sample and score. The reference runs while the rewards are being computed."""
        return self.collector.collect(prompts, next_prompts, meanwhile=self.add_ref_log_probs)

    def add_ref_log_probs(self, episodes: list[Episode]) -> None:
        """It also masks the episodes that --overlong_filter leaves out, which need no log-probs."""
        if not self.reference:
            return
        for episode in episodes:
            episode.is_masked = self.options.overlong_filter and episode.truncated and not self.options.kl_in_reward
        with self.reference.model() as model:
            for episode, log_probs in zip(episodes, self.per_token(model, episodes), strict=True):
                episode.ref_log_probs = log_probs

    def add_old_log_probs(self, episodes: list[Episode], for_advantages: bool) -> None:
        """Add the old policy's log-probs, if the advantages need them or the weights change while they are in use."""
        options, training = self.options, self.context.training
        if options.async_generate and training:  # the policy that sampled them is gone
            for episode in episodes:
                episode.old_log_probs = episode.sampler_log_probs
        elif for_advantages or (training and options.gradient_accumulation_steps % self.buffer.period):
            for episode, log_probs in zip(episodes, self.per_token(self.runner.models.trained, episodes), strict=True):
                episode.old_log_probs = log_probs

    def per_token(
        self, model: ModelCall, episodes: list[Episode], head: Head | None = None, name: str = "log_probs"
    ) -> list[Tensor]:
        """A value for each token of each completion, from a pass without gradients. A masked episode gets zeros."""
        units: list[Unit[object]] = [Unit(episode.sequences, None) for episode in episodes]
        values = self.runner.run_by_unit(model, units, head or LogProbHead(self.options.temperature), name)
        return [
            torch.zeros(len(episode.completion)) if episode.is_masked else own
            for episode, own in zip(episodes, to_host(values), strict=True)
        ]

    def postprocess_logs(self, logs: dict[str, float]) -> None:
        self.correction.postprocess_logs(logs)

    def state_dict(self) -> dict[str, object]:
        return self.buffer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self.buffer.load_state_dict(state)
        else:
            self.buffer.micro_step = self.context.global_step * self.options.gradient_accumulation_steps
