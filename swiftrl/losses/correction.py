"""The gap between the sampler's log-probabilities and the trainer's, and importance weights that correct for it.

All tensors are [completions, tokens].
"""

import torch
from torch import Tensor

from swiftrl.losses.masked import row_mean

MAX_LOG_RATIO = 20.0


def importance_weights(log_ratio: Tensor, mask: Tensor, mode: str, cap: float) -> tuple[Tensor, Tensor]:
    """Each token's weight, and whether it was over the cap. A completion's ratio is its tokens' geometric mean."""
    per_token = log_ratio.exp()
    ratio = per_token if mode.startswith("token") else row_mean(log_ratio, mask).exp()[:, None].expand_as(per_token)
    over = ratio > cap
    return ratio.clamp(max=cap) if mode.endswith("truncate") else per_token.masked_fill(over, 0.0), over


def log_ratio_of(trainer: Tensor, sampler: Tensor, mask: Tensor) -> Tensor:
    return ((trainer - sampler) * mask).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def weighted(log_probs: Tensor, weights: Tensor) -> Tensor:
    """The same values, with each one's gradient scaled. That weights a token's whole loss, whatever its form."""
    return log_probs.detach() + weights * (log_probs - log_probs.detach())


def token_metrics(log_ratio: Tensor) -> dict[str, Tensor]:
    return {"kl": -log_ratio, "k3_kl": log_ratio.expm1() - log_ratio, "chi2_token": (2 * log_ratio).expm1()}


def completion_metrics(trainer: Tensor, sampler: Tensor, mask: Tensor) -> dict[str, Tensor]:
    ours, theirs = -row_mean(trainer, mask), -row_mean(sampler, mask)
    return {
        "training_ppl": ours.exp(),
        "rollout_ppl": theirs.exp(),
        "log_ppl_diff": ours - theirs,
        "ppl_ratio": (ours - theirs).exp(),
        "chi2_seq": torch.expm1(2 * (theirs - ours)),
    }
