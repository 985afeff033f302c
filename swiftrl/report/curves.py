"""The curves, as PNG. They hold no text from a run: the page names the runs beside them."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from swiftrl.report.logs import Logged
from swiftrl.runs.metric_names import BENCHMARK, ONE_REWARD, set_labels

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
TITLES = {
    "reward": "Reward",
    "loss": "Loss",
    "kl": "KL from the reference",
    "teacher_kl": "KL from the teacher",
    "acc": "Exact matches",
    "rouge-l": "ROUGE-L",
    "completions/clipped_ratio": "Share of truncated completions",
    "completions/mean_length": "Completion length, in tokens",
    "num_turns": "Turns in an episode",
    "tools/call_frequency": "Tool calls in an episode",
    "tools/failure_frequency": "Share of tool calls that fail",
    "token_acc": "Token accuracy",
    "seq_acc": "Row accuracy",
    "rewards/accuracies": "Pairs in the right order",
    "rewards/margins": "Margin",
    "critic/explained_variance": "The critic's explained variance",
    "entropy": "Entropy",
    "frac_reward_zero_std": "Share of groups with equal rewards",
    "grad_norm": "Gradient norm",
}
SMOOTHED_FROM = 40  # points


@dataclass(frozen=True)
class Curve:
    file: str
    title: str
    png: bytes


def curves(runs: Sequence[Logged]) -> list[Curve]:
    logged = dict.fromkeys(name for run in runs for _, row in run.rows for name in row)
    rewards = {found[1]: f"Reward: {found[2]}" for name in logged if (found := ONE_REWARD.fullmatch(name))}
    titles = TITLES | (rewards if len(rewards) > 1 else {})
    main = "reward" if "eval_reward" in logged else "loss"
    sets = [label for run in runs for _, row in run.rows for label in set_labels(row)]
    singles = [*(f"{label}_{main}" for label in sets), *(name[5:] for name in logged if name.startswith(BENCHMARK))]
    titles |= {name: f"Held out: {name}" for name in singles}
    return [
        Curve(re.sub(r"[^\w-]", "_", metric)[:100] + ".png", title, _drawn(runs, metric))
        for metric, title in titles.items()
        if metric in logged or f"eval_{metric}" in logged
    ]


def _drawn(runs: Sequence[Logged], metric: str) -> bytes:
    figure = Figure(figsize=(4.4, 2.6), dpi=150)
    axes = figure.add_axes((0.16, 0.17, 0.81, 0.71), xlabel="step")
    for run, colour in zip(runs, COLOURS, strict=False):
        if points := run.series(metric):
            steps, values = zip(*points, strict=True)
            if len(points) >= SMOOTHED_FROM:
                axes.plot(steps, values, color=colour, linewidth=0.8, alpha=0.25)
                values = _smoothed(values, min(50, len(points) // 20))
            axes.plot(steps, values, color=colour, linewidth=1.5, marker="." if len(points) == 1 else None)
        if points := run.series(f"eval_{metric}"):
            style = {"linestyle": ":", "linewidth": 1, "marker": "o", "markersize": 5, "markerfacecolor": "white"}
            axes.plot(*zip(*points, strict=True), color=colour, **style)
    axes.set_title(
        TITLES.get(metric, "One reward" if metric.startswith("rewards/") else "One set"),
        loc="left",
        fontsize=10,
        fontweight="bold",
    )
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(5))
    axes.yaxis.set_major_formatter("{x:.4g}")
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    figure.savefig(stream := io.BytesIO(), format="png")
    return stream.getvalue()


def _smoothed(values: Sequence[float], radius: int) -> tuple[float, ...]:
    return tuple(fmean(values[max(0, index - radius) : index + radius + 1]) for index in range(len(values)))
