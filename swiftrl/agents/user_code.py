"""Calling users' tools and environments, each within a time limit, while the other episodes go on."""

import asyncio
import contextvars
import inspect
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

INTERRUPT = signal.SIGVTALRM  # math_verify and many plugins use SIGALRM


class UserCode:
    def __init__(self, timeout: float) -> None:
        """With a `timeout` of 0 there is no limit, and plain functions run in the main thread."""
        self.timeout = timeout
        self._blocked_until = math.inf

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Await an async function, or run a plain one in a thread. Raises TimeoutError."""
        bound = partial(function, *args, **kwargs)
        self.expect_progress()
        try:
            async with asyncio.timeout(self.timeout or None) as limit:
                in_thread = self.timeout and not inspect.iscoroutinefunction(function)
                result = await _in_thread(bound) if in_thread else bound()
                return await result if inspect.isawaitable(result) else result
        except TimeoutError:
            if limit.expired():
                raise self._timed_out() from None
            raise
        except SystemExit as error:
            raise RuntimeError(f"it called exit({error.code})") from error
        finally:
            self.expect_progress()

    def expect_progress(self) -> None:
        """Users' code is about to get the main thread, and has the time limit to give it back."""
        self._blocked_until = time.monotonic() + self.timeout

    def expect_nothing(self) -> None:
        """The engine has the main thread, for as long as it needs."""
        self._blocked_until = math.inf

    @contextmanager
    def interrupting_blocked_calls(self) -> Iterator[None]:
        """An async function that blocks cannot be cancelled, so a signal raises TimeoutError inside it."""
        if not self.timeout or threading.current_thread() is not threading.main_thread():
            yield
            return
        stopped, main = threading.Event(), threading.get_ident()

        def watch() -> None:
            while not stopped.wait(min(1.0, self.timeout / 4)):
                if time.monotonic() > self._blocked_until + self.timeout / 4:
                    signal.pthread_kill(main, INTERRUPT)

        def interrupt(*_: object) -> None:
            if time.monotonic() > self._blocked_until and asyncio.current_task(loop):
                self.expect_progress()
                raise self._timed_out()

        loop, watcher = asyncio.get_running_loop(), threading.Thread(target=watch, daemon=True)
        earlier = signal.signal(INTERRUPT, interrupt)
        watcher.start()
        try:
            yield
        finally:
            self.expect_nothing()
            stopped.set()
            watcher.join()
            signal.signal(INTERRUPT, earlier)

    def _timed_out(self) -> TimeoutError:
        return TimeoutError(f"no result within the time limit of {self.timeout:g} s")


async def _in_thread(function: Callable[[], Any]) -> Any:
    """Each call has a daemon thread of its own, so one that hangs holds up no other call, nor the exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except (Exception, SystemExit) as error:
            # asyncio takes these two as signals of its own.
            is_signal = isinstance(error, SystemExit | StopIteration)
            future.set_exception(RuntimeError(f"it raised {error!r}") if is_signal else error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return await asyncio.wrap_future(future)
