"""A rollout's reward metrics, and its completions as a padded batch."""

import torch
from torch import Tensor
from trl.trainer.utils import nanstd, pad

from swiftrl.data.encode import Example
from swiftrl.losses.advantages import zero_variance
from swiftrl.runs.meter import Meter

PER_TOKEN = (
    "sampling_per_token_logps", "old_per_token_logps", "ref_per_token_logps", "advantages", "old_values", "returns",
)  # fmt: skip


def add_reward_metrics(
    meter: Meter, scores: Tensor, labels: list[str], rewards: Tensor, group_size: int, by_batch: bool
) -> None:
    """`scores` is [completions of all ranks, rewards], and `rewards` has their weighted sums.

    As in ms-swift, `reward_std` is the mean spread within a group, unless advantages are scaled `by_batch`.
    """
    scores, rewards = scores.cpu(), rewards.cpu()
    means = {f"rewards/{label}/mean": column for label, column in zip(labels, scores.T, strict=True)}
    for name, values in (means | {"reward": rewards}).items():  # a mean weighs as much as the completions that it has
        meter.add({name: values.nanmean().item()}, int(values.isfinite().sum()))
    metrics = {f"rewards/{label}/std": nanstd(column) for label, column in zip(labels, scores.T, strict=True)}
    grouped = rewards.view(1, -1) if by_batch or group_size == 1 else rewards.view(-1, group_size)
    metrics["reward_std"] = nanstd(grouped, dim=1).nan_to_num(0.0).mean()
    metrics["frac_reward_missing"] = rewards.isnan().float().mean()
    if group_size > 1:
        metrics["frac_reward_zero_std"] = zero_variance(rewards, group_size).float().mean()
    meter.add({name: value.item() for name, value in metrics.items()}, len(rewards))


def collate(examples: list[Example], pad_id: int) -> dict[str, Tensor]:
    """A completion that gives no gradient is masked whole, so packing leaves it out."""
    prompts = [torch.tensor(example["prompt"]) for example in examples]
    return {
        "prompt_ids": pad(prompts, pad_id, padding_side="left"),
        "prompt_mask": pad([torch.ones_like(prompt) for prompt in prompts], padding_side="left"),
        "completion_ids": pad([example["completion_ids"] for example in examples], pad_id),
        "completion_mask": pad([torch.full_like(example["completion_ids"], example["live"]) for example in examples]),
        **{name: pad([example[name] for example in examples]) for name in PER_TOKEN if name in examples[0]},
    }
