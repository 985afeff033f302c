"""What ranks do together. With one process, each of these is trivial."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist


def several() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def highest(value: int) -> int:
    if not several():
        return value
    values = torch.tensor([value], device="cpu" if dist.get_backend() == "gloo" else "cuda")
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return int(values)


def on_any_rank(true_here: bool) -> bool:
    return bool(highest(int(true_here)))


def meet() -> None:
    """Wait for the other ranks."""
    on_any_rank(False)


def announce_forward() -> None:
    """Sharded weights need every rank in every pass. Call this before each, and `keep_company` after the last."""
    on_any_rank(True)


def run_dummy_forwards(idle_pass: Callable[[], Any]) -> list[Any]:
    """Make an idle pass for each further one that another rank announces."""
    results = []
    while on_any_rank(False):
        results.append(idle_pass())
    return results


def redistribute(mine: Sequence[Any], hands: Sequence[Sequence[tuple[int, int]]]) -> list[Any]:
    """Each hand lists what a rank is to hold, as (present rank, index there). Only what moves is sent."""
    me = dist.get_rank()
    held = {(me, index): item for index, item in enumerate(mine)}
    for giver in sorted({rank for taker, hand in enumerate(hands) for rank, _ in hand if rank != taker}):
        parcels = [
            {place: held[place] for place in hand if place[0] == giver == me != taker}
            for taker, hand in enumerate(hands)
        ]
        received: list[Any] = [None]
        dist.scatter_object_list(received, parcels if giver == me else None, src=giver)
        held |= received[0]
    return [held[place] for place in hands[me]]
