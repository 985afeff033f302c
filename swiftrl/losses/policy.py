"""The policy losses of GRPO's family and of PPO. Tensors are [completions, tokens], or broadcast to that.

To add one, write a function from `Tokens` to `TokenLoss`, and give it a row in `POLICY_LOSSES`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from swiftrl.losses.masked import discounted_sums, masked_mean, row_mean
from swiftrl.options.options import Options


@dataclass(frozen=True)
class Tokens:
    """The sampled tokens of a micro-batch."""

    log_probs: Tensor  # the policy's, with gradients
    old_log_probs: Tensor  # the policy's when it sampled them
    advantages: Tensor  # in GRPO without a teacher, the same for all tokens of a completion
    mask: Tensor
    group_size: int = 1
    level: str = "token"  # --importance_sampling_level

    @property
    def ratio(self) -> Tensor:
        """The importance ratio. At the level `sequence` (GSPO) a completion has one, its tokens' geometric mean."""
        log_ratio = self.log_probs - self.old_log_probs
        if self.level == "token":
            return log_ratio.exp()
        of_completion = row_mean(log_ratio, self.mask)[:, None]
        if self.level == "sequence":
            return of_completion.exp()
        # At `sequence_token`, each token has its completion's ratio, and a gradient of its own.
        return (of_completion.detach() + (self.log_probs - self.log_probs.detach())).exp()


@dataclass(frozen=True)
class TokenLoss:
    values: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)  # each is logged as its mean over the tokens


def clipped(tokens: Tokens, options: Options) -> TokenLoss:
    """PPO's surrogate (Schulman et al., 2017). --delta also caps the ratio where the advantage is negative."""
    ratio, advantages = tokens.ratio, tokens.advantages
    low, high = 1 - options.epsilon, 1 + options.epsilon_high
    capped = ratio if options.delta is None else ratio.clamp(max=options.delta)
    is_low, is_high = (capped < low) & (advantages < 0), (capped > high) & (advantages > 0)
    return TokenLoss(
        -torch.minimum(capped * advantages, ratio.clamp(low, high) * advantages),
        {"clip_ratio/low_mean": is_low, "clip_ratio/high_mean": is_high, "clip_ratio/region_mean": is_low | is_high},
    )


def cispo(tokens: Tokens, options: Options) -> TokenLoss:
    """REINFORCE with a capped importance weight, so that every token keeps a gradient."""
    ratio = tokens.ratio.detach()
    return TokenLoss(
        -ratio.clamp(max=options.epsilon_high) * tokens.advantages * tokens.log_probs,
        {"cispo_clip_ratio": (ratio > options.epsilon_high) & (tokens.advantages > 0)},
    )


def sapo(tokens: Tokens, options: Options) -> TokenLoss:
    """A sigmoid of the ratio takes the place of clipping."""
    temperature = torch.where(tokens.advantages > 0, options.tau_pos, options.tau_neg)
    return TokenLoss(-torch.sigmoid(temperature * (tokens.ratio - 1)) * 4 / temperature * tokens.advantages)


def fipo(tokens: Tokens, options: Options) -> TokenLoss:
    """The clipped loss, with more weight on a token if the policy has made the tokens after it likelier."""
    ratio, log_ratio = tokens.ratio.detach(), (tokens.log_probs.detach() - tokens.old_log_probs) * tokens.mask
    if options.delta is not None:
        log_ratio = log_ratio.masked_fill(ratio > options.delta, 0.0)
    future_kl = discounted_sums(log_ratio, 2 ** (-1 / options.fipo_decay_rate))
    weight = future_kl.exp()
    if spread := options.fipo_clip_range:
        weight = weight.clamp(1.0 if options.fipo_clip_high_only else 1 - spread, 1 + spread)
    threshold = torch.inf if options.fipo_safety_threshold is None else options.fipo_safety_threshold
    is_safe = (tokens.advantages >= 0) | (ratio <= threshold)
    weight = torch.where(is_safe, weight, weight.clamp(0.8, 1.0))
    base = clipped(tokens, options)
    own = {"fipo/future_kl_mean": future_kl, "fipo/influence_weight_mean": weight, "fipo/safety_keep_ratio": is_safe}
    return TokenLoss(base.values * weight, base.metrics | own)


def real(tokens: Tokens, options: Options) -> TokenLoss:
    """Rewards as labels (Zhai et al., 2026): classify a group's completions as above or below its mean reward.

    A completion's logit is its mean log-ratio to the old policy. The micro-batch must hold whole groups.
    """
    logits = (
        row_mean(tokens.log_probs - tokens.old_log_probs, tokens.mask).view(-1, tokens.group_size) / options.real_tau
    )
    is_kept = tokens.mask.any(dim=1).view_as(logits)
    is_above = (tokens.advantages[:, 0] > 0).view_as(logits)
    above, below = is_kept & is_above, is_kept & ~is_above

    def log_one_plus_sum_exp(values: Tensor, members: Tensor) -> Tensor:
        return torch.nn.functional.pad(values.masked_fill(~members, -torch.inf), (0, 1)).logsumexp(dim=1)

    losses = log_one_plus_sum_exp(-logits, above) + log_one_plus_sum_exp(logits, below)
    mean = (losses * (above.any(dim=1) & below.any(dim=1))).sum() / max(1, len(logits))
    return TokenLoss(mean.expand_as(tokens.mask))


@dataclass(frozen=True)
class PolicyLoss:
    per_token: Callable[[Tokens, Options], TokenLoss]
    # What a completion's summed loss is divided by: its own length, the mean length in the micro-batch or in the
    # rollout, --max_completion_length, or nothing.
    length: Literal["own", "micro_batch", "rollout", "limit", "none"]

    def total(self, values: Tensor, mask: Tensor, mean_loss_tokens: float, limit: int) -> Tensor:
        """The sum over the completions."""
        if self.length == "own":
            return row_mean(values, mask).sum()
        if self.length == "micro_batch":
            return masked_mean(values, mask) * len(mask)
        return (values * mask).sum() / {"rollout": mean_loss_tokens, "limit": limit, "none": 1}[self.length]


POLICY_LOSSES = {
    "grpo": PolicyLoss(clipped, "own"),
    "bnpo": PolicyLoss(clipped, "micro_batch"),
    "dr_grpo": PolicyLoss(clipped, "limit"),
    "dapo": PolicyLoss(clipped, "rollout"),
    "cispo": PolicyLoss(cispo, "rollout"),
    "sapo": PolicyLoss(sapo, "own"),
    "fipo": PolicyLoss(fipo, "rollout"),
    "real": PolicyLoss(real, "micro_batch"),
}


def k3_kl(log_probs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's estimate of the KL divergence to the reference, which is never negative."""
    log_ratio = reference - log_probs
    return log_ratio.exp() - log_ratio - 1


def is_near_sampler(tokens: Tokens, sampler_log_probs: Tensor, max_kl: float) -> Tensor:
    """False for a completion with a negative advantage that the policy has already moved away from."""
    kl = row_mean(sampler_log_probs - tokens.log_probs.detach(), tokens.mask)[:, None]
    return (tokens.advantages >= 0) | (kl <= max_kl)


def clipped_value_error(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    """The critic's loss in PPO."""
    near = old_values + (values - old_values).clamp(-cliprange, cliprange)
    return 0.5 * torch.maximum((values - returns).square(), (near - returns).square())
