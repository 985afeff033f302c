"""The summary of scored replies. A row's replies are not independent, so errors are taken over rows."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev


def pass_at(k: int, replies: int, passed: int) -> float:
    """The chance that one of k replies, drawn from these, passes (Chen et al., 2021)."""
    return 1 - math.comb(replies - passed, k) / math.comb(replies, k)


class Scores:
    def __init__(self, group_size: int, threshold: float) -> None:
        self.threshold = threshold
        self.ks = sorted({2**power for power in range(group_size.bit_length())} | {group_size}) * (group_size > 1)
        self._by_row: dict[str, list[float]] = defaultdict(list)

    def add(self, group: Sequence[Mapping[str, float]], passable: Sequence[str]) -> None:
        """One row's replies. NaN is a reply that went unscored, and is left out."""
        for name in dict.fromkeys(name for reply in group for name in reply):
            values = [reply[name] for reply in group if not math.isnan(reply.get(name, math.nan))]
            self._by_row[name] += [fmean(values)] if values else []
            passed = sum(value >= self.threshold for value in values)
            for k in self.ks if name in passable else ():
                self._by_row[f"{name}/pass@{k}"] += [pass_at(k, len(values), passed)] if k <= len(values) else []

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, values in self._by_row.items():
            metrics |= {name: fmean(values)} if values else {}
            metrics |= {f"{name}/stderr": stdev(values) / math.sqrt(len(values))} if len(values) > 1 else {}
        return metrics

    def lines(self) -> list[str]:
        metrics, width = self.metrics(), max(map(len, self._by_row), default=0)

        def shown(name: str) -> str:
            error = f" +/- {metrics[f'{name}/stderr']:.3f}" if f"{name}/stderr" in metrics else ""
            return f"{metrics[name]:8.3f}{error}" if name in metrics else "  not scored"

        return [f"  {name:<{width}} {shown(name)}" for name in self._by_row]
