"""Running a child process that gets each of our signals once, and ends when we do."""

import ctypes
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from swiftrl.runs.signals import handling

ON_PARENTS_DEATH = 1  # Linux's PR_SET_PDEATHSIG


def ends_with_parent() -> Callable[[], object] | None:
    """A `preexec_fn` that gives the child SIGTERM when this process ends, however that happens."""
    return partial(ctypes.CDLL(None).prctl, ON_PARENTS_DEATH, int(signal.SIGTERM)) if sys.platform == "linux" else None


def supervised(command: list[str], **settings: Any) -> int:
    """Run the command, and return its exit code as a shell reports it (128 + N after signal N)."""
    with subprocess.Popen(command, start_new_session=True, preexec_fn=ends_with_parent(), **settings) as child:
        try:
            with handling(lambda number, frame: child.send_signal(number)):
                code = child.wait()
        finally:
            child.terminate()  # if another signal's handler has raised
    return 128 - code if code < 0 else code
