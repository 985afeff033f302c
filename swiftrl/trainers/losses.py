"""The losses that TRL has no thin way to, as plain functions. Each gives one value for each pair, row or token."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def contrast(margin: Tensor, kind: str, beta: float, gamma: float, smoothing: float) -> Tensor:
    """CPO (Xu et al., 2024) and SimPO (Meng et al., 2024), from the chosen log-probability less the rejected."""
    if kind == "hinge":
        return torch.relu(1 - beta * margin)
    if kind == "ipo":
        return (margin - 1 / (2 * beta)).square()
    logits = beta * margin - (gamma if kind == "simpo" else 0)
    return -(1 - smoothing) * logsigmoid(logits) - smoothing * logsigmoid(-logits)


def log_odds(log_prob: Tensor) -> Tensor:
    """Of ORPO (Hong et al., 2024). A reply that is certain would have infinite odds."""
    return log_prob - torch.log(-torch.expm1(log_prob.clamp(max=-1e-7)))


def kto(log_ratio: Tensor, desirable: Tensor, kl: Tensor, beta: float, weights: tuple[float, float]) -> Tensor:
    """Ethayarajh et al., 2024. `weights` are those of desirable and of undesirable rows."""
    gain = beta * (log_ratio - kl)
    return torch.where(desirable, weights[0] * torch.sigmoid(-gain), weights[1] * torch.sigmoid(gain))


def ranking(chosen: Tensor, rejected: Tensor, margin: Tensor, centring: float) -> Tensor:
    """Bradley and Terry's model, with a pull of each pair's sum toward zero."""
    return -logsigmoid(chosen - rejected - margin) + centring * (chosen + rejected).square()


def clipped_value_error(values: Tensor, old: Tensor, returns: Tensor, reach: float) -> Tensor:
    near = old + (values - old).clamp(-reach, reach)
    return 0.5 * torch.maximum((values - returns).square(), (near - returns).square())


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Schulman et al., 2016. Both are [completions, tokens], and zero after a completion's end."""
    errors = rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values
    advantages, later = torch.zeros_like(errors), 0.0 * errors[:, 0]
    for place in reversed(range(errors.size(1))):
        advantages[:, place] = later = errors[:, place] + gamma * lam * later
    return advantages
