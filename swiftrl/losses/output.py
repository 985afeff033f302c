"""What a loss returns for one micro-batch. It holds sums, so that the step's result does not depend on the split."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Mean:
    """A metric on the device. The totals and counts of all micro-batches and ranks are added up before dividing."""

    total: Tensor
    count: Tensor


@dataclass(frozen=True)
class LossOutput:
    total: Tensor  # the step divides it by the sum of `Unit.count` over all its units
    metrics: dict[str, Mean] = field(default_factory=dict)


def means(values: dict[str, Tensor], mask: Tensor | None = None) -> dict[str, Mean]:
    """Each tensor's mean over the entries that `mask` marks, or over all of them."""
    if mask is None:
        mask = torch.ones_like(next(iter(values.values())), dtype=torch.bool)
    count = mask.sum()
    return {name: Mean(torch.where(mask, each.detach().float(), 0).sum(), count) for name, each in values.items()}
