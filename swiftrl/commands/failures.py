"""When one rank fails, the others fail after it. Each writes its error to a file; the launcher shows the first."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from swiftrl import outcome
from swiftrl.options.environment import RELAUNCHED
from swiftrl.scratch import remove_own_folder


@dataclass(frozen=True)
class Failure:
    code: int
    text: str

    def shown(self) -> int:
        """Print the failure, and return its exit code."""
        print(self.text, file=sys.stderr, flush=True)
        outcome.tell(error=self.text)
        return self.code

    def written(self) -> str:
        return f"{self.code} {self.text}"

    @classmethod
    def read(cls, written: str) -> "Failure":
        code, _, text = written.partition(" ")
        return cls(int(code), text)


def leave(failure: Failure) -> NoReturn:
    """Record the failure and exit at once. A normal exit would deadlock with the ranks that wait for this one."""
    folder = os.environ.get(RELAUNCHED, "")
    if os.path.isdir(folder):
        draft = Path(folder, f"draft-{os.getpid()}")
        draft.write_text(failure.written(), encoding="utf-8", errors="backslashreplace")
        draft.rename(Path(folder, f"failed-{time.time_ns()}"))
    else:
        print(failure.text, file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    remove_own_folder()
    os._exit(failure.code)


def first_failure(folder: Path, exit_codes: dict[int, int]) -> Failure:
    """Find the root cause. A killed rank writes no error file, but it failed before the ranks that lost contact."""
    notes = sorted(folder.glob("failed-*"))
    killed = {rank: signal.Signals(-code) for rank, code in sorted(exit_codes.items()) if code < 0}
    # torchrun sends SIGTERM to the others, once one has ended.
    for rank, cause in sorted(killed.items(), key=lambda item: item[1] == signal.SIGTERM):
        if cause != signal.SIGTERM or not (notes or max(exit_codes.values()) > 0):
            hint = " That is usually the OOM killer: the host ran out of RAM." if cause == signal.SIGKILL else ""
            return Failure(1, f"swiftrl: rank {rank} ended with {cause.name}.{hint}")
    if notes:
        return Failure.read(notes[0].read_text(encoding="utf-8"))
    rank = max(exit_codes, key=exit_codes.__getitem__)
    return Failure(1, f"swiftrl: rank {rank} ended with exit code {exit_codes[rank]}.")


def last_activities(folder: Path) -> str:
    """Return one line for each of this node's ranks, saying what it was last doing."""
    notes = sorted((int(note.name.partition("-")[2]), note.read_text()) for note in folder.glob("doing-*"))
    return "".join(f"\n  rank {rank} was in {doing}" for rank, doing in notes if doing)


class Watchdog:
    """A thread that records what its rank is doing, and exits once another rank fails or the launcher is killed.

    SIGTERM would not be enough: a rank takes it as a request to finish its step, which needs the other ranks.
    """

    def __init__(self) -> None:
        self.doing: Callable[[], str] | None = None

    def start(self) -> None:
        threading.Thread(target=self._watch, args=(os.getppid(), Path(os.environ[RELAUNCHED])), daemon=True).start()

    def _watch(self, launcher: int, folder: Path) -> None:
        noted = ""
        while os.getppid() == launcher and not any(folder.glob("failed-*")):
            with suppress(OSError, RuntimeError):
                if (doing := self.doing) and (now := doing()) != noted:
                    (folder / f"doing-{os.environ.get('RANK', 0)}").write_text(noted := now)
            time.sleep(1)
        os._exit(1)


watchdog = Watchdog()
