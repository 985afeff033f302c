"""Means over all ranks. Every rank must take them together."""

import torch
from accelerate.utils import reduce
from torch import Tensor

from swiftrl.runs.meter import Meter


def add_means(meter: Meter, measures: dict[str, Tensor], mask: Tensor | None = None) -> None:
    """Over what `mask` marks, or over all values."""
    mask = torch.ones_like(next(iter(measures.values())), dtype=torch.bool) if mask is None else mask
    sums = [mask.sum(), *(values.detach().float().masked_fill(mask == 0, 0).sum() for values in measures.values())]
    count, *totals = reduce(torch.stack(sums).float(), "sum").tolist()
    meter.add({name: total / max(1, count) for name, total in zip(measures, totals, strict=True)}, count)


def mean_and_variance(values: Tensor, mask: Tensor) -> tuple[float, float]:
    """The variance is the unbiased one."""
    chosen = values[mask.bool()].double()
    sums = torch.stack([chosen.new_tensor(len(chosen)), chosen.sum(), chosen.square().sum()])
    count, total, squares = reduce(sums, "sum").tolist()
    mean = total / max(1, count)
    return mean, max(0.0, squares - count * mean**2) / max(1, count - 1)


def pair_measures(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    return {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/accuracies": chosen > rejected,
        "rewards/margins": chosen - rejected,
    }
