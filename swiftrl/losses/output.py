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


def channel_means(values: dict[str, Tensor], channels: list[str], sizes: list[int]) -> dict[str, Mean]:
    """Each tensor's mean in each channel, as `NAME_CHANNEL`. Unit i is in `channels[i]`, and has `sizes[i]` entries."""
    numbers = {channel: number for number, channel in enumerate(dict.fromkeys(channels))}
    owners = torch.tensor([numbers[channel] for channel in channels], dtype=torch.long)
    owners = owners.repeat_interleave(torch.tensor(sizes, dtype=torch.long))
    owners = owners.to(next(iter(values.values())).device, non_blocking=True)
    return {
        f"{name}_{channel}": mean
        for channel, number in numbers.items()
        for name, mean in means(values, owners == number).items()
    }


def means(values: dict[str, Tensor], mask: Tensor | None = None) -> dict[str, Mean]:
    """Each tensor's mean over the entries that `mask` marks, or over all of them."""
    if mask is None:
        mask = torch.ones_like(next(iter(values.values())), dtype=torch.bool)
    count = mask.sum()
    return {name: Mean(torch.where(mask, each.detach().float(), 0).sum(), count) for name, each in values.items()}
