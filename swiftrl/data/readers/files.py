"""Choosing the reader for a file, by its extension."""

import os
import shutil
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from swiftrl.data.readers.tables import read_arrow, read_csv, read_parquet
from swiftrl.data.readers.text import Entry, read_json, read_txt
from swiftrl.errors import UserError, first_line, require
from swiftrl.scratch import own_folder

KINDS = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".txt")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def kind_of(path: Path) -> str:
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix


def rereadable(path: Path) -> Path:
    """Return a path that can be read more than once. A pipe cannot be, so it is copied to a file."""
    return path if path.is_file() else _copy_of_pipe(path, path.stat().st_ino)


@cache
def _copy_of_pipe(path: Path, inode: int) -> Path:
    copy = own_folder() / f"pipe-{os.urandom(4).hex()}-{path.name}"
    with path.open("rb") as pipe, copy.open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return copy


def read_file(path: Path, encoding: str | None, known_columns: Collection[str]) -> Iterator[Entry]:
    kind = kind_of(path)
    if kind and kind not in KINDS:
        raise UserError(f"{path} is of a kind that cannot be read. Save it as one of: {' '.join(KINDS)}.")
    try:
        with path.open("rb") as file:
            is_pointer = file.read(len(LFS_POINTER)) == LFS_POINTER
        require(not is_pointer, f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
        if kind in (".parquet", ".arrow", ".feather"):
            yield from read_parquet(path) if kind == ".parquet" else read_arrow(path)
        elif kind in (".csv", ".tsv"):
            yield from read_csv(path, encoding, known_columns)
        else:
            yield from read_txt(path, encoding) if kind == ".txt" else read_json(path, encoding)
    except UserError:
        raise
    except Exception as error:  # each decompressor raises its own exception type
        raise UserError(f"{path} cannot be read ({first_line(error)}). Check that it is whole, and readable.") from None
