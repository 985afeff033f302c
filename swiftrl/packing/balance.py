"""Evening out the ranks' tokens in a step. Ranks move and swap whole groups, and split one only as a last resort."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from swiftrl.distributed.mesh import Origin
from swiftrl.packing.micro_batches import UnitSize, token_count
from swiftrl.packing.mode import ForwardMode

EVEN_ENOUGH = 0.04  # a gap between two ranks, as a share of the busier one's tokens

by_tokens = attrgetter("tokens")


@dataclass(frozen=True)
class Group:
    """Units that share a prompt."""

    prompt: int  # tokens
    completions: dict[Origin, int]  # each unit's tokens after the prompt
    tokens: int

    @classmethod
    def of(cls, prompt: int, completions: dict[Origin, int]) -> "Group":
        return cls(prompt, completions, prompt + sum(completions.values()) if completions else 0)


NOTHING = Group.of(0, {})


@dataclass
class Load:
    """The groups of one rank."""

    groups: list[Group]
    tokens: int

    def exchange(self, given: Group, taken: Group) -> None:
        self.groups = [group for group in (*self.groups, taken) if group is not given and group.completions]
        self.tokens += taken.tokens - given.tokens


def balance(per_rank: Sequence[Sequence[UnitSize]], mode: ForwardMode) -> list[list[Origin]]:
    """For each rank, the units that it should train on."""
    loads = [_load(rank, sizes, mode) for rank, sizes in enumerate(per_rank)]

    def relieve_busiest(change: Callable[[Load, Load], bool]) -> bool:
        *others, busiest = sorted(loads, key=by_tokens)
        return any(change(busiest, other) for other in others if other.tokens < (1 - EVEN_ENOUGH) * busiest.tokens)

    while relieve_busiest(_swap) or relieve_busiest(_split_group):
        pass
    return [sorted(origin for group in load.groups for origin in group.completions) for load in loads]


def _load(rank: int, sizes: Sequence[UnitSize], mode: ForwardMode) -> Load:
    members: dict[object, list[int]] = {}
    for index, size in enumerate(sizes):
        is_shared = size.prompt and mode.share_prefix and size.has_outputs
        members.setdefault((size.group,) if is_shared else index, []).append(index)
    groups = []
    for indices in members.values():
        prompt = sizes[indices[0]].prompt if indices[1:] else 0
        groups.append(Group.of(prompt, {(rank, i): token_count([sizes[i]], mode) - prompt for i in indices}))
    return Load(groups, sum(map(by_tokens, groups)))


def _swap(heavy: Load, light: Load) -> bool:
    """Make the move or swap that lowers the heavier of the two loads most. False if none does."""
    gap, offers = heavy.tokens - light.tokens, sorted([NOTHING, *light.groups], key=by_tokens)
    best_gain, best_pair = 0, (NOTHING, NOTHING)
    for given in heavy.groups:
        ideal = bisect_left(offers, given.tokens - gap / 2, key=by_tokens)
        for taken in offers[max(0, ideal - 1) : ideal + 1]:
            moved = given.tokens - taken.tokens
            if (gain := min(moved, gap - moved)) > best_gain:
                best_gain, best_pair = gain, (given, taken)
    if best_gain:
        heavy.exchange(*best_pair)
        light.exchange(*reversed(best_pair))
    return bool(best_gain)


def _split_group(heavy: Load, light: Load) -> bool:
    """Swap part of a group for another group or for nothing, if that gains more tokens than the repeated prompt."""
    gap, best_gain, best = heavy.tokens - light.tokens, 0, None
    for group in (group for group in heavy.groups if len(group.completions) > 1):
        for taken in (NOTHING, *(other for other in light.groups if other.tokens < group.tokens)):
            part = _part_of(group, taken.tokens + (gap - group.prompt) // 2)
            moved = part.tokens - part.prompt - taken.tokens
            if (gain := min(moved, gap - moved - group.prompt) - group.prompt) > best_gain:
                best_gain, best = gain, (group, part, taken)
    if best:
        group, part, taken = best
        kept = {origin: tokens for origin, tokens in group.completions.items() if origin not in part.completions}
        heavy.exchange(group, Group.of(group.prompt, kept))
        heavy.exchange(NOTHING, taken)
        light.exchange(taken, part)
    return bool(best)


def _part_of(group: Group, room: int) -> Group:
    """Those of its units whose completions fill `room` tokens, taken from the longest down."""
    completions = {}
    for origin, tokens in sorted(group.completions.items(), key=lambda item: -item[1]):
        if tokens <= room:
            completions[origin], room = tokens, room - tokens
    return Group.of(group.prompt, completions)
