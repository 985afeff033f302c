"""Reading ahead in the data loader, so that the next rollout's prompts are known while this one trains."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any


class Lookahead:
    """It never reads past an epoch's end, and the place in the data still follows from the step alone."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._source: Iterator[Any] | None = None
        self._unread: deque[Any] = deque()
        self._coming: deque[Any] = deque()  # from the micro-batch that is next to train

    def take(self, source: Iterator[Any], count: int) -> list[Any]:
        """One step's micro-batches."""
        if source is not self._source:
            self._source, self._unread = source, deque()
        self._unread.extend(islice(source, count + self.depth - len(self._unread)))
        self._coming = deque(self._unread)
        return [self._unread.popleft() for _ in range(min(count, len(self._unread)))]

    def advance(self) -> None:
        """A micro-batch is about to train."""
        self._coming.popleft()

    def peek(self, distance: int) -> Any:
        """The micro-batch this many after that one, or None."""
        return self._coming[distance - 1] if distance <= len(self._coming) else None
