"""SIGTERM, Ctrl-C and a closed terminal as a request to stop after this step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from swiftrl.console import is_first_rank
from swiftrl.errors import Stopped
from swiftrl.options.environment import RELAUNCHED

STOPPING = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handling(handler: Callable[[int, Any], None], numbers: tuple[int, ...] = STOPPING) -> Iterator[None]:
    """Only the main thread can."""
    numbers = numbers if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, own in earlier.items():
            signal.signal(number, own or signal.SIG_DFL)


def stopping_signals() -> tuple[int, ...]:
    """SIGHUP is one too, unless `nohup` started this process."""
    return STOPPING if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (*STOPPING, signal.SIGHUP)


def unwinding() -> AbstractContextManager[None]:
    """Within it a signal raises, so that temporary folders are removed."""

    def stop(number: int, frame: Any) -> None:
        raise Stopped(128 + number, f"stopped by {signal.Signals(number).name}")

    return handling(stop, stopping_signals())


def acknowledge() -> None:
    """Unbuffered, since the signal may have come in the middle of a print."""
    with suppress(OSError):
        os.write(2, b"\nStopping after this step, with a checkpoint. Ctrl-C now exits at once, without one.\n")


class StopRequest:
    """A handler. A scheduler's SIGTERM may come twice, directly and through the launcher, so only Ctrl-C insists."""

    def __init__(self) -> None:
        self.number = 0
        self._owner = os.getpid()

    def __call__(self, number: int, frame: Any) -> None:
        if os.getpid() != self._owner:  # a process that was forked from the trainer, such as a reward's
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        earlier, self.number = self.number, number
        if earlier and number == signal.SIGINT:
            os._exit(128 + number)
        if not earlier and is_first_rank() and RELAUNCHED not in os.environ:  # or the launcher says it
            acknowledge()


def ignore_sigterm(start: Callable[[int], None] | None, worker: int) -> None:
    """For a loader's worker. Schedulers signal every process, and the trainer would fail with it before saving."""

    def wait_for_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=wait_for_parent, daemon=True).start()
    if start:
        start(worker)
