"""Reading the files of --dataset and --val_dataset into rows."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swiftrl.data.rows import BadRow, Row, to_row
from swiftrl.data.skipped import ROW_SHAPE, Skipped
from swiftrl.errors import UserError, did_you_mean
from swiftrl.options.options import Options


@dataclass(frozen=True)
class Splits:
    train: list[Row]
    validation: list[Row]
    skipped: Skipped


def read_splits(options: Options) -> Splits:
    skipped = Skipped(options.strict)
    rng = random.Random(options.data_seed)
    train: list[Row] = []
    validation: list[Row] = []
    for spec in options.dataset:
        rows, count = _read_spec("--dataset", spec, options, skipped)
        if options.dataset_shuffle:
            rng.shuffle(rows)
        rows = rows[:count]
        held_out = max(1, int(len(rows) * options.split_dataset_ratio)) if options.split_dataset_ratio else 0
        if held_out >= len(rows):
            raise UserError(f"{spec} has one row, too few to hold any out. Leave out --split_dataset_ratio.")
        kept = rows[: len(rows) - held_out]
        validation += rows[len(kept) :]
        # Repeats are made after the split, so that no held-out row is also trained on.
        train += [kept[index % len(kept)] for index in range((count or len(rows)) - held_out)]
    if options.dataset_shuffle:
        rng.shuffle(train)
    for spec in options.val_dataset:
        rows, count = _read_spec("--val_dataset", spec, options, skipped)
        if count and count > len(rows):
            raise UserError(f"--val_dataset {spec}: the file has only {len(rows)} rows. Ask for no more than that.")
        validation += rows[:count]
    return Splits(train, validation, skipped)


def _read_spec(flag: str, spec: str, options: Options, skipped: Skipped) -> tuple[list[Row], int | None]:
    """The usable rows of `FILE[#N]`, and N."""
    name, mark, digits = spec.rpartition("#")
    file, count = (name, int(digits)) if mark and digits.isdecimal() and not Path(spec).exists() else (spec, None)
    if count == 0:
        raise UserError(f"{flag} {spec} asks for no rows. Give a number above 0.")
    path = Path(file).expanduser()
    if not path.is_file():
        siblings = [str(other) for other in path.parent.glob("*.json*")] if path.parent.is_dir() else []
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise UserError(f"{flag} {file} {problem}.{did_you_mean(file, siblings) or ' Give a local JSONL file.'}")
    rows = []
    for line, text in _lines(path):
        skipped.rows_read[file] += 1
        try:
            rows.append(to_row(file, line, _parse(text), options.method, options.system))
        except BadRow as problem:
            skipped.add(file, line, problem)
    skipped.check()
    if not rows:
        raise UserError("\n".join(filter(None, [f"{file} has no usable rows.", skipped.reasons(file), ROW_SHAPE])))
    return rows, count


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig") as stream:
            yield from ((number, text) for number, text in enumerate(stream, 1) if text.strip())
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8, with one JSON object a line.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None


def _parse(text: str) -> Any:
    try:
        value = json.loads(text)
        if "\\ud" in text.lower():
            json.dumps(value, ensure_ascii=False).encode()  # tokenizers refuse half of a surrogate pair
    except UnicodeEncodeError:
        raise BadRow("the text holds half of a \\u surrogate pair") from None
    except (ValueError, RecursionError):
        raise BadRow("the line is not valid JSON") from None
    return value
