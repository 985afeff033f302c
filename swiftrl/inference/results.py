"""The file of completions. Each batch is on the disk before the next is sampled, so a killed command can resume."""

import fcntl
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

from swiftrl.checkpoints import set_aside
from swiftrl.console import is_first_rank, say
from swiftrl.errors import UserError, require
from swiftrl.options.groups.evaluation import SampleFlags
from swiftrl.options.options import flags_in
from swiftrl.runs.differences import HARMLESS, differences
from swiftrl.runs.folder import json_line

Record = dict[str, Any]  # a line of the file
Metrics = list[dict[str, float]]  # for each completion
MAY_DIFFER = HARMLESS | {"result_path", "max_batch_size", "write_batch_size", "stream", "pass_threshold", "do_predict"}
MAY_DIFFER |= flags_in(SampleFlags).keys() - {"orm_model", "data_range"}


class Results:
    """Until it is finished, a hidden file beside it has the command's settings, and then each batch's metrics."""

    def __init__(self, folder: Path, name: str | None, settings: Record | None, flag: str = "--result_path") -> None:
        """Open the file at once, so that a bad path fails before any sampling. Without `settings` it cannot resume.

        Without a name, it continues an unfinished file with these settings, or else is named after the time.
        """
        self.flag = flag
        self.settings = json.loads(json.dumps(settings))
        self.metrics: Metrics = []  # of the completions in the file
        self._progress: BinaryIO | None = None
        self.path = folder.expanduser().absolute() / (name or f"{datetime.now():%Y%m%d-%H%M%S}.jsonl")
        with self._writing():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not name:
                self.path = next(self._unfinished(), None) or claim(self.path, partial(Path.touch, exist_ok=False))
            is_used = self.path.is_file() and self.path.stat().st_size
            require(
                not is_used or (settings and _progress_file(self.path).is_file()),
                f"{self.path} holds earlier completions. Give another {flag}.",
            )
            self.path.open("a").close()
            if settings and self.path.is_file():  # and not a device such as /dev/stdout
                self._open_progress(bool(is_used))

    @staticmethod
    def set_aside_finished(path: Path) -> None:
        """Make way for a new file of this name. An unfinished one stays, to be resumed."""
        if is_first_rank() and path.is_file() and not _progress_file(path).exists():
            set_aside(path)

    def add(self, records: Iterable[Record], metrics: Metrics | None = None) -> None:
        """Without their metrics, the completions are sampled again when the command resumes."""
        with self._writing():
            with self.path.open("a", encoding="utf-8", errors="backslashreplace") as stream:
                stream.writelines(map(json_line, records))
            if metrics is not None:
                self.metrics += metrics
                self._note(metrics)

    def records(self) -> Iterator[Record]:
        with self.path.open("rb") as lines:
            yield from map(json.loads, lines)

    def finish(self) -> None:
        if self._progress:
            _progress_file(self.path).unlink(missing_ok=True)

    def close(self) -> None:
        if self.path.is_file() and not self.path.stat().st_size:
            self.path.unlink()
            self.finish()
        if self._progress:
            self._progress.close()

    def _unfinished(self) -> Iterator[Path]:
        for file in sorted(self.path.parent.glob(".*.progress"), reverse=True) if self.settings else ():
            with suppress(OSError, ValueError), file.open("rb") as stream:
                stored = json.loads(stream.readline())
                if not _is_in_use(stream) and not differences(stored, self.settings, MAY_DIFFER):
                    yield file.with_name(file.stem.removeprefix("."))

    def _open_progress(self, resumes: bool) -> None:
        self._progress = stream = _progress_file(self.path).open("a+b")
        require(
            not _is_in_use(stream), f"another command is writing to {self.path}. Wait, or give another {self.flag}."
        )
        stream.seek(0)
        lines = [line for line in stream if line.endswith(b"\n")] if resumes else []
        try:
            stored, *batches = list(map(json.loads, lines)) if resumes else [self.settings]
        except ValueError:
            raise UserError(f"{self.path} holds earlier completions. Give another {self.flag}.") from None
        if found := differences(stored, self.settings, MAY_DIFFER):
            raise UserError(
                f"{self.path} holds earlier completions, of an unfinished command that differs:\n  "
                + "\n  ".join(found)
                + f"\nRepeat that command to finish it, or give another {self.flag}."
            )
        with self.path.open("rb") as completions:
            ends = list(accumulate((len(line) for line in completions if line.endswith(b"\n")), initial=0))
        kept = sum(count < len(ends) for count in accumulate(map(len, batches)))  # batches that are whole in both files
        self.metrics = [metrics for batch in batches[:kept] for metrics in batch]
        stream.truncate(sum(map(len, lines[: kept + 1])))
        os.truncate(self.path, ends[len(self.metrics)])
        if resumes:
            say(f"Resume   after the {len(self.metrics):,} completions in {self.path}")
        else:
            self._note(self.settings)

    def _note(self, value: object) -> None:
        if self._progress:
            self._progress.write(json.dumps(value).encode() + b"\n")
            self._progress.flush()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"{self.path} cannot be written: {error.strerror}. Give another {self.flag}.") from None


def _progress_file(results: Path) -> Path:
    return results.with_name(f".{results.name}.progress")


def _is_in_use(file: BinaryIO) -> bool:
    """If it is not, it is now locked until it is closed. A disk without locks counts as free."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def claim(wanted: Path, create: Callable[[Path], None]) -> Path:
    """Create a file or folder of this name, numbered if that exists: two commands may start in the same second."""
    path, number = wanted, 1
    while True:
        try:
            create(path)
            return path
        except FileExistsError:
            number += 1
            path = wanted.with_stem(f"{wanted.stem}-{number}")
