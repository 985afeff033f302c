import random
from collections import Counter

from swiftrl.packing.balance import balance
from swiftrl.packing.micro_batches import UnitSize, token_count
from swiftrl.packing.mode import ForwardMode

SHARED = ForwardMode(True, True)


def test_random_steps():
    for seed in range(300):
        rng = random.Random(seed)
        size, groups, count = rng.choice([1, 2, 8]), rng.randint(1, 6), rng.randint(2, 4)
        ranks = [
            [
                UnitSize(rank * 100 + group, prompt, (rng.randint(1, 200),))
                for group, prompt in enumerate(rng.choices(range(1, 500), k=groups))
                for _ in range(size)
            ]
            for rank in range(count)
        ]
        wanted = balance(ranks, SHARED)
        dealt = [[ranks[rank][index] for rank, index in own] for own in wanted]

        assert sorted(place for own in wanted for place in own) == [
            (rank, index) for rank in range(count) for index in range(size * groups)
        ]
        assert all(list(Counter(size.group for size in own).values()) == [size] * groups for own in dealt)
        before, after = ([token_count(own, SHARED) for own in deal] for deal in (ranks, dealt))
        assert max(after) <= max(before)


def test_a_lopsided_step_is_evened_and_an_even_one_is_left():
    def rows(*lengths):
        return [UnitSize(length, 1, (length,)) for length in lengths]

    ranks = [rows(900, 800, 700, 600), rows(10, 20, 30, 40)]
    loads = [sum(ranks[rank][index].tokens for rank, index in own) for own in balance(ranks, SHARED)]
    assert max(loads) < 1.03 * min(loads)
    assert balance([rows(100, 200), rows(150, 151)], SHARED) == [[(0, 0), (0, 1)], [(1, 0), (1, 1)]]
