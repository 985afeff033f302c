"""Groups of ranks: those that share a step's rows between them, and those that run one micro-batch together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")
Origin = tuple[int, int]  # a rank, and an index in that rank's items


@dataclass(frozen=True)
class Mesh:
    """A group of ranks that this process is in. Every rank in it must call each method together with the others."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None  # None is all ranks

    @classmethod
    def of_all_ranks(cls) -> "Mesh":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    def gather(self, item: Item) -> list[Item]:
        """Each rank's item."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item, group=self.group)
            items[self.rank] = item  # not a copy, so that an image keeps its cached features
        return items

    def broadcast(self, item: Item) -> Item:
        """The first rank's item."""
        items = [item]
        if self.size > 1:
            dist.broadcast_object_list(items, group=self.group, group_src=0)
        return items[0] if self.rank else item

    def concatenate(self, items: Sequence[Item]) -> tuple[list[Item], slice]:
        """All ranks' items in the order of the ranks, and where this rank's are among them."""
        per_rank = self.gather(items)
        start = sum(map(len, per_rank[: self.rank]))
        return [item for own in per_rank for item in own], slice(start, start + len(items))

    def sum(self, values: Tensor) -> Tensor:
        """The sum over the ranks, which stays on the device."""
        if self.size > 1:
            values = values.clone()
            dist.all_reduce(values, group=self.group)
        return values

    def redistribute(self, items: Sequence[Item], wanted: Sequence[Sequence[Origin]]) -> list[Item]:
        """`wanted` lists for each rank the items that it is to hold. Only those that change rank are sent."""
        held = {(self.rank, index): item for index, item in enumerate(items)}
        senders = {sender for receiver, origins in enumerate(wanted) for sender, _ in origins if sender != receiver}
        for sender in sorted(senders):
            outgoing = None
            if sender == self.rank:
                outgoing = [
                    {origin: held[origin] for origin in origins if origin[0] == sender != receiver}
                    for receiver, origins in enumerate(wanted)
                ]
            received: list[object] = [None]
            dist.scatter_object_list(received, outgoing, group=self.group, group_src=sender)
            held |= cast(dict[Origin, Item], received[0])
        return [held[origin] for origin in wanted[self.rank]]


@dataclass(frozen=True)
class Meshes:
    """Ranks are numbered by data, then sequence, then tensor, so that those with the most traffic share a node."""

    data: Mesh  # one rank of each group that has other micro-batches
    model: Mesh  # the ranks that run each micro-batch together
    sequence: Mesh  # those of them that hold the same weights, and other tokens

    @classmethod
    def of_all_ranks(cls, sequence: int, tensor: int, timeout_seconds: float) -> "Meshes":
        world, together = Mesh.of_all_ranks(), sequence * tensor

        def mesh(key: Callable[[int], object]) -> Mesh:
            """The ranks whose key is this one's."""
            groups: dict[object, list[int]] = {}
            for rank in range(world.size):
                groups.setdefault(key(rank), []).append(rank)
            if len(groups) in (1, world.size):
                return world if len(groups) == 1 else Mesh()
            group, _ = dist.new_subgroups_by_enumeration(list(groups.values()), timedelta(seconds=timeout_seconds))
            assert isinstance(group, dist.ProcessGroup)
            return Mesh(group.rank(), group.size(), group)

        return cls(
            data=mesh(lambda rank: rank % together),
            model=mesh(lambda rank: rank // together),
            sequence=mesh(lambda rank: (rank // together, rank % tensor)),
        )
