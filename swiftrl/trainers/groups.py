"""Plain functions over a rollout: its rewards' statistics, its advantages, and its completions as a batch."""

import torch
from torch import Tensor
from trl.trainer.utils import nanstd, pad

from swiftrl.data.encode import Example

PER_TOKEN = (
    "sampling_per_token_logps", "old_per_token_logps", "ref_per_token_logps", "advantages", "old_values", "returns",
)  # fmt: skip


def total_rewards(scores: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each completion's scores; NaN if it has none."""
    return (scores * weights.to(scores.device)).nansum(dim=1).masked_fill(scores.isnan().all(dim=1), torch.nan)


def dead_completions(rewards: Tensor, group_size: int) -> Tensor:
    """True throughout each group in which no two rewards differ."""
    grouped = rewards.view(-1, group_size)
    highest, lowest = grouped.nan_to_num(-torch.inf).amax(dim=1), grouped.nan_to_num(torch.inf).amin(dim=1)
    return (highest <= lowest).repeat_interleave(group_size)


def reward_metrics(rewards: Tensor, dead: Tensor, group_size: int, whole_batch: bool = False) -> dict[str, float]:
    """As in ms-swift, `reward_std` is the mean spread within a group, unless the batch's is the one that is used."""
    grouped = rewards.view(1, -1) if whole_batch or group_size == 1 else rewards.view(-1, group_size)
    return {
        "reward": rewards.nanmean().item(),
        "reward_std": nanstd(grouped, dim=1).nan_to_num(0.0).mean().item(),
        "frac_reward_zero_std": dead.float().mean().item(),
        "frac_reward_missing": rewards.isnan().float().mean().item(),
    }


def leave_one_out(advantages: Tensor, rewards: Tensor, group_size: int) -> Tensor:
    """RLOO (Ahmadian et al., 2024), from advantages against the whole group's mean."""
    scored = rewards.view(-1, group_size).isnan().logical_not().sum(dim=1).repeat_interleave(group_size)
    return advantages * scored / (scored - 1).clamp(min=1)


def batch_scaled(advantages: Tensor, rewards: Tensor) -> Tensor:
    """REINFORCE++ (Hu, 2025) divides by the spread of the advantages, not of the rewards."""
    return advantages / (nanstd(advantages.masked_fill(rewards.isnan(), torch.nan)).nan_to_num(0.0) + 1e-4)


def collate(examples: list[Example], pad_id: int) -> dict[str, Tensor]:
    """The batch that TRL's loss reads. A dead completion is masked whole, so packing leaves it out."""
    prompts = [torch.tensor(example["prompt"]) for example in examples]
    return {
        "prompt_ids": pad(prompts, pad_id, padding_side="left"),
        "prompt_mask": pad([torch.ones_like(prompt) for prompt in prompts], padding_side="left"),
        "completion_ids": pad([example["completion_ids"] for example in examples], pad_id),
        "completion_mask": pad([torch.full_like(example["completion_ids"], example["live"]) for example in examples]),
        **{name: pad([example[name] for example in examples]) for name in PER_TOKEN if name in examples[0]},
    }
