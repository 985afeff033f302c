"""Reward-model plugins: how a loaded model turns conversations into scores."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from swiftrl.rewards.reward_models import RewardTemplate


def to_device(data: Any, device: "torch.device | str", **kwargs: object) -> Any:
    """Move every tensor in nested mappings and lists."""
    if isinstance(data, Mapping):
        return {name: to_device(value, device) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(to_device(value, device) for value in data)
    return data.to(device) if hasattr(data, "to") else data


class DefaultRMPlugin:
    """Scores with the classifier's first logit. `template` has `encode(row)` and `data_collator(encoded rows)`."""

    def __init__(self, model: "PreTrainedModel", template: "RewardTemplate") -> None:
        self.model = model
        self.template = template

    def __call__(self, inputs: list[dict[str, Any]], **kwargs: object) -> list[float]:
        rows = list(map(self.template.encode, inputs))
        scores: dict[int, float] = {}
        for indices in _batches([len(row["input_ids"]) for row in rows], getattr(self.template, "batch_tokens", 0)):
            batch = to_device(self.template.data_collator([rows[index] for index in indices]), self.model.device)
            scores.update(zip(indices, self.model(**batch).logits[:, 0].tolist(), strict=True))
        return [scores[index] for index in range(len(rows))]


def _batches(lengths: list[int], most_tokens: int) -> Iterator[list[int]]:
    """Batch indices by similar length, to limit padding. Under ZeRO-3 each batch all-gathers the whole model."""
    waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while waiting:
        size = max(1, most_tokens // lengths[waiting[0]])
        yield waiting[:size]
        waiting = waiting[size:]


rm_plugins: dict[str, Callable[..., Any]] = {"default": DefaultRMPlugin}
