"""What a reward reports beside its scores."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

# The names that a run logs itself. A reward's metric of the same name gets the prefix `extra/`.
TAKEN = (
    "loss", "reward", "reward_std", "kl", "entropy", "grad_norm", "learning_rate", "epoch", "step_time", "step",
    "split", "prompt", "question", "completion", "advantages", "solution", "media",
)  # fmt: skip


@dataclass
class Extras:
    metrics: list[tuple[str, float]] = field(default_factory=list)  # values of the same name are averaged
    columns: dict[str, dict[int, Any]] = field(default_factory=dict)  # for completions.jsonl, by completion index

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((_free_name(name), float(value)))

    def log_extra(self, column: str, values: Iterable[object]) -> None:
        self.columns[_free_name(column)] = {index: _plain(value) for index, value in enumerate(values)}

    def log_result(self, label: str, index: int, result: dict[str, Any]) -> None:
        """Log the other keys of the dict that one of verl's functions returned with a completion's score."""
        for key, value in result.items():
            if key != "score":
                self.columns.setdefault(f"{label}/{key}", {})[index] = value = _plain(value)
                if isinstance(value, numbers.Real):
                    self.log_metric(f"rewards/{label}/{key}", float(value))

    def add(self, other: "Extras", indices: Sequence[int]) -> None:
        """Merge in another call's extras. `indices` maps its completions to ours."""
        self.metrics += other.metrics
        for column, values in other.columns.items():
            self.columns.setdefault(column, {}).update(zip(indices, map(values.get, range(len(indices))), strict=True))

    def of(self, index: int) -> dict[str, Any]:
        return {column: values.get(index) for column, values in self.columns.items()}


def _free_name(name: str) -> str:
    return f"extra/{name}" if name in TAKEN else str(name)


def _plain(value: object) -> object:
    """Convert to plain Python values, which can be sent to the trainer and written as JSON."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if value is None or type(value) in (bool, int, float, str) else str(value)
