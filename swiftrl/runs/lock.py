"""A lock that allows one live run in a folder. The system releases it when the process ends, however that happens."""

import errno
import fcntl
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from swiftrl.errors import UserError

LOCK = ".lock"

_held: list[BinaryIO] = []


def require_idle(folder: Path) -> None:
    """Raise if another run holds the folder. This is an early check, and keeps no lock."""
    release()
    if (folder / LOCK).is_file():
        with (folder / LOCK).open("rb") as file:
            _lock(file, fcntl.LOCK_SH, folder)


def hold(folder: Path) -> None:
    release()
    file = (folder / LOCK).open("ab")
    _lock(file, fcntl.LOCK_EX, folder)
    _held.append(file)


def release() -> None:
    while _held:
        with _held.pop() as file, suppress(OSError):
            Path(file.name).unlink()


def _lock(file: BinaryIO, kind: int, folder: Path) -> None:
    """Lock with `lockf`: forked data loader workers would inherit an `flock`, and they outlive a killed run."""
    try:
        fcntl.lockf(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):  # any other error means a disk without locks
            raise UserError(f"another run is writing to {folder}. Wait for it, or give another --output_dir.") from None
