"""A tokenised row as training and inference get it, with its media decoded."""

from collections.abc import Callable
from typing import TypedDict, cast

from swiftrl.data.encode import Example
from swiftrl.data.media.inputs import Media
from swiftrl.data.skipped import Skip


class LoadedRow(TypedDict, total=False):
    place: str  # its file and line
    channel: str
    media: Media | None
    skips: list[Skip]  # the rows whose media could no longer be read, and that this one stands in for
    is_unreadable: bool  # for such a held-out row, which nothing stands in for

    # A conversation: SFT, KTO, GKD, and the chosen side of a pair
    input_ids: list[int]
    labels: list[int]  # IGNORED for each token that is not learnt
    weights: list[float]  # of each token's loss; empty if all are 1
    label: bool  # KTO: whether the response is desirable

    # The rejected side of a pair
    rejected_ids: list[int]
    rejected_labels: list[int]
    rejected_media: Media | None
    margin: float  # by which a reward model should prefer the chosen response

    # The texts of a task, which lie end to end in `input_ids`
    lengths: list[int]
    second_segments: list[int]
    text_media: list[Media | None]
    positives: int  # how many of the documents, which come first, are relevant
    target: list[float] | None  # the class's number, those of several classes, or values

    # A prompt to sample from
    prompt: list[int]
    prefix: str  # the end of the prompt, which rewards see as the start of the completion
    empty_thinking: str
    row: bytes  # the pickled Row, for the rewards


LoadRows = Callable[[list[Example]], list[LoadedRow]]


def without_media(rows: list[Example]) -> list[LoadedRow]:
    """The `LoadRows` of a text model."""
    return cast(list[LoadedRow], rows)
