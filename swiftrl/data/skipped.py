"""The account of rows that are left out, and the rule for when they stop a run."""

from collections import Counter
from typing import Any

from swiftrl.data.rows import BadRow, Unfit
from swiftrl.errors import UserError

MOST_MALFORMED = 0.1


class Skipped:
    def __init__(self, strict: bool | None) -> None:
        self.strict = strict
        self.records: list[dict[str, Any]] = []
        self.rows_read: Counter[str] = Counter()
        self._malformed: Counter[str] = Counter()

    def add(self, file: str, line: int, problem: BadRow) -> None:
        if not isinstance(problem, Unfit):
            if self.strict:
                raise UserError(f"{file}:{line}: {problem}. Mend the row, or leave out --strict true to skip it.")
            self._malformed[file] += 1
        self.records.append({"file": file, "line": line, "reason": str(problem)})

    def check(self) -> None:
        """Each file is judged alone, so that a large clean one cannot hide a small broken one."""
        for file, count in self._malformed.items():
            total = self.rows_read[file]
            if self.strict is None and count > MOST_MALFORMED * total:
                cure = "Mend them, or pass --strict false to skip them." if count < total else ROW_SHAPE
                raise UserError(f"{count} of {total} rows in {file} are malformed:\n{self.reasons(file)}\n{cure}")

    def reasons(self, file: str | None = None) -> str:
        """The commonest reasons, a line each, with the first place where each was met."""
        records = [record for record in self.records if file in (None, record["file"])]
        first = {record["reason"]: record for record in reversed(records)}
        counts = Counter(record["reason"] for record in records)
        return "\n".join(
            f"  {count} x {reason} (first at {first[reason]['file']}:{first[reason]['line']})"
            for reason, count in counts.most_common(5)
        )


ROW_SHAPE = (
    'Each line should look like {"messages": [{"role": "user", "content": "..."}, '
    '{"role": "assistant", "content": "..."}]}; DPO also needs "rejected_response".'
)
