"""Putting rows together in packs, for --packing."""

from bisect import bisect_left, insort


def fill_bins(sizes: list[int], capacity: int) -> list[list[int]]:
    """Pack indices by best-fit decreasing. An item that is larger than a bin gets a bin to itself."""
    bins: list[list[int]] = []
    rooms: list[int] = []  # the distinct amounts of free space, sorted
    with_room: dict[int, list[list[int]]] = {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        position = bisect_left(rooms, sizes[index])
        if position == len(rooms):
            bins.append([])
            room, members = capacity, bins[-1]
        else:
            room = rooms[position]
            members = with_room[room].pop()
            if not with_room[room]:
                del rooms[position], with_room[room]
        members.append(index)
        if (room := room - sizes[index]) not in with_room:
            insort(rooms, room)
        with_room.setdefault(room, []).append(members)
    return bins


def fill_in_order(sizes: list[int], capacity: int) -> list[list[int]]:
    bins: list[list[int]] = []
    room = -1
    for index, size in enumerate(sizes):
        if size > room:
            bins.append([])
            room = capacity
        bins[-1].append(index)
        room -= size
    return bins


FILL = {"binpack": fill_bins, "sequential": fill_in_order}  # by --packing_strategy
