"""What a reward reports beside its scores."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

# The names that a run logs itself.
TAKEN = (
    "loss", "reward", "reward_std", "kl", "entropy", "grad_norm", "learning_rate", "epoch", "step_time", "step",
    "split", "prompt", "question", "completion", "advantages", "solution", "media",
)  # fmt: skip


@dataclass
class Extras:
    metrics: list[tuple[str, float]] = field(default_factory=list)  # those of one name are averaged
    columns: dict[str, dict[int, Any]] = field(default_factory=dict)  # for completions.jsonl, by a completion's place

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((_free_name(name), float(value)))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.columns[_free_name(column)] = {place: _plain(value) for place, value in enumerate(values)}

    def log_result(self, label: str, place: int, result: dict[str, Any]) -> None:
        """What one of verl's functions returned with a completion's score."""
        for key, value in result.items():
            if key != "score":
                self.columns.setdefault(f"{label}/{key}", {})[place] = value = _plain(value)
                if isinstance(value, numbers.Real):
                    self.log_metric(f"rewards/{label}/{key}", float(value))

    def add(self, other: "Extras", places: Sequence[int]) -> None:
        """`places` are those that the other's completions have here."""
        self.metrics += other.metrics
        for column, values in other.columns.items():
            self.columns.setdefault(column, {}).update(zip(places, map(values.get, range(len(places))), strict=True))

    def of(self, place: int) -> dict[str, Any]:
        return {column: values.get(place) for column, values in self.columns.items()}


def _free_name(name: str) -> str:
    return f"extra/{name}" if name in TAKEN else str(name)


def _plain(value: Any) -> Any:
    """It must travel to the trainer, and be written as JSON."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if value is None or type(value) in (bool, int, float, str) else str(value)
