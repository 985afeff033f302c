"""The record of skipped rows, and the rule for when they stop a run."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from swiftrl.data.rows import BadRow, Unfit
from swiftrl.errors import UserError

MAX_MALFORMED = 0.1


class Skip(NamedTuple):
    file: str
    line: int
    reason: str
    malformed: bool
    path: str | None = None

    @classmethod
    def of(cls, file: str, line: int, problem: BadRow) -> "Skip":
        return cls(file, line, str(problem), not isinstance(problem, Unfit), problem.path)

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" + (f", {self.path[:200]}" if self.path else "")

    def as_record(self) -> dict[str, Any]:
        record = {"file": self.file, "line": self.line, "reason": self.reason}
        return record | {"path": self.path} if self.path else record


class Skipped:
    def __init__(self, strict: bool | None) -> None:
        self.strict = strict
        self.rows_read: dict[str, int] = {}  # by file
        self._skips: dict[Skip, None] = {}  # an ordered set, so that a row that is read twice counts once

    def __len__(self) -> int:
        return len(self._skips)

    def __iter__(self) -> Iterator[Skip]:
        return iter(self._skips)

    def __contains__(self, skip: Skip) -> bool:
        return skip in self._skips

    def add(self, skips: Iterable[Skip]) -> None:
        for skip in skips:
            if skip.malformed and self.strict:
                raise UserError(f"{skip.place}: {skip.reason}. Fix the row, or leave out --strict true.")
            self._skips[skip] = None

    def check(self) -> None:
        """Raise if too many of a file's rows are malformed. A large clean file must not hide a small broken one."""
        for file, count in Counter(skip.file for skip in self._skips if skip.malformed).items():
            total = self.rows_read[file]
            if self.strict is None and count > MAX_MALFORMED * total:
                understood = count < total or any(skip.path for skip in self._skips)
                suggestion = "Fix them, or pass --strict false to skip them." if understood else SEE_FORMATS
                raise UserError(f"{count} of {total} rows in {file} are malformed:\n{self.reasons(file)}\n{suggestion}")

    def records(self) -> Iterable[dict[str, Any]]:
        return map(Skip.as_record, self._skips)

    def reasons(self, file: str | None = None, most: int = 5) -> str:
        """Return the commonest reasons, one a line, each with the location where it first occurred."""
        skips = [skip for skip in self._skips if file in (None, skip.file)]
        first = {skip.reason: skip for skip in reversed(skips)}
        return "\n".join(
            f"  {count} x {reason} (first at {first[reason].place})"
            for reason, count in Counter(skip.reason for skip in skips).most_common(most)
        )


SEE_FORMATS = (
    'A row can look like {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}; '
    "docs/data.md has the other formats, and --columns renames columns."
)
