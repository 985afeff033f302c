"""Where a step's time goes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class PhaseClock:
    """Times nested phases. Time is charged only to the innermost open phase."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self._now = now
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._open: list[str] = []
        self._since = 0.0
        self.failed_in: str | None = None  # the innermost phase in which an exception was raised

    def start(self, name: str) -> None:
        self._charge()
        self._open.append(name)

    def stop(self) -> None:
        self._charge()
        self._open.pop()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        depth = len(self._open)
        self.start(name)
        try:
            yield
        except Exception:
            self.failed_in = self.failed_in or name
            raise
        finally:
            self._charge()
            del self._open[depth:]  # with any phase that an exception left open

    @property
    def current(self) -> str | None:
        return self.failed_in or next(reversed(self._open), None)

    def take(self) -> dict[str, float]:
        """Return the seconds by phase since the last call."""
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds

    def _charge(self) -> None:
        now = self._now()
        if self._open:
            self._seconds[self._open[-1]] += now - self._since
        self._since = now
