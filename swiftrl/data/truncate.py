"""A tokenised conversation, and the ways to fit it into --max_length."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

from swiftrl.data.rows import Message, Row, Unfit

MOST_CHARACTERS = 4_000_000  # of a row that is tokenised
LONG, BLOCK = 2**19, 2**15  # characters of a message that is first measured, and of each block that it is measured in


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    weights: list[float]  # of each token's loss; 0 if it is not learnt
    media: frozenset[int] = frozenset()  # the places that pictures and clips take; slices and sums have none
    replies: frozenset[int] = frozenset()  # the places of assistant turns, learnt or not; slices and sums have none
    problems: frozenset[str] = frozenset()  # what the chat template did to the row, for a notice
    thinks: bool = False  # whether it was rendered with thinking on

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, span: slice) -> "Tokens":
        return Tokens(self.ids[span], self.weights[span])

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.ids + other.ids, self.weights + other.weights)

    @property
    def has_target(self) -> bool:
        return any(self.weights[1:])  # nothing predicts the first token

    def rounds(self) -> list[tuple["Tokens", "Tokens"]]:
        """Each prompt, with the reply after it."""
        edges = [0, 0] if 0 in self.replies else [0]
        for _, run in groupby(range(len(self)), key=self.replies.__contains__):
            edges.append(edges[-1] + len(list(run)))
        edges += edges[-1:] * (len(edges) % 2 == 0)
        return [(self[edges[i] : edges[i + 1]], self[edges[i + 1] : edges[i + 2]]) for i in range(0, len(edges) - 1, 2)]


def fit(rows: list[Tokens], limit: int, strategy: str) -> list[Tokens]:
    """Shorten one row, or the two of a pair in such a way that they keep one prompt. Only text is cut."""
    if strategy == "delete":
        raise Unfit(f"it is longer than --max_length {limit}")
    room = text_room(rows, limit)
    places = [[place for place in range(len(row)) if place not in row.media] for row in rows]
    texts = list(map(_text_at, rows, places))
    kept = [sorted({*text.ids, *row.media}) for row, text in zip(rows, _cut(texts, room, strategy), strict=True)]
    return [
        Tokens([row.ids[place] for place in own], [row.weights[place] for place in own])
        for row, own in zip(rows, kept, strict=True)
    ]


def _text_at(row: Tokens, places: list[int]) -> Tokens:
    """Its ids are the places themselves, so that what is left after a cut says what to keep."""
    replies = frozenset(index for index, place in enumerate(places) if place in row.replies)
    return Tokens(places, [row.weights[place] for place in places], replies=replies)


def text_room(rows: list[Tokens], limit: int) -> int:
    if (room := limit - max(len(row.media) for row in rows)) < 1:
        raise Unfit(f"its media alone are longer than --max_length {limit}")
    return room


def _cut(rows: list[Tokens], limit: int, strategy: str) -> list[Tokens]:
    excess = max(0, max(map(len, rows)) - limit)
    if strategy == "left":
        if len(rows) > 1 and any(any(row.weights[: excess + 1]) or len(row) <= excess for row in rows):
            raise Unfit("truncation leaves no prompt")
        rows = [row[excess:] for row in rows]
    elif strategy == "proportional":
        rows = _in_proportion(rows, limit)
    else:
        rows = [row[:limit] for row in rows]
    if not all(row.has_target for row in rows):
        raise Unfit("truncation leaves nothing to learn")
    return rows


def split(row: Tokens, limit: int) -> list[Tokens]:
    if row.media:
        raise Unfit(f"it is longer than --max_length {limit}, and a row with media cannot be split")
    return [part for start in range(0, len(row), limit) if (part := row[start : start + limit]).has_target]


def _in_proportion(rows: list[Tokens], limit: int) -> list[Tokens]:
    """LLaMA-Factory's rule, round by round: a side under half the room stays whole, or else both lose their ends.

    If the first reply is not learnt, the last round is served first, and then as many whole rounds before it as fit.
    """
    rounds, kept = [row.rounds() for row in rows], [row[:0] for row in rows]
    numbers, backwards = range(max(map(len, rounds))), not any(rounds[0][0][1].weights)
    for number in reversed(numbers) if backwards else numbers:
        room = limit - max(map(len, kept))
        parts = {place: each[number] for place, each in enumerate(rounds) if number < len(each)}
        prompt, reply = (max(map(len, sides)) for sides in zip(*parts.values(), strict=True))
        if backwards and number != numbers[-1] and prompt + reply > room:
            break
        if 2 * reply >= room:
            reply = min(reply, room - prompt if 2 * prompt < room else room * reply // (prompt + reply))
        for place, (source, target) in parts.items():
            kept[place] += source[: room - reply] + target[:reply]
    return kept


def within_limit(row: Row, max_length: int, strategy: str, count_tokens: Callable[[str], int]) -> Row:
    """A tokenizer takes hundreds of bytes for each character, so the middle of a huge message must not reach it.

    What remains is still too long at both ends, so it is deleted or truncated as the whole would be.
    """

    def reach(blocks: list[str]) -> int:
        """How many of them hold more tokens than a row may, with one to spare."""
        totals = accumulate(map(count_tokens, blocks))
        return next((number for number, total in enumerate(totals, 2) if total > max_length), len(blocks))

    def shortened(message: Message) -> Message:
        text = message["content"]
        if len(text) <= LONG or message["role"] == "tool_call":
            return message
        blocks = [text[start : start + BLOCK] for start in range(0, len(text), BLOCK)]
        head, tail = reach(blocks[: MOST_CHARACTERS // BLOCK]), reach(blocks[::-1][: MOST_CHARACTERS // BLOCK])
        return message | {"content": "".join(blocks[:head] + blocks[max(head, len(blocks) - tail) :])}

    def is_huge(row: Row) -> bool:
        sides = (row.messages, row.rejected or [])
        return any(sum(len(message["content"]) for message in side) > MOST_CHARACTERS for side in sides)

    if strategy != "split" and not (strategy == "delete" and is_huge(row)):
        rejected = row.rejected and list(map(shortened, row.rejected))
        row = replace(row, messages=list(map(shortened, row.messages)), rejected=rejected)
    if is_huge(row):
        raise Unfit(f"it has over {MOST_CHARACTERS:,} characters, the most that are tokenised at once")
    return row
