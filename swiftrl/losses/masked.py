"""Means and sums over tensors of [completions, tokens], in which a mask marks the tokens that count."""

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def row_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Each completion's mean; 0 for one that is masked whole."""
    return (values * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)


def discounted_sums(values: Tensor, discount: float) -> Tensor:
    """For each token, its own value plus the later ones, each multiplied by `discount` once for every step."""
    sums, distance = values, 1
    while distance < values.size(1):  # each round doubles how far the sums reach
        sums = sums + discount**distance * torch.nn.functional.pad(sums[:, distance:], (0, distance))
        distance *= 2
    return sums
