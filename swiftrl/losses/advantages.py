"""From rewards to advantages. Completions are in order of their groups, and NaN is a missing reward."""

import torch
from torch import Tensor
from trl.trainer.utils import nanstd

from swiftrl.losses.masked import discounted_sums

EPSILON = 1e-4  # added to a standard deviation that is divided by


def total_rewards(scores: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each completion's scores; NaN if it has none. `scores` is [completions, rewards]."""
    return (scores * weights.to(scores.device)).nansum(dim=1).masked_fill(scores.isnan().all(dim=1), torch.nan)


def zero_variance(rewards: Tensor, group_size: int) -> Tensor:
    """True for every completion of a group in which no two rewards differ."""
    grouped = rewards.view(-1, group_size)
    highest, lowest = grouped.nan_to_num(-torch.inf).amax(dim=1), grouped.nan_to_num(torch.inf).amin(dim=1)
    return (highest <= lowest).repeat_interleave(group_size)


def gives_no_advantage(scores: Tensor, weights: Tensor, group_size: int, scale: str) -> Tensor:
    """True for the completions whose group gives no advantage. In GDPO, any one reward that varies gives some."""
    if scale != "gdpo":
        return zero_variance(total_rewards(scores, weights), group_size)
    columns = (scores * weights.to(scores.device)).T.contiguous()
    return torch.stack([zero_variance(column, group_size) for column in columns]).all(dim=0)


def group_advantages(scores: Tensor, weights: Tensor, group_size: int, estimator: str, scale: str) -> Tensor:
    """One for each completion, as --advantage_estimator and --scale_rewards define it."""
    rewards = total_rewards(scores, weights)
    grouped = rewards.view(-1, group_size)
    advantages = (grouped - grouped.nanmean(dim=1, keepdim=True)).flatten()
    # Equal rewards can differ from their mean by a rounding error, which the division would magnify.
    has_equal_rewards = gives_no_advantage(scores, weights, group_size, scale)
    advantages = advantages.masked_fill(has_equal_rewards & ~rewards.isnan(), 0.0)

    if scale == "gdpo":
        advantages = _gdpo(scores, weights, group_size).masked_fill(has_equal_rewards, 0.0)
    elif scale == "group":
        advantages = advantages / (nanstd(grouped, dim=1).repeat_interleave(group_size) + EPSILON)
    elif scale == "batch":
        # REINFORCE++ (Hu, 2025) divides by the spread of the advantages, not of the rewards.
        advantages = advantages / (nanstd(advantages if estimator == "reinforce_plus_plus" else rewards) + EPSILON)
    if estimator == "rloo":
        # RLOO (Ahmadian et al., 2024) compares a completion with the mean of the others in its group.
        scored = (~grouped.isnan()).sum(dim=1).repeat_interleave(group_size)
        advantages = advantages * scored / (scored - 1).clamp(min=1)
    return advantages.nan_to_num(0.0)


def _gdpo(scores: Tensor, weights: Tensor, group_size: int) -> Tensor:
    """Each reward is standardised within its groups, and then their weighted sum over the batch."""
    grouped = scores.view(-1, group_size, scores.size(1))
    standard = (grouped - grouped.nanmean(dim=1, keepdim=True)) / (nanstd(grouped, dim=1, keepdim=True) + EPSILON)
    sums = (standard.view_as(scores) * weights.to(scores.device)).nansum(dim=1)
    sums = sums.masked_fill(scores.isnan().all(dim=1), torch.nan)
    return (sums - sums.nanmean()) / (nanstd(sums) + EPSILON)


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Schulman et al., 2016. Both are [completions, tokens], and zero after a completion's end."""
    errors = rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values
    return discounted_sums(errors, gamma * lam)
