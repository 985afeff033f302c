"""PPO (Schulman et al., 2017): GRPO's rollouts and clipping, with a critic in place of the group's mean."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from swiftrl.losses.advantages import gae, total_rewards
from swiftrl.losses.output import LossOutput, means
from swiftrl.losses.policy import PolicyLoss, clipped, clipped_value_error
from swiftrl.methods.critic import ActorCritic
from swiftrl.methods.mixed_sft import PretrainingLoss
from swiftrl.methods.on_policy import OnPolicyMethod
from swiftrl.methods.policy_objective import PolicyObjective, stacked
from swiftrl.model.head import score_head
from swiftrl.model.load import causal_lm
from swiftrl.packing.batch import PackedBatch
from swiftrl.packing.forward import ModelCall, Outputs
from swiftrl.packing.sequence import Unit
from swiftrl.rollout.episodes import Episode
from swiftrl.train.aux_checkpoint import AuxCheckpoint
from swiftrl.train.method import Resources
from swiftrl.train.runner import ModelRunner

EPSILON = 1e-8  # added to a variance that is divided by


class Ppo(OnPolicyMethod):
    def __init__(self, runner: ModelRunner, resources: Resources) -> None:
        super().__init__(runner, resources)
        self.objective = PolicyObjective(self.context, PolicyLoss(clipped, "none"))
        if resources.sft_rows:
            self.auxiliary = [PretrainingLoss(runner, resources)]
        assert resources.critic is not None
        runner.backend.prepare_trained(resources.critic)
        models = runner.models
        models.trained = ActorCritic(models.policy, resources.critic)
        models.critic = critic = causal_lm(resources.critic)
        models.independent.append(critic)
        trained = {name: parameter for name, parameter in critic.named_parameters() if parameter.requires_grad}
        runner.aux_checkpoints.append(AuxCheckpoint("critic", critic, trained, runner.offloader))

    def unit(self, episode: Episode) -> Unit[Episode]:
        """The loss is a mean over the step's tokens."""
        return replace(super().unit(episode), count=0 if episode.is_masked else len(episode.completion))

    def compute_advantages(self, episodes: list[Episode], scores: Tensor, own: slice) -> None:
        options = self.options
        final_rewards = total_rewards(scores, self.reward_weights)[own]
        for episode, is_unscored in zip(episodes, final_rewards.isnan().tolist(), strict=True):
            episode.is_masked = is_unscored or not episode.completion or (options.overlong_filter and episode.truncated)
        self.add_old_log_probs(episodes, for_advantages=options.has_reference)
        values = self.per_token(partial(self.runner.models.trained, "critic"), episodes, score_head, "scores")
        for episode, own_values in zip(episodes, values, strict=True):
            episode.old_values = episode.returns = own_values
            episode.advantages = torch.zeros_like(own_values)  # which a masked episode keeps

        kept = [index for index, episode in enumerate(episodes) if not episode.is_masked]
        values = [values[index] for index in kept]
        rewards = [self._token_rewards(episodes[index], final_rewards[index]) for index in kept]
        if options.whiten_rewards:
            mean, variance = self._mean_and_variance(rewards)
            rewards = [(each - mean) / (variance + EPSILON) ** 0.5 + mean for each in rewards]
        advantages = [
            gae(r[None], v[None], options.gamma, options.lam)[0] for r, v in zip(rewards, values, strict=True)
        ]
        returns = list(map(torch.add, advantages, values))
        mean, variance = self._mean_and_variance(advantages)
        for index, own_advantages, own_returns in zip(kept, advantages, returns, strict=True):
            episodes[index].advantages = (own_advantages - mean) / (variance + EPSILON) ** 0.5
            episodes[index].returns = own_returns

        meter = self.context.meter
        for own_values, own_returns in zip(values, returns, strict=True):
            meter.add(
                {"critic/value": own_values.mean().item(), "critic/return": own_returns.mean().item()}, len(own_values)
            )
        if variance_of_returns := self._mean_and_variance(returns)[1]:
            meter.add({"critic/explained_variance": 1 - variance / variance_of_returns}, len(scores))

    def _token_rewards(self, episode: Episode, final_reward: Tensor) -> Tensor:
        """Each token pays for its KL to the reference, and the last one also gets the completion's reward."""
        options = self.options
        rewards = torch.zeros(len(episode.completion))
        if options.has_reference:
            self.context.meter.add({"kl": episode.ref_log_ratio.mean().item()}, len(rewards))
            rewards -= options.kl_coef * episode.ref_log_ratio
        rewards[-1] += final_reward - (options.missing_eos_penalty or 0.0 if episode.truncated else 0.0)
        return rewards

    def _mean_and_variance(self, rows: list[Tensor]) -> tuple[float, float]:
        """Over the tokens of all ranks. The variance is the unbiased one."""
        values = torch.cat([torch.zeros(0), *rows]).double()
        own = len(values), values.sum().item(), values.square().sum().item()
        count, total, squares = map(sum, zip(*self.context.mesh.gather(own), strict=True))
        mean = total / max(1, count)
        return mean, max(0.0, squares - count * mean**2) / max(1, count - 1)

    def forward(self, model: ModelCall, batch: PackedBatch, units: list[Unit[Episode]]) -> Outputs:
        return super().forward(partial(model, "both"), batch, units)

    def loss(self, outputs: Outputs, units: list[Unit[Episode]]) -> LossOutput:
        policy, batch = super().loss(outputs, units), outputs.batch
        old_values = stacked(batch, (unit.inputs.old_values for unit in units))
        returns = stacked(batch, (unit.inputs.returns for unit in units))
        errors = clipped_value_error(outputs.rows("scores"), old_values, returns, self.options.cliprange_value)
        total = policy.total + self.options.vf_coef * (errors * batch.mask).sum()
        return LossOutput(total, policy.metrics | means({"critic/loss": errors}, batch.mask))
