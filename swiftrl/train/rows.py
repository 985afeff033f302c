"""Loaded rows as token sequences."""

from swiftrl.data.encode import IGNORED
from swiftrl.data.loaded import LoadedRow
from swiftrl.packing.sequence import TokenSequence


def conversation(row: LoadedRow) -> TokenSequence:
    """The row's conversation, which in a pair is the chosen one."""
    return TokenSequence.from_labels(row["input_ids"], row["labels"], row.get("media"))


def pair(row: LoadedRow) -> list[TokenSequence]:
    """The chosen conversation, then the rejected one."""
    rejected = TokenSequence.from_labels(row["rejected_ids"], row["rejected_labels"], row.get("rejected_media"))
    return [conversation(row), rejected]


def response_start(row: LoadedRow) -> int:
    """The first learnt token after all the row's media. From there on, another response can replace the row's own."""
    labels, media = row["labels"], row.get("media")
    return next((at for at in range(media.end if media else 0, len(labels)) if labels[at] != IGNORED), len(labels))


def as_prompt(row: LoadedRow) -> LoadedRow:
    """The row with a `prompt` to sample from. A conversation's is all that comes before its response."""
    return row if "prompt" in row else {**row, "prompt": row["input_ids"][: response_start(row)]}
