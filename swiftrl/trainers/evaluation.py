"""Dealing the held-out rows to the ranks, so that each row counts once at any batch size and number of ranks.

Ranks must run equally many rows. The few that are left over are run by every rank, and weigh that much less.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from accelerate.utils import gather_object
from torch.utils.data import DataLoader

from swiftrl.data.encode import Example
from swiftrl.options.options import Options
from swiftrl.runs.signals import ignore_sigterm
from swiftrl.trainers.loading import Collator, Load


def held_out_loader(rows: Any, load: Load, batch_size: int, rank: int, options: Options) -> DataLoader[Any]:
    """Each rank's batch is a run of neighbouring rows. The last rank also loads those that are left over."""
    world, batches = options.world_size, []
    for first in range(0, len(rows), batch_size * world):
        end = min(len(rows), first + batch_size * world)
        share = (end - first) // world
        batches.append(list(range(first + rank * share, end if rank == world - 1 else first + (rank + 1) * share)))
    workers, on_start = options.dataloader_num_workers, partial(ignore_sigterm, None)
    return DataLoader(
        rows, batch_sampler=batches, collate_fn=Collator(load), num_workers=workers, worker_init_fn=on_start
    )


def evened_out(rows: list[Example], batch_size: int) -> Iterator[tuple[list[Example], bool]]:
    """Batches that are equally long on all ranks, and whether every rank has that very batch."""
    share = min(gather_object([len(rows)]))
    if share:
        yield rows[:share], False
    left_over = gather_object(rows[share:])
    for first in range(0, len(left_over), batch_size):
        yield left_over[first : first + batch_size], True
