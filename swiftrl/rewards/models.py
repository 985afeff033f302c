"""Reward-model plugins: how a loaded model turns conversations into scores."""

from collections.abc import Mapping
from typing import Any


def to_device(data: Any, device: Any, **kwargs: Any) -> Any:
    """Move every tensor in nested mappings and lists."""
    if isinstance(data, Mapping):
        return {name: to_device(value, device) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(to_device(value, device) for value in data)
    return data.to(device) if hasattr(data, "to") else data


class DefaultRMPlugin:
    """The classifier's first logit. `template` has `encode(row)` and `data_collator(encoded rows)`."""

    def __init__(self, model: Any, template: Any) -> None:
        self.model = model
        self.template = template

    def __call__(self, inputs: list[dict[str, Any]], **kwargs: Any) -> Any:
        # A row at a time: no padding is computed, and memory does not grow with the rollout.
        batches = (self.template.data_collator([self.template.encode(row)]) for row in inputs)
        return [self.model(**to_device(batch, self.model.device)).logits[0, 0].item() for batch in batches]


rm_plugins: dict[str, Any] = {"default": DefaultRMPlugin}
