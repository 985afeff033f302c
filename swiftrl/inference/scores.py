"""Summary metrics of scored completions. Those of one row are not independent, so standard errors are over rows."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev


def pass_at(k: int, completions: int, passed: int) -> float:
    """Return the chance that at least one of k completions, drawn from these, passes (Chen et al., 2021)."""
    return 1 - math.comb(completions - passed, k) / math.comb(completions, k)


class Scores:
    def __init__(self, group_size: int, threshold: float) -> None:
        self.threshold = threshold
        powers = {2**power for power in range(group_size.bit_length())}
        self.ks = sorted(powers | {group_size}) if group_size > 1 else []
        self._by_row: dict[str, list[float]] = defaultdict(list)

    def add(self, group: Sequence[Mapping[str, float]], passable: Sequence[str]) -> None:
        """Add one row's completions, leaving out NaN (unscored). The metrics in `passable` also get pass@k."""
        for name in dict.fromkeys(name for completion in group for name in completion):
            values = [completion[name] for completion in group if not math.isnan(completion.get(name, math.nan))]
            self._by_row[name] += [fmean(values)] if values else []
            if name in passable:
                passed = sum(value >= self.threshold for value in values)
                for k in self.ks:
                    self._by_row[f"{name}/pass@{k}"] += [pass_at(k, len(values), passed)] if k <= len(values) else []

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, values in self._by_row.items():
            if values:
                metrics[name] = fmean(values)
            if len(values) > 1:
                metrics[f"{name}/stderr"] = stdev(values) / math.sqrt(len(values))
        return metrics

    def lines(self) -> list[str]:
        metrics, width = self.metrics(), max(map(len, self._by_row), default=0)

        def shown(name: str) -> str:
            error = f" +/- {metrics[f'{name}/stderr']:.3f}" if f"{name}/stderr" in metrics else ""
            return f"{metrics[name]:8.3f}{error}" if name in metrics else "  not scored"

        return [f"  {name:<{width}} {shown(name)}" for name in self._by_row]


def scores_by_set(
    metrics: Sequence[Mapping[str, float]], labels: Sequence[str], threshold: float, passable: Sequence[str]
) -> dict[str, Scores]:
    """The scores of all rows under "", and of each data set if there are several. `labels` has each row's set."""
    size = len(metrics) // len(labels)
    names = list(dict.fromkeys(labels))
    scores = {name: Scores(size, threshold) for name in ["", *(names if names[1:] else ())]}
    for index, label in enumerate(labels):
        for name in scores.keys() & {"", label}:
            scores[name].add(metrics[index * size : (index + 1) * size], passable)
    return scores


def flat_metrics(scores: Mapping[str, Scores]) -> dict[str, float]:
    """A data set's metrics have its label before their names."""
    return {
        f"{label}_{name}" if label else name: value
        for label, own in scores.items()
        for name, value in own.metrics().items()
    }
