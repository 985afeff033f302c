"""What the page says of one run, beside its curves and its samples."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from statistics import fmean

from swiftrl.checkpoints import read_record
from swiftrl.options.options import FLAG_GROUPS, Options, flags_in
from swiftrl.report.curves import TITLES
from swiftrl.report.logs import Logged, numbers, records
from swiftrl.runs import advice

HEADLINES = ("reward", "teacher_kl", "acc", "rouge-l", "token_acc", "seq_acc", "loss")
PREFERENCES = ("rewards/accuracies", "rewards/margins")  # shown together, where they are logged
MAX_REASONS = 12


@dataclass(frozen=True)
class Bar:
    label: str
    text: str
    width: float  # relative to the longest bar, from 0 to 1
    parts: tuple[tuple[str, float], ...] = ()


def progress(run: Logged) -> str:
    if run.has_ended:
        return f"finished at step {run.step}"
    return f"not finished: last logged step {run.step} of {run.max_steps}" if run.rows else "no step logged yet"


def headline(run: Logged) -> str | None:
    """Describe how the main metric changed, on held-out data if that was measured twice.

    One training step is too noisy, so a tenth of the steps at each end is averaged.
    """
    for prefix in ("eval_", ""):
        if metrics := [metric for metric in PREFERENCES if run.series(prefix + metric)]:
            return _change(run, prefix, metrics + ["reward"] * bool(run.series(prefix + "reward")))
    for least, prefix, metric in product((2, 1), ("eval_", ""), HEADLINES):
        if len(run.series(prefix + metric)) >= least:
            return _change(run, prefix, [metric])
    return None


def _change(run: Logged, prefix: str, metrics: list[str]) -> str:
    parts = []
    for metric in metrics:
        points = run.series(prefix + metric)
        count = 1 if prefix else max(1, len(points) // 10)
        ends = dict.fromkeys(map(_mean_of, (points[:count], points[-count:])))
        title = TITLES[metric]
        parts.append(f"{title.lower() if title[1].islower() else title}: {' → '.join(ends)}")
    return f"{'Held out' if prefix else 'In training'}, {'; '.join(parts)}"


def _mean_of(points: list[tuple[int, float]]) -> str:
    steps = f"at step {points[0][0]}" if len(points) == 1 else f"over steps {points[0][0]} to {points[-1][0]}"
    return f"{fmean(value for _, value in points):.3f} {steps}"


def phase_seconds(run: Logged) -> dict[str, float]:
    """Return a mean step's seconds by phase. A log row covers the steps since the last; the warm-up row is left out."""
    timed = [(step, row) for step, row in run.rows if any(name.startswith("time/") for name in row)]
    spans = [max(0, step - before) for (step, _), (before, _) in zip(timed[1:], timed, strict=False)]
    weighted = list(zip(spans, timed[1:], strict=True)) if sum(spans) else [(1, entry) for entry in timed]
    seconds: dict[str, float] = defaultdict(float)
    for span, (_, row) in weighted:
        for phase in advice.TITLES:
            seconds[phase] += span * max(0, row.get(f"time/{phase}", 0)) / (sum(spans) or len(timed))
    return {phase: value for phase, value in seconds.items() if value}


def time_bars(seconds: dict[str, float]) -> list[Bar]:
    total = sum(seconds.values())
    return [
        Bar(advice.TITLES[phase], f"{value:.3g} s, {value / total:.0%}", value / max(seconds.values()))
        for phase, value in sorted(seconds.items(), key=lambda item: -item[1])
        if value >= 0.005 * total
    ]


def speed_advice(run: Logged, seconds: dict[str, float]) -> str | None:
    flags = flags_in(*FLAG_GROUPS["rlhf"]).keys() | {"command"}
    with suppress(Exception):  # args.json may have been edited, or name a DeepSpeed file that is not here
        text = advice.advice(seconds, Options(**{name: value for name, value in run.args.items() if name in flags}))
        return text[0].upper() + text[1:]
    return None


def memory_bars(run: Logged) -> list[Bar]:
    planned = read_record(run.folder / "plan.json").get("memory_gib")
    sizes = {f"planned: {p}": numbers(parts) for p, parts in (planned.items() if isinstance(planned, dict) else ())}
    if measured := run.series("memory(GiB)"):
        sizes["measured peak"] = {"": max(value for _, value in measured)}
    totals = {label: total for label, parts in sizes.items() if (total := sum(parts.values())) > 0}
    return [
        Bar(label, f"{total:.2f} GiB", total / max(totals.values()), tuple(sizes[label].items()))
        for label, total in totals.items()
    ]


def skipped(run: Logged) -> list[tuple[int, str, str]]:
    """Return the count, the reason and the first location, for each reason why rows or steps were skipped."""
    counts, firsts = Counter[str](), dict[str, str]()
    for row in records(run.folder / "skipped_rows.jsonl"):
        counts[reason := f"Rows: {row.get('reason')}"] += 1
        firsts.setdefault(reason, f"{row.get('file')}:{row.get('line')}")
    for step in records(run.folder / "skipped_steps.jsonl"):
        counts[reason := f"Steps: {step.get('reason')}"] += 1
        firsts.setdefault(reason, f"step {step.get('step')}")
    common = counts.most_common(MAX_REASONS)
    rows = [(count, reason, firsts[reason]) for reason, count in common]
    if rest := counts.total() - sum(count for _, count in common):
        rows.append((rest, "Other reasons", ""))
    return rows


def differing_flags(runs: list[Logged]) -> list[tuple[str, list[object]]]:
    """Return the flags whose values differ between the runs, among those that all of them record."""
    names = [name for name in runs[0].args if name != "output_dir" and all(name in run.args for run in runs)]
    values = [(name, [run.args[name] for run in runs]) for name in names]
    return [(name, own) for name, own in values if any(value != own[0] for value in own)]
