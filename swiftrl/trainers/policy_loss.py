"""The policy loss of one micro-batch of a rollout, with its masks, its KL term and its metrics."""

from dataclasses import dataclass

import torch
from accelerate.utils import gather, pad_across_processes
from torch import Tensor

from swiftrl.losses.masked import row_mean
from swiftrl.losses.policy import PolicyLoss, Tokens, is_near_sampler, k3_kl
from swiftrl.options.options import Options
from swiftrl.runs.meter import Meter
from swiftrl.trainers.batches import Batch
from swiftrl.trainers.measures import add_means


@dataclass(frozen=True)
class PolicyObjective:
    options: Options
    kind: PolicyLoss
    level: str = "token"  # of the importance ratio
    kl_weight: float = 0.0  # 0 if the KL term is in the reward
    entropy_share: float = 1.0  # of the tokens, those with the highest entropy, that are learnt

    def loss(self, log_probs: Tensor, entropies: Tensor, batch: Batch, rollout_length: float, meter: Meter) -> Tensor:
        """Every rank must call it, since the metrics are those of all ranks."""
        options, mask = self.options, batch["completion_mask"]
        old_log_probs = batch.get("old_per_token_logps", log_probs.detach())
        tokens = Tokens(log_probs, old_log_probs, batch["advantages"], mask, self.level)
        result = self.kind.per_token(tokens, options)
        values, metrics = result.values, result.metrics | {"entropy": entropies}
        if (most_kl := options.off_policy_sequence_mask_delta) is not None:
            values = values * is_near_sampler(tokens, batch["sampling_per_token_logps"], most_kl)
        if self.entropy_share < 1:
            values = values * (entropies >= _quantile(entropies[mask.bool()], 1 - self.entropy_share))
        if self.kl_weight:
            metrics["kl"] = k3_kl(log_probs, batch["ref_per_token_logps"])
            values = values + self.kl_weight * metrics["kl"]
        add_means(meter, {name: each.expand_as(mask) for name, each in metrics.items()}, mask)
        if "clip_ratio/low_mean" in metrics:
            _add_clip_extremes(meter, metrics, mask)
        return self.kind.mean(values, mask, rollout_length, options.max_completion_length)


def _quantile(values: Tensor, share: float) -> Tensor:
    """Over all ranks' values, which are not negative."""
    everyones = gather(pad_across_processes(values.detach().float(), pad_index=-1000))
    everyones = everyones[everyones > -1000]
    return everyones.quantile(share) if len(everyones) else everyones.new_zeros(())


def _add_clip_extremes(meter: Meter, metrics: dict[str, Tensor], mask: Tensor) -> None:
    """The least share of a completion's tokens that were clipped from below, and the most from above."""
    is_masked = ~mask.any(dim=1)
    lowest = row_mean(metrics["clip_ratio/low_mean"], mask).masked_fill(is_masked, torch.inf).min()
    highest = row_mean(metrics["clip_ratio/high_mean"], mask).max()
    lows, highs = gather(torch.stack([lowest, highest])[None]).T.tolist()
    if min(lows) <= 1:  # or no rank had a token
        meter.add({"clip_ratio/low_min": min(lows), "clip_ratio/high_max": max(highs)}, 1)
