"""GRPO (Shao et al., 2024) and its family: a completion's advantage comes from the rewards of its group."""

import torch
from torch import Tensor

from swiftrl.console import notice
from swiftrl.data.loaded import LoadedRow
from swiftrl.losses.advantages import gives_no_advantage, group_advantages, total_rewards
from swiftrl.losses.policy import POLICY_LOSSES, k3_kl
from swiftrl.methods.mixed_sft import Chord
from swiftrl.methods.on_policy import OnPolicyMethod
from swiftrl.methods.policy_objective import PolicyObjective
from swiftrl.methods.teacher import LocalTeacher, ServedTeacher, open_teacher, vocabulary_size, without_tokens
from swiftrl.model.head import LogProbHead
from swiftrl.packing.sequence import Unit
from swiftrl.rollout.collector import ScoredEpisode
from swiftrl.rollout.episodes import Episode
from swiftrl.rollout.zero_variance import ZeroVarianceMonitor, resample
from swiftrl.seeds import seeded
from swiftrl.train.data_order import Step
from swiftrl.train.loading import StoredRows, load_step
from swiftrl.train.method import Resources
from swiftrl.train.runner import ModelRunner


class Grpo(OnPolicyMethod):
    def __init__(self, runner: ModelRunner, resources: Resources) -> None:
        super().__init__(runner, resources)
        options = self.options
        self._kl_in_reward = options.kl_in_reward and options.beta > 0
        self.objective = PolicyObjective(
            self.context,
            POLICY_LOSSES[options.loss_type[0]],
            options.importance_sampling_level,
            kl_weight=0.0 if self._kl_in_reward else options.beta,
            entropy_share=options.top_entropy_quantile,
        )
        self._monitor = ZeroVarianceMonitor(
            self.rewards.scoring.labels, options.reward_weights, options.num_generations
        )
        self._has_run_short = False
        self.teacher = open_teacher(runner, resources) if options.has_teacher else None
        if self.teacher:
            self.sampling = without_tokens(
                self.sampling, self.teacher.vocabulary, vocabulary_size(runner.models.policy)
            )

        if resources.sft_rows:
            self.auxiliary = [Chord(runner, resources)]

    @property
    def weight(self) -> float:
        return 1 - sum(each.weight for each in self.auxiliary)

    def setup(self) -> None:
        if self.teacher:
            self.teacher.setup()
        super().setup()

    def compute_advantages(self, episodes: list[Episode], scores: Tensor, own: slice) -> None:
        """It also masks the episodes that give no gradient, and adds the old policy's log-probs if they are needed."""
        options, is_zero_variance = self.options, self._zero_variance(scores)
        if self.context.training and not self.teacher:
            self._monitor.update(scores, is_zero_variance)
        filtered = [(options.overlong_filter and each.truncated) or not each.completion for each in episodes]
        # A zero-variance group needs no forward pass, unless the loss has a term that does not come from rewards.
        has_other_terms = self.teacher or options.beta > 0 or options.router_aux_loss_coef or options.micro_batch_term
        masked = [
            is_filtered or (has_equal_rewards and not has_other_terms)
            for is_filtered, has_equal_rewards in zip(filtered, is_zero_variance[own].tolist(), strict=True)
        ]
        # With the KL in the reward, every completion needs log-probs, so the masks are set only at the end.
        for episode, is_masked in zip(episodes, masked, strict=True):
            episode.is_masked = is_masked and not self._kl_in_reward
        self.add_old_log_probs(episodes, for_advantages=self._kl_in_reward)

        weights = self.reward_weights
        if self._kl_in_reward:  # as one more reward, with a negative weight
            scores = torch.cat([scores, self._kl_scores(episodes, scores)[:, None]], dim=1)
            weights = torch.cat([weights, torch.tensor([-options.beta])])
        advantages = group_advantages(
            scores, weights, self.collector.group_size, options.advantage_estimator, options.scale_rewards
        )

        tokens = sum(len(e.completion) for e, is_filtered in zip(episodes, filtered, strict=True) if not is_filtered)
        mean_loss_tokens = sum(self.context.mesh.gather(tokens)) / len(scores)
        for episode, advantage, is_masked in zip(episodes, advantages[own], masked, strict=True):
            episode.advantages = advantage.reshape(1).clone()
            episode.is_masked = is_masked
            episode.mean_loss_tokens = mean_loss_tokens
        if self.teacher:
            self._add_teacher_advantages(episodes, self.teacher)

    def _add_teacher_advantages(self, episodes: list[Episode], teacher: LocalTeacher | ServedTeacher) -> None:
        """On-policy distillation: a token gains as much as the teacher finds it likelier than the policy does.

        Both are taken at temperature 1, the only one at which a server scores tokens.
        """
        theirs = teacher.log_probs([Unit(episode.sequences, None) for episode in episodes])
        ours = self.per_token(self.runner.models.trained, episodes, LogProbHead())
        for episode, teacher_log_probs, log_probs in zip(episodes, theirs, ours, strict=True):
            if not episode.is_masked and episode.advantages is not None:
                episode.advantages = episode.advantages + self.options.teacher_kl_coef * (teacher_log_probs - log_probs)
                self.context.meter.add(
                    {"teacher_kl": k3_kl(log_probs, teacher_log_probs).mean().item()}, len(log_probs)
                )

    def _zero_variance(self, scores: Tensor) -> Tensor:
        return gives_no_advantage(scores, self.reward_weights, self.collector.group_size, self.options.scale_rewards)

    def _kl_scores(self, episodes: list[Episode], scores: Tensor) -> Tensor:
        """Each completion's log-ratio to the reference, for all ranks. One that no reward scored gets NaN."""
        sums = [episode.ref_log_ratio.sum().item() for episode in episodes]
        tokens = sum(len(episode.completion) for episode in episodes)
        self.context.meter.add({"kl": sum(sums) / max(1, tokens)}, tokens)
        return torch.tensor(self.context.mesh.concatenate(sums)[0]).masked_fill(scores.isnan().all(dim=1), torch.nan)

    def collect(self, prompts: list[LoadedRow], next_prompts: list[LoadedRow]) -> list[ScoredEpisode]:
        """With --dynamic_sample, further rollouts replace the groups whose rewards are all equal."""
        if not (self.options.dynamic_sample and self.context.training):
            return super().collect(prompts, next_prompts)

        def draw(attempt: int) -> list[ScoredEpisode]:
            rows = self._other_prompts(len(prompts), attempt) if attempt else prompts
            return self.collector.collect(rows, [], meanwhile=lambda episodes: None, attempt=attempt)

        def scores(rollout: list[ScoredEpisode]) -> Tensor:
            return self.collector.gather_scores([scored.episode for scored in rollout])[0]

        first = draw(0)
        first_reward = total_rewards(scores(first), self.reward_weights).nanmean().item()
        filled, rounds = resample(
            first,
            draw,
            lambda rollout: self._zero_variance(scores(rollout)),
            self.options.max_resample_times,
            self.context.mesh,
        )
        self.context.meter.add({"dynamic_sample/rounds": rounds, "dynamic_sample/first_reward": first_reward}, 1)
        if not filled and not self._has_run_short:
            self._has_run_short = True
            notice(
                f"--dynamic_sample found too few groups with unequal rewards in {rounds} further rollouts, so this "
                "step trains on the first rollout. Later steps that run short will too. Raise --max_resample_times."
            )
        rollout = filled or first
        self.add_ref_log_probs([scored.episode for scored in rollout])  # only now, for those that were kept
        return rollout

    def _other_prompts(self, count: int, attempt: int) -> list[LoadedRow]:
        """Random rows that follow from the rollout's number alone, so the position in the data does not change."""
        options, rows = self.options, self.resources.train_rows
        size, first = options.num_generations, self.context.mesh.rank * count
        draws = seeded((options.seed, self.buffer.micro_step // self.buffer.period, attempt))
        drawn = draws.sample(range(len(rows)), options.generation_batch_size // size)
        with self.context.clock.phase("data"):
            indices = Step([[drawn[index // size] for index in range(first, first + count)]])
            prompts = load_step(self.runner.load_rows, StoredRows(rows).__getitems__(indices)).rows
        self.runner.report_skips(prompts)
        return prompts
