"""The texts of a task's row as token sequences, each with one output."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from swiftrl.data.loaded import LoadedRow
from swiftrl.packing.sequence import TokenSequence
from swiftrl.packing.tree import common_length


@dataclass(frozen=True)
class Target:
    """What is known of a row."""

    keys: tuple[int, ...]  # a hash of each of its texts
    positives: int = 0
    label: tuple[float, ...] | None = None

    @property
    def texts(self) -> int:
        return len(self.keys)


def texts_of(row: LoadedRow, pad_id: int | None) -> list[TokenSequence]:
    """transformers' classifiers read the last token that is not `pad_id`. Without one, the very last is read."""
    sequences, text_media = [], row.get("text_media") or [None] * len(row["lengths"])
    for index, (start, end) in enumerate(pairwise(accumulate(row["lengths"], initial=0))):
        ids, media = row["input_ids"][start:end], text_media[index]
        last = next((position for position in reversed(range(len(ids))) if ids[position] != pad_id), 0)
        sequences.append(TokenSequence(ids, 0, [last], media, second_segment=row["second_segments"][index]))
    return sequences


def sharing_start(sequences: list[TokenSequence]) -> list[TokenSequence]:
    """Make what the texts begin with, such as a reranker's query, their prompt. It is then computed once."""
    common = min(common_length([each.ids for each in sequences]), *(each.output_positions[0] for each in sequences))
    return [replace(each, prompt_length=common) for each in sequences]


def target_of(row: LoadedRow, sequences: list[TokenSequence]) -> Target:
    keys = tuple(hash((*each.ids, each.media.key if each.media else 0)) for each in sequences)
    return Target(keys, row["positives"], None if row["target"] is None else tuple(row["target"]))
