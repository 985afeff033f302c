"""SIGTERM, Ctrl-C and a closed terminal as a request to stop after this step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType

from swiftrl.console import is_first_rank
from swiftrl.errors import Stopped
from swiftrl.options.environment import RELAUNCHED

STOPPING = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handling(handler: Callable[[int, FrameType | None], None], numbers: tuple[int, ...] = STOPPING) -> Iterator[None]:
    """Install a signal handler within this context. Off the main thread, where Python forbids it, do nothing."""
    numbers = numbers if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, own in earlier.items():
            signal.signal(number, own or signal.SIG_DFL)


def stopping_signals() -> tuple[int, ...]:
    """Return the signals that stop a run: SIGINT, SIGTERM and, unless `nohup` started this process, SIGHUP."""
    return STOPPING if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (*STOPPING, signal.SIGHUP)


def unwinding() -> AbstractContextManager[None]:
    """Return a context in which a stopping signal raises `Stopped`, so that temporary folders are removed."""

    def stop(number: int, frame: FrameType | None) -> None:
        raise Stopped(128 + number, f"stopped by {signal.Signals(number).name}")

    return handling(stop, stopping_signals())


def acknowledge() -> None:
    """Say that the run is stopping. The write is unbuffered, since the signal may have interrupted a print."""
    with suppress(OSError):
        os.write(2, b"\nStopping after this step, with a checkpoint. Ctrl-C now exits at once, without one.\n")


class StopRequest:
    """A signal handler. A repeat exits at once only if it is Ctrl-C: a scheduler's SIGTERM may come by two routes."""

    def __init__(self) -> None:
        self.number = 0
        self._owner = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner:  # a process that was forked from the trainer, such as a reward's
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        earlier, self.number = self.number, number
        if earlier and number == signal.SIGINT:
            os._exit(128 + number)
        if not earlier and is_first_rank() and RELAUNCHED not in os.environ:  # otherwise the launcher prints it
            acknowledge()


def ignore_sigterm(start: Callable[[int], None] | None, worker: int) -> None:
    """Make a data loader worker ignore SIGTERM, unless its parent sends it. Then call `start`, if there is one.

    Schedulers signal every process, and a dead worker would crash the trainer before it has saved.
    """

    def wait_for_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=wait_for_parent, daemon=True).start()
    if start:
        start(worker)
