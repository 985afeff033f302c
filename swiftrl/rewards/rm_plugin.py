"""Reward-model plugins: how a loaded model turns conversations into scores."""

from collections.abc import Iterator, Mapping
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
        rows = list(map(self.template.encode, inputs))
        scores: dict[int, float] = {}
        for places in _batches([len(row["input_ids"]) for row in rows], getattr(self.template, "batch_tokens", 0)):
            batch = to_device(self.template.data_collator([rows[place] for place in places]), self.model.device)
            scores.update(zip(places, self.model(**batch).logits[:, 0].tolist(), strict=True))
        return [scores[place] for place in range(len(rows))]


def _batches(lengths: list[int], most_tokens: int) -> Iterator[list[int]]:
    """Rows of like length, so that little is padding. Under ZeRO-3 each batch gathers the whole model."""
    waiting = sorted(range(len(lengths)), key=lambda place: -lengths[place])
    while waiting:
        size = max(1, most_tokens // lengths[waiting[0]])
        yield waiting[:size]
        waiting = waiting[size:]


rm_plugins: dict[str, Any] = {"default": DefaultRMPlugin}
