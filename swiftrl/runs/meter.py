"""The metrics of the steps between two logs."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from swiftrl.distributed.mesh import Mesh


class Meter:
    """Each value has a weight, such as the tokens behind it, so that a mean does not depend on how a step was split."""

    def __init__(self) -> None:
        self._values: list[tuple[str, float, float]] = []
        self.label: str | None = None

    def add(self, metrics: dict[str, float], weight: float) -> None:
        """A value may be this rank's own, or one that every rank adds."""
        if self.label:
            metrics = metrics | {f"{self.label}_{name}": v for name, v in metrics.items() if name != "num_tokens"}
        self._values += [(name, value, weight) for name, value in metrics.items() if weight and not math.isnan(value)]

    @contextmanager
    def also_for(self, label: str | None) -> Iterator[None]:
        """Add each metric a second time, with the label of a data set before its name, as transformers names them."""
        self.label = label
        try:
            yield
        finally:
            self.label = None

    def take(self, mesh: Mesh) -> dict[str, float]:
        """The metrics of all ranks since the last call."""
        by_name: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        for name, value, weight in mesh.concatenate(self._values)[0]:
            by_name[name].append((value, weight))
        self._values = []
        return {name: _combined(name, pairs) for name, pairs in by_name.items()}


def _combined(name: str, pairs: list[tuple[float, float]]) -> float:
    if name.endswith(("/min_length", "/low_min")):
        return min(pairs)[0]
    if name.endswith(("/max_length", "/high_max", "/wait_seconds_max", "num_tokens")):
        return max(pairs)[0]
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)
