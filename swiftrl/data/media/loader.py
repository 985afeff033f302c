"""The data loader's collator: it decodes a batch's media, in the loader's workers if there are any."""

import pickle
import resource
from contextlib import suppress
from typing import Any

from swiftrl.data.encode import Example
from swiftrl.data.media.inputs import Media, MediaTensors
from swiftrl.data.media.processing import Processing
from swiftrl.data.media.specs import MediaSpec
from swiftrl.data.rows import BadRow
from swiftrl.data.skipped import Skip
from swiftrl.errors import UserError
from swiftrl.seeds import seeded

MOST_TRIES = 10


class Unreadable(Exception):
    def __init__(self, skip: Skip) -> None:
        self.skip = skip


class MediaLoader:
    """A training row that can no longer be read gives its place to a spare one, so that batches stay whole."""

    def __init__(self, processing: Processing, spares: Any, marks_unreadable: bool = False) -> None:
        self.processing, self.spares, self.marks_unreadable = processing, spares, marks_unreadable
        # Each tensor from a worker holds a file open for a whole step, and the usual limit is 1,024.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._items: dict[MediaSpec, MediaTensors] = {}
        self._earlier: dict[MediaSpec, MediaTensors] = {}
        self._media: dict[tuple[bytes, tuple[int, ...]], Media] = {}

    def without_spares(self) -> "MediaLoader":
        """For held-out rows, which no other row may stand in for."""
        return MediaLoader(self.processing, [], marks_unreadable=True)

    def __call__(self, batch: list[Example]) -> list[Example]:
        # GRPO's loader repeats each prompt for its group, and a stream's batch for its micro-steps.
        self._earlier, self._items, self._media = self._items, {}, {}
        loaded = [
            {"pack": list(map(self._load, item["pack"]))} if "pack" in item else self._load(item) for item in batch
        ]
        self._earlier = {}
        return loaded

    def _load(self, example: Example) -> Example:
        skips: list[Skip] = []
        while len(skips) < MOST_TRIES:
            try:
                media = self._read(example.get("media"), example.get("prompt") or example["input_ids"])
                rejected = self._read(example.get("rejected_media"), example.get("rejected_ids", []))
                return example | {"media": media, "rejected_media": rejected, "skips": skips}
            except Unreadable as problem:
                skips.append(problem.skip)
                if self.marks_unreadable:
                    return {"skips": skips, "is_unreadable": True}
                if not self.spares:
                    raise UserError(f"{problem.skip.place}: {problem.skip.reason}. Check the file.") from None
                # Every copy of the row, on any rank, draws the same spare.
                example = self.spares[seeded(skips).randrange(len(self.spares))]
        raise UserError(
            f"the media of {MOST_TRIES} rows in a row can no longer be read, first at {skips[0].place}: "
            f"{skips[0].reason}. Check that the files are still there, and resume from the last checkpoint."
        )

    def _read(self, stored: bytes | None, ids: list[int]) -> Media | None:
        if not stored:
            return None
        if (key := (stored, tuple(ids))) not in self._media:
            file, line, plans = pickle.loads(stored)
            try:
                labels = [plan.sources[0].label for plan in plans]
                self._media[key] = self.processing.media(ids, list(map(self._item, plans)), labels, line)
            except BadRow as problem:
                raise Unreadable(Skip.of(file, line, problem)) from None
        return self._media[key]

    def _item(self, plan: MediaSpec) -> MediaTensors:
        if plan not in self._items:
            self._items[plan] = self._earlier.get(plan) or self.processing.item(plan)
        return self._items[plan]
