"""A paired comparison of two files of scored completions. A row's completions are averaged, and rows are paired."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from statistics import NormalDist, fmean, stdev

from swiftrl.console import notice, quoted
from swiftrl.data.readers.files import read_file
from swiftrl.data.readers.text import parse_record
from swiftrl.data.rows import MEDIA, BadRow
from swiftrl.errors import UserError, require
from swiftrl.inference.metrics import NAMES
from swiftrl.inference.results import Record
from swiftrl.report.logs import numbers

T_QUANTILES = {1: 12.706, 2: 4.303, 3: 3.182}  # at 97.5%, by degrees of freedom
LEAST_CHANGED = 6  # rows. If fewer differ, even a clean sweep happens by chance more than 5% of the time.
SCORES = (
    "reward",
    *NAMES["acc"],
    "rouge-l",
    "rouge-1",
    "rouge-2",
    "bleu-4",
)  # the first that rows have is the main one


@dataclass(frozen=True)
class Pair:
    """One row's completions on both sides."""

    before: list[Record]
    after: list[Record]

    @property
    def label(self) -> str:
        return str(self.after[0].get("val_dataset") or self.before[0].get("val_dataset") or "")

    def means(self, metric: str) -> tuple[float, float] | None:
        """None if either side has no such score."""
        before, after = (
            [own[metric] for own in map(numbers, side) if metric in own] for side in (self.before, self.after)
        )
        return (fmean(before), fmean(after)) if before and after else None


@dataclass(frozen=True)
class Difference:
    label: str  # of the data set; empty for all rows
    metric: str
    rows: int
    before: float
    after: float
    margin: float  # half the width of the 95% interval
    won: int
    lost: int

    @property
    def change(self) -> float:
        return self.after - self.before

    @property
    def verdict(self) -> str:
        if not self.won + self.lost:
            return "the same"
        if abs(self.change) <= self.margin or self.won + self.lost < LEAST_CHANGED:
            return "not clear"
        return "better" if self.change > 0 else "worse"

    @property
    def interval(self) -> str:
        return f"{self.change - self.margin:+.3f} to {self.change + self.margin:+.3f}" if self.rows > 1 else "none"


def difference(label: str, metric: str, means: list[tuple[float, float]]) -> Difference:
    """With Student's t interval for the mean of the rows' differences."""
    changes = [0.0 if math.isclose(before, after, abs_tol=1e-12) else after - before for before, after in means]
    count = len(changes)
    margin = t_quantile(count - 1) * stdev(changes) / math.sqrt(count) if count > 1 else math.inf
    before, after = map(fmean, zip(*means, strict=True))
    won, lost = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    return Difference(label, metric, count, before, after, margin, won, lost)


def t_quantile(freedom: int) -> float:
    """At 97.5%, by Fisher's expansion (Abramowitz and Stegun, 26.7.5)."""
    z = NormalDist().inv_cdf(0.975)
    terms = z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return T_QUANTILES.get(freedom) or sum(term / freedom**power for power, term in enumerate(terms))


def differences_of(pairs: list[Pair]) -> list[Difference]:
    """For all rows and then for each data set, with the main score first."""
    found = dict.fromkeys(name for pair in pairs for record in pair.after for name in numbers(record))
    rewards = [name for name in found if name.startswith("rewards/")]
    if {name for pair in pairs for each in pair.before for name in numbers(each) if name.startswith("rewards/")} != {
        *rewards
    }:
        notice("the two sides were scored by different rewards, so their sums are not compared.")
        found.pop("reward", None)
    metrics = [*(name for name in SCORES if name in found), *(rewards if rewards[1:] or "reward" not in found else ())]
    labels = list(dict.fromkeys(pair.label for pair in pairs))
    differences = []
    for label in dict.fromkeys(["", *(labels if labels[1:] else ())]):
        for metric in metrics:
            if means := [each for pair in pairs if label in ("", pair.label) and (each := pair.means(metric))]:
                differences.append(difference(label, metric, means))
    require(
        differences, "no row has a score on both sides. Run infer on both with the same --reward_funcs or --metric."
    )
    return differences


def paired(files: list[Path], may_differ: bool) -> list[Pair]:
    """`may_differ` allows rows that one side lacks, as when only one model had room for them."""
    before, after = map(_rows, files)
    shared = [key for key in after if key in before]
    if lone := [
        (file, rows[key]) for file, rows in zip(files, (before, after), strict=True) for key in rows.keys() - {*shared}
    ]:
        file, (record, *_) = lone[0]
        question = str((prompt_of(record) or [{}])[-1].get("content"))
        require(
            may_differ and shared,
            f"the two files answer different rows: they have {len(before):,} and {len(after):,}, and share "
            f"{len(shared):,}. Only {file} has {quoted(question, 60)}. Run infer on the same --val_dataset for both.",
        )
        notice(f"{len(lone):,} rows were answered by one model only, and are left out.")
    return [Pair(before[key], after[key]) for key in shared]


def prompt_of(record: Record) -> list[Record]:
    """Without the system prompt, which may be part of what was trained."""
    messages = [message for message in record["messages"] if message.get("role") != "system"]
    if "rollout_infos" in record:  # a multi-turn episode
        return list(takewhile(lambda message: message.get("role") != "assistant", messages))
    return messages[:-1]


def _rows(file: Path) -> dict[str, list[Record]]:
    rows = defaultdict(list)
    for line, entry in read_file(file, None, ()):
        try:
            if isinstance(entry, BadRow):
                raise entry
            record = parse_record(entry) if isinstance(entry, str) else entry
            messages = record.get("messages")
            if not (isinstance(messages, list) and all(isinstance(m, dict) for m in messages) and "response" in record):
                raise BadRow("it has no `response` and `messages`")
        except BadRow as problem:
            raise UserError(f"{file}:{line}: {problem}. Give a whole file that `swiftrl infer` wrote.") from None
        identity = prompt_of(record), *map(record.get, ("labels", "solution", "row_index", "val_dataset", *MEDIA))
        rows[json.dumps(identity, sort_keys=True, default=str)].append(record)
    require(rows, f"{file} holds no completions. Give a file that `swiftrl infer` wrote.")
    return rows


def table(differences: list[Difference]) -> list[str]:
    cells = [("Set", "Score", "Rows", "Before", "After", "Change", "95% interval", "Won", "Lost", "")]
    for each in differences:
        means = f"{each.before:.3f}", f"{each.after:.3f}", f"{each.change:+.3f}", each.interval
        counts = f"{each.won:,}", f"{each.lost:,}"
        cells.append((each.label or "all", each.metric, f"{each.rows:,}", *means, *counts, each.verdict))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{side}{width}" for side, width in zip("<<>>>>>>><", widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in cells]
