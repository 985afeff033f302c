"""Plain functions over a rollout's tensors: reward statistics, and the way to single completions and back."""

import torch
from torch import Tensor
from trl.trainer.utils import nanstd, pad

from swiftrl.data.encode import Example

PER_TOKEN = ("sampling_per_token_logps", "old_per_token_logps", "ref_per_token_logps")


def total_rewards(scores: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each completion's scores; NaN if it has none."""
    return (scores * weights.to(scores.device)).nansum(dim=1).masked_fill(scores.isnan().all(dim=1), torch.nan)


def dead_completions(rewards: Tensor, group_size: int) -> Tensor:
    """True throughout each group in which no two rewards differ."""
    grouped = rewards.view(-1, group_size)
    highest, lowest = grouped.nan_to_num(-torch.inf).amax(dim=1), grouped.nan_to_num(torch.inf).amin(dim=1)
    return (highest <= lowest).repeat_interleave(group_size)


def reward_metrics(rewards: Tensor, dead: Tensor, group_size: int) -> dict[str, float]:
    """As in ms-swift, `reward_std` is the mean spread within a group, where TRL's is the batch's."""
    return {
        "reward_std": nanstd(rewards.view(-1, group_size), dim=1).nan_to_num(0.0).mean().item(),
        "frac_reward_zero_std": dead.float().mean().item(),
        "frac_reward_missing": rewards.isnan().float().mean().item(),
    }


def split(batch: dict[str, Tensor], live: list[bool]) -> list[Example]:
    """TRL's padded rollout as one example a completion, without padding."""
    batch = {name: values.cpu() for name, values in batch.items()}
    examples = []
    for row, is_live in enumerate(live):
        real = batch["completion_mask"][row].bool()
        example = {name: batch[name][row, real] for name in ("completion_ids", *PER_TOKEN) if name in batch}
        prompt = batch["prompt_ids"][row, batch["prompt_mask"][row].bool()].tolist()
        examples.append({**example, "prompt_ids": prompt, "advantages": batch["advantages"][row], "live": is_live})
    return examples


def collate(examples: list[Example], pad_id: int) -> dict[str, Tensor]:
    """The batch that TRL's loss reads. A dead completion is masked whole, so packing leaves it out."""
    prompts = [torch.tensor(example["prompt_ids"]) for example in examples]
    return {
        "prompt_ids": pad(prompts, pad_id, padding_side="left"),
        "prompt_mask": pad([torch.ones_like(prompt) for prompt in prompts], padding_side="left"),
        "completion_ids": pad([example["completion_ids"] for example in examples], pad_id),
        "completion_mask": pad([torch.full_like(example["completion_ids"], example["live"]) for example in examples]),
        "advantages": torch.stack([example["advantages"] for example in examples]),
        **{name: pad([example[name] for example in examples]) for name in PER_TOKEN if name in examples[0]},
    }
