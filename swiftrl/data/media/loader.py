"""The data loader's collator: it decodes a batch's media, in the loader's workers if there are any."""

import pickle
import resource
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import cast

from swiftrl.data.encode import Example
from swiftrl.data.loaded import LoadedRow
from swiftrl.data.media.inputs import Media, MediaTensors
from swiftrl.data.media.processing import Processing
from swiftrl.data.media.specs import MediaSpec
from swiftrl.data.rows import BadRow
from swiftrl.data.skipped import Skip
from swiftrl.errors import UserError
from swiftrl.seeds import seeded

MAX_TRIES = 10


class Unreadable(Exception):
    def __init__(self, skip: Skip) -> None:
        super().__init__(skip.reason)
        self.skip = skip


class MediaLoader:
    """Replaces a training row whose media can no longer be read with one of `spares`, so that batches stay full."""

    def __init__(self, processing: Processing, spares: Sequence[Example], marks_unreadable: bool = False) -> None:
        self.processing, self.spares, self.marks_unreadable = processing, spares, marks_unreadable
        # Each tensor from a worker holds a file open for a whole step, and the usual limit is 1,024.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._items: dict[MediaSpec, MediaTensors] = {}
        self._earlier: dict[MediaSpec, MediaTensors] = {}
        self._media: dict[tuple[bytes, tuple[int, ...]], Media] = {}

    def without_spares(self, marks_unreadable: bool = True) -> "MediaLoader":
        """Return a loader for held-out rows, which marks an unreadable row, or else raises, and never replaces it."""
        return MediaLoader(self.processing, [], marks_unreadable)

    def __call__(self, batch: list[Example]) -> list[LoadedRow]:
        # Keep the last step's tensors, since all the steps of one rollout have the same prompts.
        self._earlier = self._items
        self._items, self._media = {}, {}
        loaded = list(map(self._load, batch))
        self._earlier = {}
        return loaded

    def _load(self, example: Example) -> LoadedRow:
        skips: list[Skip] = []
        while len(skips) < MAX_TRIES:
            try:
                if "lengths" in example:
                    return cast(LoadedRow, example | {"text_media": self._of_texts(example), "skips": skips})
                media = self.read(example.get("media"), example.get("prompt") or example["input_ids"])
                rejected = self.read(example.get("rejected_media"), example.get("rejected_ids", []))
                return cast(LoadedRow, example | {"media": media, "rejected_media": rejected, "skips": skips})
            except Unreadable as problem:
                skips.append(problem.skip)
                if self.marks_unreadable:
                    return {"skips": skips, "is_unreadable": True}
                if not self.spares:
                    raise UserError(f"{problem.skip.place}: {problem.skip.reason}. Check the file.") from None
                # Every copy of the row, on any rank, draws the same spare.
                example = self.spares[seeded(skips).randrange(len(self.spares))]
        raise UserError(
            f"the media of {MAX_TRIES} consecutive rows can no longer be read, first at {skips[0].place}: "
            f"{skips[0].reason}. Check that the files are still there, and resume from the last checkpoint."
        )

    def _of_texts(self, example: Example) -> list[Media | None]:
        edges = pairwise(accumulate(example["lengths"], initial=0))
        texts = zip(example["text_media"], edges, strict=True)
        return [self.read(stored, example["input_ids"][start:end]) for stored, (start, end) in texts]

    def read(self, stored: bytes | None, ids: list[int]) -> Media | None:
        if not stored:
            return None
        if (key := (stored, tuple(ids))) not in self._media:
            file, line, specs = pickle.loads(stored)
            try:
                labels = [spec.sources[0].label for spec in specs]
                self._media[key] = self.processing.media(ids, list(map(self._item, specs)), labels, line)
            except BadRow as problem:
                raise Unreadable(Skip.of(file, line, problem)) from None
        return self._media[key]

    def _item(self, spec: MediaSpec) -> MediaTensors:
        if spec not in self._items:
            self._items[spec] = self._earlier.get(spec) or self.processing.item(spec)
        return self._items[spec]
