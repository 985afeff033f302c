"""Calls that every rank of the run must make together. With one process, each returns at once."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

Result = TypeVar("Result")


def is_distributed() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def all_reduce_max(value: int) -> int:
    if not is_distributed():
        return value
    values = torch.tensor([value], device="cpu" if dist.get_backend() == "gloo" else "cuda")
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return int(values)


def on_any_rank(true_here: bool) -> bool:
    return bool(all_reduce_max(int(true_here)))


def barrier() -> None:
    on_any_rank(False)


def announce_forward() -> None:
    """Call this before a forward pass that needs every rank, where the ranks may have unequal numbers of those.

    A rank that has run its last one calls `run_dummy_forwards`.
    """
    on_any_rank(True)


def run_dummy_forwards(dummy_forward: Callable[[], Result]) -> list[Result]:
    """Run one for each further forward pass that another rank announces."""
    results = []
    while on_any_rank(False):
        results.append(dummy_forward())
    return results
