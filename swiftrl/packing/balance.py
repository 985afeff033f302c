"""Evening out the ranks' tokens in a step, by swapping whole groups. Each rank keeps its number of examples."""

from collections.abc import Sequence
from dataclasses import dataclass

from swiftrl.packing.cuts import Shape, token_count
from swiftrl.packing.hooks import ForwardMode

EVEN_ENOUGH = 0.04  # a gap between two ranks, as a share of the heavier one's tokens

Place = tuple[int, int]  # a rank, and an index in its examples


@dataclass(frozen=True)
class Block:
    places: tuple[Place, ...]
    tokens: int


def balanced(ranks: Sequence[Sequence[Shape]], packing: ForwardMode) -> list[list[Place]]:
    """What each rank should train on."""
    hands = [_blocks(rank, shapes, packing) for rank, shapes in enumerate(ranks)]
    while True:
        heaviest, *others = sorted(hands, key=lambda hand: -_tokens(hand))
        if not any(_swap(heaviest, other) for other in reversed(others)):
            return [sorted(place for block in hand for place in block.places) for hand in hands]


def _blocks(rank: int, shapes: Sequence[Shape], packing: ForwardMode) -> list[Block]:
    groups: dict[object, list[int]] = {}
    for index, shape in enumerate(shapes):
        groups.setdefault((shape.group,) if shape.prompt and packing.share_prefix else index, []).append(index)
    return [
        Block(tuple((rank, index) for index in members), token_count([shapes[index] for index in members], packing))
        for members in groups.values()
    ]


def _tokens(hand: list[Block]) -> int:
    return sum(block.tokens for block in hand)


def _swap(heavy: list[Block], light: list[Block]) -> bool:
    """Make the one swap that lowers the heavier of the two most, if it is worth making."""
    gap = _tokens(heavy) - _tokens(light)
    gains = (
        (min(moved := given.tokens - taken.tokens, gap - moved), here, there)
        for here, given in enumerate(heavy)
        for there, taken in enumerate(light)
        if len(given.places) == len(taken.places)
    )
    gain, here, there = max(gains, default=(0, 0, 0))
    if gain <= 0 or gap <= EVEN_ENOUGH * _tokens(heavy):
        return False
    heavy[here], light[there] = light[there], heavy[here]
    return True
