"""The prefix tree of a micro-batch, found on the host from token ids and media keys.

    sequences            the packed row
    S S P P a a          S S | P P | a a | b | Q c c
    S S P P b
    S S Q c c            Each segment attends to its ancestors and to itself: `b` to `S S`, `P P` and `b`.

Equal prompts are always shared. So is any other common run of tokens after a shared prefix, if it is long enough.
"""

from collections import Counter
from dataclasses import dataclass

from swiftrl.packing.sequence import TokenSequence

# Attention copies the keys of a segment's ancestors, so a segment is shared only if it saves more than that costs.
MIN_SHARED_TOKENS = 16
KEYS_PER_SAVED_TOKEN = 8  # a token's activations take at least this many times the memory of its key and value

Span = tuple[int, int]  # the start and the end of a run of tokens


@dataclass(frozen=True)
class Segment:
    """A run of tokens in the packed row: what attention needs to know of a `Node`."""

    length: int
    parent: int | None = None  # the index of the segment that this one continues
    images: tuple[Span, ...] = ()  # only a segment without a parent has any
    cached: int = 0  # its first tokens, whose keys and values come from an earlier forward pass

    @property
    def queries(self) -> int:
        return self.length - self.cached


def path_from_root(segments: list[Segment], index: int) -> list[int]:
    """The indices of a segment's ancestors, from the root on, and then its own."""
    path = [index]
    while (parent := segments[path[-1]].parent) is not None:
        path.append(parent)
    return path[::-1]


@dataclass(frozen=True)
class Node:
    """The tokens from `start` to `end` of these sequences, in which they are equal."""

    members: list[int]  # indices of sequences, ascending
    start: int
    end: int
    parent: int | None = None


def prefix_tree(sequences: list[TokenSequence], share_prefix: bool, start: int = 0) -> list[Node]:
    """The nodes in depth-first order, from the token `start` on. A sequence with no token to compute is in none."""
    needed = [index for index, sequence in enumerate(sequences) if sequence.computed_length]
    if not share_prefix:
        return [Node([index], start, sequences[index].computed_length) for index in needed]
    # Images of one size have the same token ids, so sequences with other media are kept apart from the start.
    by_media: dict[int | None, list[int]] = {}
    for index in needed:
        media = sequences[index].media
        by_media.setdefault(media.key if media else None, []).append(index)

    nodes: list[Node] = []
    pending = _children(sequences, list(by_media.values()), start, None)[::-1]
    while pending:
        node = pending.pop()
        nodes.append(node)
        longer = [index for index in node.members if sequences[index].computed_length > node.end]
        pending += _children(sequences, [longer], node.end, len(nodes) - 1)[::-1]
    return nodes


def _children(sequences: list[TokenSequence], branches: list[list[int]], start: int, parent: int | None) -> list[Node]:
    """Split each branch where its sequences differ, until every part has a segment that is worth sharing."""
    children = []
    pending = [(members, start) for members in branches if members]  # each with the length that is known to be equal
    while pending:
        members, equal = pending.pop()
        branch = [sequences[index] for index in members]
        if len(branch) == 1:
            children.append(Node(members, start, branch[0].computed_length, parent))
            continue
        shortest = min(sequence.computed_length for sequence in branch)
        equal += common_length([sequence.ids[equal:shortest] for sequence in branch])
        if end := _shared_end(branch, start, equal):
            children.append(Node(members, start, end, parent))
            continue
        by_next_token: dict[int, list[int]] = {}
        for index, sequence in zip(members, branch, strict=True):
            if sequence.computed_length == equal:
                children.append(Node([index], start, equal, parent))
            else:
                by_next_token.setdefault(sequence.ids[equal], []).append(index)
        pending += [(part, equal) for part in by_next_token.values()]
    return sorted(children, key=lambda node: node.members[0])


def common_length(rows: list[list[int]]) -> int:
    """The length of the prefix that all rows have. It is that of the two that sort first and last."""
    first, last = min(rows), max(rows)
    return next((index for index, token in enumerate(first) if token != last[index]), len(first))


def _shared_end(sequences: list[TokenSequence], start: int, equal: int) -> int | None:
    """Where a segment from `start` ends that all these sequences share, or None if none is worth sharing.

    It ends where two of them end their prompts, or else at `equal` if that saves enough.
    """
    earliest = max(start + 1, *(sequence.media_end for sequence in sequences))  # one segment holds all their media
    lengths = Counter(sequence.prompt_length for sequence in sequences)
    if prompt_ends := [length for length, count in lengths.items() if count > 1 and earliest <= length <= equal]:
        return min(prompt_ends)
    saved = (equal - start) * (len(sequences) - 1)
    is_long_enough = equal >= max(earliest, start + MIN_SHARED_TOKENS)
    # The short turns of an episode would each fail that test, and together repeat most of it.
    is_worth_it = KEYS_PER_SAVED_TOKEN * saved >= start or all(sequence.is_branch for sequence in sequences)
    return equal if is_long_enough and is_worth_it else None
