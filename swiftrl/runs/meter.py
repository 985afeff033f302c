"""Metrics between two logs."""

import math
from collections import defaultdict


class Meter:
    """Values are weighted by the examples behind them, so a mean does not depend on how a step was cut."""

    def __init__(self) -> None:
        self._values: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        self.scale = 1.0  # of the weights that are added

    def add(self, metrics: dict[str, float], weight: float) -> None:
        for name, value in metrics.items():
            if weight and not math.isnan(value):
                self._values[name].append((value, weight * self.scale))

    def copy(self) -> "Meter":
        other = Meter()
        other.scale = self.scale
        other._values.update({name: list(pairs) for name, pairs in self._values.items()})
        return other

    def take(self) -> dict[str, float]:
        values, self._values = self._values, defaultdict(list)
        return {name: _combined(name, pairs) for name, pairs in values.items()}


def _combined(name: str, pairs: list[tuple[float, float]]) -> float:
    if name.endswith(("/min_length", "_min")):
        return min(pairs)[0]
    if name.endswith(("/max_length", "_max", "num_tokens")):
        return max(pairs)[0]
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)
