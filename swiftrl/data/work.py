"""Long jobs over rows: in chunks, in several processes, with a progress bar."""

import multiprocessing
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

from swiftrl.console import is_first_rank

CHUNK = 500
CHUNK_CHARACTERS = 2**23  # a chunk of long rows ends sooner
Result = TypeVar("Result")
Item = TypeVar("Item")

_job: Any = None  # workers inherit it, since a plugin's functions may not pickle


def in_chunks(
    job: Callable[[list[Item]], Result],
    items: Iterable[Item],
    characters: Callable[[Item], int],
    workers: int,
    title: str,
    total: int | None = None,
    size: int = CHUNK,
) -> Iterator[Result]:
    """Yield `job`'s result for each chunk, in order. Only a few chunks are in flight at once."""
    global _job
    bar = tqdm(items, title, total, leave=False, delay=1, unit=" rows", disable=None if is_first_rank() else True)
    chunks = _chunks(bar, characters, size)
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


def _chunks(items: Iterable[Item], characters: Callable[[Item], int], size: int) -> Iterator[list[Item]]:
    chunk, held = [], 0
    for item in items:
        chunk.append(item)
        held += characters(item)
        if len(chunk) == size or held > CHUNK_CHARACTERS:
            yield chunk
            chunk, held = [], 0
    if chunk:
        yield chunk


def length_of(value: object) -> int:
    """Count the characters and bytes in a nested value. Any other leaf counts as 8."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict | list | tuple):
        return sum(map(length_of, value.values() if isinstance(value, dict) else value))
    return 8


def _one_thread() -> None:
    """Limit torch to one thread in a worker. OpenMP's threads do not survive a fork, and torch would wait for them."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _run_job(chunk: list[Any]) -> Any:
    return _job(chunk)
