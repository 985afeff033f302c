"""Temporary folders that a later command removes if their process was killed."""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

# A folder's owner locks this file. Some shared disks lock only within a node, so its name says which node.
MARKER = f".in-use-on-{socket.gethostname()}"


class Scratch(tempfile.TemporaryDirectory[str]):
    def __init__(self, parent: Path | str | None = None, prefix: str = "swiftrl-") -> None:
        _remove_abandoned(Path(parent or tempfile.gettempdir()), prefix)
        super().__init__(prefix=prefix, dir=parent, ignore_cleanup_errors=True)
        self._lock = Path(self.name, ".locking").open("wb")  # noqa: SIM115
        with suppress(OSError):  # on a disk without locks it gets no marker, and no other process removes it
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            os.rename(self._lock.name, Path(self.name, MARKER))

    def cleanup(self) -> None:
        self._lock.close()
        super().cleanup()


def _remove_abandoned(parent: Path, prefix: str) -> None:
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError), (folder / MARKER).open("r+b") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if folder.lstat().st_uid == os.getuid():
                shutil.rmtree(folder)


@cache
def _own() -> Scratch:
    return Scratch()


def own_folder() -> Path:
    """Return a temporary folder that lasts as long as this process."""
    return Path(_own().name)


def remove_own_folder() -> None:
    """Remove this process's temporary folder, before an exit that skips Python's own clean-up."""
    if _own.cache_info().currsize:
        _own().cleanup()


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Yield an empty, hidden folder inside `parent`, from which files can be renamed into place."""
    parent.mkdir(parents=True, exist_ok=True)
    with Scratch(parent, ".draft-") as directory:
        (draft := Path(directory, "draft")).mkdir()
        yield draft
