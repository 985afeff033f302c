"""Files of prepared rows: for this run alone, or in a cache for later runs."""

import hashlib
import os
import pickle
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

from swiftrl.errors import UserError
from swiftrl.scratch import draft_folder, own_folder

KEPT_DAYS = 30  # since a file of the cache was last used
Summary = TypeVar("Summary")


@dataclass(frozen=True)
class Stored(Generic[Summary]):
    path: Path
    summary: Summary
    digest: str = ""  # of the file, if it is for the cache


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "swiftrl")


def stored(
    key: object, write: Callable[[BinaryIO], Summary], reuse: bool, cacheable: Callable[[Summary], bool] = bool
) -> Stored[Summary]:
    """Call `write` to fill a file. With `reuse`, a result that is `cacheable` is found again by `key`."""
    folder = cache_folder() if reuse else own_folder()
    name = hashlib.sha256(repr((_code_version(), key)).encode() if reuse else os.urandom(16)).hexdigest()[:32]
    data, record = folder / f"{name}.data", folder / f"{name}.summary"
    if reuse and (found := _cached(data, record)):
        return found
    try:
        # Each file appears atomically, the summary last, since other ranks may be writing the same entry.
        with draft_folder(folder) as draft:
            with (draft / "data").open("wb") as stream:
                summary = write(stream)
            result = Stored(data, summary, file_digest(draft / "data") if reuse else "")
            (draft / "data").replace(data)
            if reuse and cacheable(summary):
                (draft / "summary").write_bytes(pickle.dumps((summary, result.digest)))
                (draft / "summary").replace(record)
    except OSError as error:
        fix = f"Set {'XDG_CACHE_HOME' if reuse else 'TMPDIR'} to a folder with more space."
        raise UserError(f"rows cannot be stored in {folder}: {error.strerror}. {fix}") from None
    if reuse:
        _evict(folder)
    return result


def _cached(data: Path, record: Path) -> Stored[Any] | None:
    try:
        summary, expected = pickle.loads(record.read_bytes())
        if file_digest(data) != expected:
            return None
    except Exception:  # the entry is missing or damaged, and pickle may then raise anything
        return None
    with suppress(OSError):  # a shared cache may be read-only
        data.touch()
    return Stored(data, summary, expected)


def _evict(folder: Path) -> None:
    for data in folder.glob(f"{'[0-9a-f]' * 32}.data"):
        with suppress(OSError):
            if time.time() - data.stat().st_mtime > KEPT_DAYS * 24 * 3600:
                data.with_suffix(".summary").unlink(missing_ok=True)
                data.unlink()


@cache
def _code_version() -> str:
    return digest(sorted(Path(__file__).parent.rglob("*.py")))


def file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.is_file())).hexdigest()
