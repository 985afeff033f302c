"""A time limit for one episode's code, which is not used up while the engine or another episode blocks the loop."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

LONGEST_TICK = 1.0  # seconds


class Countdown:
    """Time is counted in ticks of the event loop. A tick that comes late still counts as one."""

    def __init__(self, seconds: float, timeout: asyncio.Timeout) -> None:
        self._left, self._tick_seconds, self._timeout = seconds, min(LONGEST_TICK, seconds / 10), timeout
        self._loop = asyncio.get_running_loop()
        self._next_tick: asyncio.TimerHandle | None = None

    @property
    def expired(self) -> bool:
        return self._timeout.expired()

    def start(self) -> None:
        self._next_tick = self._next_tick or self._loop.call_later(self._tick_seconds, self._tick)

    def stop(self) -> None:
        if self._next_tick:
            self._left -= self._tick_seconds - max(0.0, self._next_tick.when() - self._loop.time())
            self._next_tick.cancel()
            self._next_tick = None

    def _tick(self) -> None:
        self.stop()
        if self._left > 0:
            self.start()
        elif not self.expired:
            self._timeout.reschedule(self._loop.time())


@asynccontextmanager
async def time_limit(seconds: float) -> AsyncIterator[Countdown]:
    """Raises TimeoutError. 0 is no limit."""
    async with asyncio.timeout(None) as timeout:
        countdown = Countdown(seconds, timeout)
        if seconds:
            countdown.start()
        try:
            yield countdown
        finally:
            countdown.stop()
