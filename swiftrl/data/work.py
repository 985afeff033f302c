"""Long jobs over rows: in chunks, in several processes, with a progress bar, into files that can be reused."""

import hashlib
import multiprocessing
import os
import pickle
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from tqdm import tqdm

from swiftrl.console import is_first_rank
from swiftrl.errors import UserError

CHUNK = 500
Result = TypeVar("Result")

_job: Any = None  # workers inherit it, since a plugin's functions may not pickle


def in_chunks(
    job: Callable[[list[Any]], Result],
    items: Iterable[Any],
    workers: int,
    title: str,
    total: int | None = None,
    size: int = CHUNK,
) -> Iterator[Result]:
    """The results in order. Only a few chunks are under way at once."""
    global _job
    bar = tqdm(items, title, total, leave=False, delay=1, unit=" rows", disable=None if is_first_rank() else True)
    stream = iter(bar)
    chunks = iter(lambda: list(islice(stream, size)), [])
    if workers == 1:
        yield from map(job, chunks)
        return
    _job = job
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _one_thread) as pool:
        waiting: deque[Future[Result]] = deque()
        for chunk in chunks:
            waiting.append(pool.submit(_run_job, chunk))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _one_thread() -> None:
    """OpenMP's threads do not survive a fork, and torch would wait for them."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _run_job(chunk: list[Any]) -> Any:
    return _job(chunk)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "swiftrl")


def stored(
    key: object, write: Callable[[BinaryIO], Result], reuse: bool, lasting: Callable[[Result], bool] = bool
) -> tuple[Path, Result]:
    """The file that `write` fills, and what it returns. With `reuse`, `lasting` ones are found again by `key`."""
    folder = cache_folder() if reuse else Path(_scratch().name)
    name = hashlib.sha256(repr((_code_version(), key)).encode() if reuse else os.urandom(16)).hexdigest()[:32]
    data, summary = folder / f"{name}.data", folder / f"{name}.summary"
    if data.exists() and summary.exists():
        return data, pickle.loads(summary.read_bytes())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Both appear whole or not at all, the summary last: other ranks may be doing the same.
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            with Path(draft, "data").open("wb") as stream:
                result = write(stream)
            Path(draft, "summary").write_bytes(pickle.dumps(result))
            Path(draft, "data").replace(data)
            if lasting(result):
                Path(draft, "summary").replace(summary)
    except OSError as error:
        variable = "XDG_CACHE_HOME" if reuse else "TMPDIR"
        raise UserError(
            f"rows cannot be stored in {folder}: {error.strerror}. Set {variable} to a roomy folder."
        ) from None
    return data, result


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="swiftrl-")


@cache
def _code_version() -> str:
    return digest(sorted(Path(__file__).parent.rglob("*.py")))


def digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.is_file())).hexdigest()
