"""A tokenised conversation, and the ways to fit it into --max_length."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

from swiftrl.data.rows import Message, Row, Unfit

MAX_CHARACTERS = 4_000_000  # of a row that is tokenised
LONG, BLOCK = 2**19, 2**15  # in characters: a message over LONG is measured first, a BLOCK at a time


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    weights: list[float]  # each token's loss weight; 0 if it has no loss
    media: frozenset[int] = frozenset()  # the positions of media tokens; lost by slicing and adding
    responses: frozenset[int] = frozenset()  # the positions of all assistant turns; lost by slicing and adding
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
        """Split into (prompt, response) pairs. The last response may be empty."""
        edges = [0, 0] if 0 in self.responses else [0]
        for _, run in groupby(range(len(self)), key=self.responses.__contains__):
            edges.append(edges[-1] + len(list(run)))
        if len(edges) % 2 == 0:
            edges.append(edges[-1])
        return [(self[edges[i] : edges[i + 1]], self[edges[i + 1] : edges[i + 2]]) for i in range(0, len(edges) - 1, 2)]


def fit(rows: list[Tokens], limit: int, strategy: str) -> list[Tokens]:
    """Truncate one row, or both rows of a pair so that they keep the same prompt. Media tokens are never cut."""
    if strategy == "delete":
        raise Unfit(f"it is longer than --max_length {limit}")
    room = text_room(rows, limit)
    positions = [[position for position in range(len(row)) if position not in row.media] for row in rows]
    texts = list(map(_text_at, rows, positions))
    kept = [sorted({*text.ids, *row.media}) for row, text in zip(rows, _cut(texts, room, strategy), strict=True)]
    return [
        Tokens([row.ids[position] for position in own], [row.weights[position] for position in own])
        for row, own in zip(rows, kept, strict=True)
    ]


def _text_at(row: Tokens, positions: list[int]) -> Tokens:
    """Return the tokens at these positions, with the positions as ids, so that truncating them shows what to keep."""
    responses = frozenset(index for index, position in enumerate(positions) if position in row.responses)
    return Tokens(positions, [row.weights[position] for position in positions], responses=responses)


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
    """Truncate by LLaMA-Factory's rule, a round at a time: a side under half the room is kept, or else both are cut.

    If the first response has no loss, the last round is fitted first, and then as many whole rounds before it as fit.
    """
    rounds = [row.rounds() for row in rows]
    kept = [row[:0] for row in rows]
    numbers = range(max(map(len, rounds)))
    backwards = not any(rounds[0][0][1].weights)
    for number in reversed(numbers) if backwards else numbers:
        room = limit - max(map(len, kept))
        parts = {side: each[number] for side, each in enumerate(rounds) if number < len(each)}
        prompt, response = (max(map(len, sides)) for sides in zip(*parts.values(), strict=True))
        if backwards and number != numbers[-1] and prompt + response > room:
            break
        if 2 * response >= room:
            response = min(response, room - prompt if 2 * prompt < room else room * response // (prompt + response))
        for side, (source, target) in parts.items():
            kept[side] += source[: room - response] + target[:response]
    return kept


def within_limit(row: Row, max_length: int, strategy: str, count_tokens: Callable[[str], int]) -> Row:
    """Cut the middle out of a huge message, since a tokenizer takes hundreds of bytes of memory for each character.

    What remains is still too long at both ends, so it is deleted or truncated just as the whole would be.
    """

    def blocks_needed(blocks: list[str]) -> int:
        """Count the leading blocks that hold more than `max_length` tokens, plus one to spare."""
        blocks = blocks[: MAX_CHARACTERS // BLOCK]
        totals = accumulate(map(count_tokens, blocks))
        return next((number for number, total in enumerate(totals, 2) if total > max_length), len(blocks))

    def shortened(message: Message) -> Message:
        text = message["content"]
        if len(text) <= LONG or message["role"] == "tool_call":
            return message
        blocks = [text[start : start + BLOCK] for start in range(0, len(text), BLOCK)]
        head, tail = blocks_needed(blocks), blocks_needed(blocks[::-1])
        return message | {"content": "".join(blocks[:head] + blocks[max(head, len(blocks) - tail) :])}

    def is_huge(row: Row) -> bool:
        sides = (row.messages, row.rejected or [])
        return any(sum(len(message["content"]) for message in side) > MAX_CHARACTERS for side in sides)

    if strategy != "split" and not (strategy == "delete" and is_huge(row)):
        rejected = row.rejected and list(map(shortened, row.rejected))
        row = replace(row, messages=list(map(shortened, row.messages)), rejected=rejected)
    if is_huge(row):
        raise Unfit(f"it has over {MAX_CHARACTERS:,} characters, the most that are tokenised at once")
    return row
