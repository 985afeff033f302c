"""Reading a run folder that may be live, truncated, or written by ms-swift. Unreadable lines are skipped."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swiftrl.checkpoints import read_record
from swiftrl.errors import UserError, require

Record = dict[str, Any]
LOG = "logging.jsonl"


def records(path: Path) -> Iterator[Record]:
    with suppress(OSError), path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(line), dict):
                    yield record


def numbers(record: object) -> dict[str, float]:
    """Return the record's finite numbers, by name."""
    items = record.items() if isinstance(record, dict) else ()
    return {name: value for name, value in items if type(value) in (int, float) and abs(value) < 1e300}


def last_values(folder: Path) -> dict[str, float]:
    return {name: value for record in records(folder / LOG) for name, value in numbers(record).items()}


@dataclass(frozen=True)
class Logged:
    folder: Path
    args: Record
    rows: list[tuple[int, dict[str, float]]]  # by step
    max_steps: int | None
    has_ended: bool

    @classmethod
    def read(cls, folder: Path) -> "Logged":
        rows: list[tuple[int, dict[str, float]]] = []
        max_steps, has_ended = None, False
        for record in records(folder / LOG):
            if found := re.fullmatch(r"(\d{1,12})/(\d{1,12})", str(record.get("global_step/max_steps"))):
                step, max_steps, has_ended = int(found[1]), int(found[2]), "train_runtime" in record
                while rows and rows[-1][0] > step:  # the run went back to a checkpoint
                    rows.pop()
                rows.append((step, numbers(record)))
        return cls(folder, read_record(folder / "args.json"), rows, max_steps, has_ended)

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name}"

    @property
    def step(self) -> int:
        return self.rows[-1][0] if self.rows else 0

    def series(self, metric: str) -> list[tuple[int, float]]:
        return [(step, row[metric]) for step, row in self.rows if metric in row]


def find_run(name: str) -> Path:
    """Find the run folder for a name: the folder, a checkpoint in it, or an --output_dir (its newest run)."""
    path = Path(name).expanduser().resolve()
    require(path.is_dir(), f"{name} is not a folder. Give a run's, such as output/MODEL/v0-....")
    versions = {int(found[1]): entry for entry in path.glob("v*") if (found := re.match(r"v(\d+)-", entry.name))}
    inside = [path.parent] if path.name.startswith("checkpoint-") else []
    for folder in (*inside, path, *(versions[number] for number in sorted(versions, reverse=True))):
        if (folder / LOG).is_file() or (folder / "args.json").is_file():
            return folder
    raise UserError(f"{name} holds no run: there is no {LOG} or args.json. Give the folder that a run printed first.")
