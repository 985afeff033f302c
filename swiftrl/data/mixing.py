"""Drawing rows from several data sets at random, for --interleave_prob."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import TypeVar

from swiftrl.options.options import Options

Item = TypeVar("Item")


def interleaved(sets: Sequence[Callable[[], Iterable[Item]]], options: Options) -> Iterator[tuple[int, Item]]:
    """Yield the index of a set, drawn by --interleave_prob, and that set's next item.

    It ends with the last item of the first set to run out. With `all_exhausted`, such a set starts again, and it ends
    when every set has run out once.
    """
    rng, weights = random.Random(options.data_seed), list(accumulate(options.interleave_prob))
    iterators = [iter(items()) for items in sets]
    upcoming = {index: item for index, iterator in enumerate(iterators) for item in _first(iterator)}
    unfinished = set(upcoming)
    while unfinished:
        (index,) = rng.choices(range(len(sets)), cum_weights=weights)
        if index not in upcoming:  # all its rows were skipped
            continue
        yield index, upcoming[index]
        if not (following := _first(iterators[index])):
            if options.stopping_strategy == "first_exhausted":
                return
            unfinished.discard(index)
            iterators[index] = iter(sets[index]())
            following = _first(iterators[index])
        (upcoming[index],) = following


def _first(iterator: Iterator[Item]) -> list[Item]:
    return list(islice(iterator, 1))
