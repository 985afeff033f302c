"""Which files a path stands for, and which reader each gets."""

import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from swiftrl.data.readers.tables import read_arrow, read_csv, read_parquet
from swiftrl.data.readers.text import Entry, read_json, read_txt
from swiftrl.errors import UserError, first_line

KINDS = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".txt")
NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
OTHER_SPLIT = re.compile(r"(^|[/_.-])(test|dev|val|valid|validation|eval)([/_.-]|\d)")
TRAIN_SPLIT = re.compile(r"(^|[/_.-])train(ing)?([/_.-]|\d)")


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def data_files(path: Path, subset: str | None = None) -> list[Path]:
    """A file, or a folder's data files. `subset` picks a subfolder, or files by the start of their names."""
    if not path.is_dir():
        return [path]
    names = {file: file.relative_to(path).as_posix() for file in sorted(path.rglob("*")) if file.is_file()}
    files = [
        f for f, name in names.items() if kind_of(f) in KINDS and f.name not in NOT_DATA and "/." not in f"/{name}"
    ]
    if subset:
        files = [file for file in files if re.search(rf"(^|/){re.escape(subset)}[/.-]", names[file])]
    # Beside other data, text files are licences and notes.
    files = [file for file in files if kind_of(file) != ".txt"] or files
    if any(TRAIN_SPLIT.search(names[file]) for file in files):
        files = [file for file in files if not OTHER_SPLIT.search(names[file]) or TRAIN_SPLIT.search(names[file])]
    if not files:
        raise UserError(
            f"{path} has no data files{f' named {subset}' if subset else ''}. Known kinds: {' '.join(KINDS)}."
        )
    return files


def read_file(path: Path, encoding: str | None, known_columns: Collection[str]) -> Iterator[Entry]:
    kind = kind_of(path)
    if kind and kind not in KINDS:
        raise UserError(f"{path} is of a kind that cannot be read. Save it as one of: {' '.join(KINDS)}.")
    try:
        if kind in (".parquet", ".arrow"):
            yield from read_parquet(path) if kind == ".parquet" else read_arrow(path)
        elif kind in (".csv", ".tsv"):
            yield from read_csv(path, encoding, known_columns)
        else:
            yield from read_txt(path, encoding) if kind == ".txt" else read_json(path, encoding)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Check that it is whole, and readable.") from None
