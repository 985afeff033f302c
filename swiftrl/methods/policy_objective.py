"""The policy loss of one micro-batch of episodes, with its masks, its KL term and its metrics."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from swiftrl.losses.masked import row_mean
from swiftrl.losses.output import LossOutput, Mean, means
from swiftrl.losses.policy import PolicyLoss, Tokens, is_near_sampler, k3_kl
from swiftrl.methods.rollout_correction import RolloutCorrection
from swiftrl.packing.batch import PackedBatch
from swiftrl.packing.forward import Outputs
from swiftrl.rollout.episodes import Episode
from swiftrl.runs.context import RunContext


@dataclass(frozen=True)
class PolicyObjective:
    context: RunContext
    kind: PolicyLoss
    level: str = "token"  # of the importance ratio
    kl_weight: float = 0.0  # 0 if the KL term is in the reward
    entropy_share: float = 1.0  # only this share of the tokens is learnt, those with the highest entropy

    def loss(
        self, outputs: Outputs, episodes: list[Episode], correction: RolloutCorrection, mean_loss_tokens: float
    ) -> LossOutput:
        options, training = self.context.options, self.context.training
        batch, mask = outputs.batch, outputs.batch.mask
        log_probs, entropies = outputs.rows("log_probs"), outputs.rows("entropy").detach()
        sampler = batch.stack([episode.sampler_log_probs for episode in episodes])
        old = log_probs.detach()
        if any(episode.old_log_probs is not None for episode in episodes):
            old = stacked(batch, (episode.old_log_probs for episode in episodes))
        log_probs, metrics = correction.apply(log_probs, old, sampler, mask, options.async_generate and training)

        advantages = stacked(batch, (episode.advantages for episode in episodes))
        group_size = options.num_generations if training else options.num_generations_eval
        tokens = Tokens(log_probs, old, advantages, mask, group_size, self.level)
        result = self.kind.per_token(tokens, options)
        values, per_token = result.values, result.metrics | {"entropy": entropies}
        if (max_kl := options.off_policy_sequence_mask_delta) is not None:
            values = values * is_near_sampler(tokens, sampler, max_kl)
        if self.entropy_share < 1:
            values = values * (entropies >= self._entropy_threshold(outputs.values["entropy"].detach()))
        if self.kl_weight:
            per_token["kl"] = k3_kl(log_probs, stacked(batch, (episode.ref_log_probs for episode in episodes)))
            values = values + self.kl_weight * per_token["kl"]
        metrics |= means(per_token, mask)
        if "clip_ratio/low_mean" in per_token and episodes:
            metrics |= _clip_extremes(per_token, mask)
        return LossOutput(self.kind.total(values, mask, mean_loss_tokens, options.max_completion_length), metrics)

    def _entropy_threshold(self, entropies: Tensor) -> Tensor | float:
        """In training, a micro-batch spans all ranks."""
        mesh = self.context.meshes.data
        if self.context.training and mesh.size > 1:
            entropies = torch.cat(mesh.gather(entropies.cpu()))
        return entropies.float().quantile(1 - self.entropy_share) if len(entropies) else 0.0


def stacked(batch: PackedBatch, rows: Iterable[Tensor | None]) -> Tensor:
    """One field of each episode, in the shape of the batch's mask. A masked episode may lack it."""
    return batch.stack([torch.zeros(0) if row is None else row for row in rows])


def _clip_extremes(per_token: dict[str, Tensor], mask: Tensor) -> dict[str, Mean]:
    """Of all completions, the least share of tokens that was clipped from below, and the greatest from above."""
    has_tokens = mask.any(dim=1)
    lowest = row_mean(per_token["clip_ratio/low_mean"], mask).masked_fill(~has_tokens, torch.inf).min()
    highest = row_mean(per_token["clip_ratio/high_mean"], mask).max()
    return means({"clip_ratio/low_min": lowest, "clip_ratio/high_max": highest}, has_tokens.any())
