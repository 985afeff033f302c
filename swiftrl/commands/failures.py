"""When one rank fails, the others fail after it. Each leaves a note, and the launcher shows the first."""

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
        """Print it, and return the exit code."""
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
    """End this rank at once: a tidy exit would wait for ranks that are waiting for it."""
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
    """A rank that was killed could leave no note, and came before those that then lost their connection to it."""
    notes = sorted(folder.glob("failed-*"))
    killed = {rank: signal.Signals(-code) for rank, code in sorted(exit_codes.items()) if code < 0}
    # torchrun sends SIGTERM to the others, once one has ended.
    for rank, cause in sorted(killed.items(), key=lambda item: item[1] == signal.SIGTERM):
        if cause != signal.SIGTERM or not (notes or max(exit_codes.values()) > 0):
            hint = " That is most often the system's answer to a lack of memory." * (cause == signal.SIGKILL)
            return Failure(1, f"swiftrl: rank {rank} ended with {cause.name}.{hint}")
    if notes:
        return Failure.read(notes[0].read_text(encoding="utf-8"))
    rank = max(exit_codes, key=exit_codes.__getitem__)
    return Failure(1, f"swiftrl: rank {rank} ended with exit code {exit_codes[rank]}.")


def whereabouts(folder: Path) -> str:
    """What each of this node's ranks was last doing, a line each."""
    notes = sorted((int(note.name.partition("-")[2]), note.read_text()) for note in folder.glob("doing-*"))
    return "".join(f"\n  rank {rank} was in {doing}" for rank, doing in notes if doing)


class Watchdog:
    """A rank's thread that notes where it is, and ends it once another has failed or the launcher has been killed.

    A rank takes SIGTERM as a request to finish its step, which it could not do without the others.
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
