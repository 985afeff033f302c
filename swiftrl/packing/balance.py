"""Evening out the ranks' tokens in a step, by swapping whole groups. Each rank keeps its number of units."""

from collections.abc import Sequence
from dataclasses import dataclass

from swiftrl.distributed.mesh import Origin
from swiftrl.packing.micro_batches import UnitSize, token_count
from swiftrl.packing.mode import ForwardMode

EVEN_ENOUGH = 0.04  # a gap between two ranks, as a share of the busier one's tokens


@dataclass(frozen=True)
class Group:
    """Units that share a prompt, and so move together."""

    origins: tuple[Origin, ...]
    tokens: int


def balance(per_rank: Sequence[Sequence[UnitSize]], mode: ForwardMode) -> list[list[Origin]]:
    """For each rank, the units that it should train on."""
    loads = [_groups(rank, sizes, mode) for rank, sizes in enumerate(per_rank)]
    while True:
        busiest, *others = sorted(loads, key=lambda load: -_tokens(load))
        if not any(_swap(busiest, other) for other in reversed(others)):
            return [sorted(origin for group in load for origin in group.origins) for load in loads]


def _groups(rank: int, sizes: Sequence[UnitSize], mode: ForwardMode) -> list[Group]:
    members: dict[object, list[int]] = {}
    for index, size in enumerate(sizes):
        members.setdefault((size.group,) if size.prompt and mode.share_prefix else index, []).append(index)
    return [
        Group(tuple((rank, index) for index in indices), token_count([sizes[index] for index in indices], mode))
        for indices in members.values()
    ]


def _tokens(load: list[Group]) -> int:
    return sum(group.tokens for group in load)


def _swap(heavy: list[Group], light: list[Group]) -> bool:
    """Make the one swap that lowers the heavier of the two loads most. False if none is worth making."""
    gap = _tokens(heavy) - _tokens(light)
    if gap <= EVEN_ENOUGH * _tokens(heavy):
        return False
    gains = (
        (min(moved := given.tokens - taken.tokens, gap - moved), here, there)
        for here, given in enumerate(heavy)
        for there, taken in enumerate(light)
        if len(given.origins) == len(taken.origins)
    )
    gain, here, there = max(gains, default=(0, 0, 0))
    if gain <= 0:
        return False
    heavy[here], light[there] = light[there], heavy[here]
    return True
