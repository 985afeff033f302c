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
from queue import SimpleQueue
from typing import Any

from swiftrl.agents.time_limit import time_limit

INTERRUPT = signal.SIGVTALRM  # math_verify and many plugins use SIGALRM


class UserCode:
    def __init__(self, timeout: float) -> None:
        """With a `timeout` of 0 there is no limit, and plain functions run in the main thread."""
        self.timeout = timeout
        self._blocked_until = math.inf

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Await an async function, or run a plain one in the episode's thread. Raises TimeoutError."""
        bound = partial(function, *args, **kwargs)
        self.expect_progress()
        try:
            async with time_limit(self.timeout) as limit:
                in_thread = self.timeout and not inspect.iscoroutinefunction(function)
                result = await _episode_thread.get().run(bound) if in_thread else bound()
                return await result if inspect.isawaitable(result) else result
        except TimeoutError:
            if limit.expired:
                raise self._timed_out() from None
            raise
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("something that it awaited was cancelled") from error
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
    def own_work(self) -> Iterator[None]:
        """For swiftrl's work within an episode, which must not be interrupted."""
        self.expect_nothing()
        try:
            yield
        finally:
            self.expect_progress()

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


class EpisodeThread:
    """Runs all of an episode's plain functions, since an SQLite connection or a browser belongs to one thread.

    It is a daemon, so a call that hangs does not hold up the exit. The episode then goes on in a new thread.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] | None = None

    async def run(self, function: Callable[[], Any]) -> Any:
        if self._calls is None:
            self._calls = SimpleQueue()
            threading.Thread(target=contextvars.copy_context().run, args=(_serve, self._calls), daemon=True).start()
        result: Future[Any] = Future()
        result.set_running_or_notify_cancel()
        self._calls.put((function, result))
        try:
            return await asyncio.wrap_future(result)
        finally:
            if not result.done():
                self.end()

    def end(self) -> None:
        if self._calls:
            self._calls.put(None)
        self._calls = None


_episode_thread: contextvars.ContextVar[EpisodeThread] = contextvars.ContextVar("episode_thread")


@contextmanager
def episode_thread() -> Iterator[None]:
    _episode_thread.set(thread := EpisodeThread())
    try:
        yield
    finally:
        thread.end()


def _serve(calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]) -> None:
    for function, result in iter(calls.get, None):
        try:
            result.set_result(function())
        except (Exception, SystemExit) as error:
            is_signal = isinstance(error, SystemExit | StopIteration)  # asyncio takes these as signals of its own
            result.set_exception(RuntimeError(f"it raised {error!r}") if is_signal else error)
