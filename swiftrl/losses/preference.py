"""The losses of CPO, SimPO, ORPO, KTO and reward models. Each gives one value for each pair or row."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def contrast(margin: Tensor, kind: str, beta: float, gamma: float, smoothing: float) -> Tensor:
    """CPO (Xu et al., 2024) and SimPO (Meng et al., 2024), from the chosen log-probability less the rejected."""
    if kind == "hinge":
        return torch.relu(1 - beta * margin)
    if kind == "ipo":
        return (margin - 1 / (2 * beta)).square()
    logits = beta * margin - (gamma if kind == "simpo" else 0)
    return -(1 - smoothing) * logsigmoid(logits) - smoothing * logsigmoid(-logits)


def log_odds(log_prob: Tensor) -> Tensor:
    """Of ORPO (Hong et al., 2024). A completion that is certain would have infinite odds."""
    return log_prob - torch.log(-torch.expm1(log_prob.clamp(max=-1e-7)))


def kto(log_ratio: Tensor, desirable: Tensor, kl: Tensor, beta: float, weights: tuple[float, float]) -> Tensor:
    """Ethayarajh et al., 2024. `weights` are those of desirable and of undesirable rows."""
    gain = beta * (log_ratio - kl)
    return torch.where(desirable, weights[0] * torch.sigmoid(-gain), weights[1] * torch.sigmoid(gain))


def ranking(chosen: Tensor, rejected: Tensor, margin: Tensor, center_coef: float) -> Tensor:
    """Bradley and Terry's model, with a pull of each pair's sum toward zero."""
    return -logsigmoid(chosen - rejected - margin) + center_coef * (chosen + rejected).square()
