"""A classifier's labels: what kind they are, the classes' names, and each row's as numbers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from swiftrl.data.rows import BadRow, ClassLabel, Row
from swiftrl.data.task_rows import Label
from swiftrl.errors import UserError, require
from swiftrl.options.groups.tasks import MULTI, REGRESSION, SINGLE
from swiftrl.options.options import Options

MAX_CLASSES = 100_000  # that are taken from the data without --num_labels


@dataclass
class LabelStats:
    first: dict[str, str] = field(default_factory=dict)  # where each kind of label first occurs
    names: set[str] = field(default_factory=set)
    numbers: dict[int, str | None] = field(default_factory=dict)  # with the name that a `datasets` table gives each
    widest: int = 1  # the most items in a list

    def add(self, label: Label, place: str) -> None:
        items = label if isinstance(label, list) else [label]
        self.first.setdefault("a list" if isinstance(label, list) else "a single label", place)
        self.widest = max(self.widest, len(items))
        for item in items:
            if isinstance(item, str):
                self.first.setdefault("a name", place)
                self.names.add(item)
            elif item % 1:
                self.first.setdefault("a fraction", place)
            else:
                self.first.setdefault("a number", place)
                self.numbers[int(item)] = item.name if isinstance(item, ClassLabel) else None

    def refuse_mix(self, one: str, other: str, fix: str) -> None:
        if {one, other} <= self.first.keys():
            raise UserError(
                f"the labels are mixed: {self.first[one]} has {one}, and {self.first[other]} {other}. {fix}"
            )


def settle_labels(options: Options, rows: Iterable[Row], stored_names: list[str], stored_kind: str | None) -> Options:
    """Fill in --problem_type, --num_labels and --class_names. `stored_names` are those of a trained head."""
    seen = LabelStats()
    for row in rows:
        if "label" in row.fields:
            seen.add(row.fields["label"], f"{row.file}:{row.line}")
    require(seen.first, "no row has a `label`. If that column has another name, add --columns.")
    count = options.num_labels or len(options.class_names)
    fits_head = (
        stored_names
        and {name for name in seen.numbers.values() if name} <= set(stored_names)
        and count in (0, len(stored_names))
        and seen.names <= set(stored_names)
        and (stored_kind == REGRESSION or (max(seen.numbers, default=0) < len(stored_names) > 1))
    )
    kind = options.problem_type or (stored_kind if fits_head else None) or _kind(seen, count)
    if kind == REGRESSION:
        require("a name" not in seen.first, f"{seen.first.get('a name')} has a name, and regression needs numbers.")
        return replace(options, problem_type=kind, num_labels=count or seen.widest)
    if not options.problem_type:
        seen.refuse_mix("a list", "a single label", f"Fix them, or add --problem_type {MULTI}.")
    names = options.class_names or (stored_names if fits_head else _names(seen, count))
    require(
        len(names) > (kind == SINGLE),
        f"every row has the same label, so there is nothing to tell apart. Check {min(seen.first.values())}.",
    )
    return replace(options, problem_type=kind, num_labels=len(names), class_names=names)


def _kind(seen: LabelStats, count: int) -> str:
    has_values = "a fraction" in seen.first and "a name" not in seen.first
    if count == 1 or (has_values and (not count or "a list" in seen.first)):
        return REGRESSION
    return MULTI if "a list" in seen.first else SINGLE


def _names(seen: LabelStats, count: int) -> list[str]:
    for kind in ("a number", "a fraction"):
        seen.refuse_mix("a name", kind, "Use one kind, or list every class in --class_names.")
    if seen.names:
        _check_spelling(seen.names)
        require(
            count in (0, len(seen.names)) and len(seen.names) <= MAX_CLASSES,
            f"the data names {len(seen.names):,} classes, such as {', '.join(map(repr, sorted(seen.names)[:5]))}. "
            "Check their spelling and --num_labels, or list them in --class_names.",
        )
        return sorted(seen.names)
    highest = max(seen.numbers, default=0)
    require(
        count or highest < min(MAX_CLASSES, 10 * len(seen.numbers)),
        f"the labels go up to {highest:,}, with only {len(seen.numbers):,} different ones. Give --num_labels, or "
        f"--problem_type {REGRESSION}.",
    )
    return [seen.numbers.get(number) or str(number) for number in range(count or highest + 1)]


def _check_spelling(names: set[str]) -> None:
    """Each spelling would silently become a class of its own."""
    first_spelling: dict[str, str] = {}
    for name in sorted(names):
        other = first_spelling.setdefault(name.casefold().rstrip("."), name)
        require(
            other == name, f"the labels {other!r} and {name!r} look like one class. Fix one, or give --class_names."
        )
        require(
            not re.fullmatch(r"-?\d+(, ?\d+)+", name),
            f"the label {name!r} may be a fraction or a list. Write it as 4.5 or as [4, 5], or give --class_names.",
        )


@dataclass(frozen=True)
class Classes:
    kind: str
    count: int
    names: tuple[str, ...]

    @classmethod
    def of(cls, options: Options) -> "Classes":
        return cls(str(options.problem_type), options.num_labels or 1, tuple(options.class_names))

    def numbers(self, label: Label) -> list[float]:
        """The class's number, the numbers of several classes, or the values to predict."""
        items = label if isinstance(label, list) else [label]
        if self.kind == REGRESSION:
            if len(items) != self.count or any(isinstance(item, str) for item in items):
                raise BadRow(f"the label is not {'a number' if self.count == 1 else f'{self.count} numbers'}")
            return list(map(float, items))
        numbers = list(map(self._number, items))
        if self.kind == SINGLE and len(numbers) != 1:
            raise BadRow(f"the label is a list, which is for --problem_type {MULTI}")
        if len(set(numbers)) < len(numbers):
            raise BadRow("the label has a class twice; list the row's classes, not a 0 or 1 for each class")
        return numbers

    def _number(self, item: float | str) -> float:
        if isinstance(item, ClassLabel) and item.name:
            item = item.name
        if isinstance(item, str):
            if item not in self.names:
                raise BadRow("the label is none of the classes' names")
            return self.names.index(item)
        # Classes may have numbers as their names, as in --class_names 1 2 3 4 5.
        if f"{item:g}" in self.names:
            return self.names.index(f"{item:g}")
        if item % 1 or not 0 <= item < self.count or all(map(str.isdecimal, self.names or ("none",))):
            raise BadRow(f"the label is not one of the {self.count} classes")
        return int(item)
