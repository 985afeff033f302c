import random
from statistics import fmean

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
        before, after = ([token_count(own, SHARED) for own in deal] for deal in (ranks, dealt))
        assert max(after) <= max(before)
        if groups >= 4 and size == 8:
            assert max(after) <= 1.05 * fmean(after)


def test_one_long_row_is_matched_by_many_short_ones():
    ranks = [[UnitSize(100 * rank + index, 1, (99,)) for index in range(16)] for rank in range(2)]
    ranks[0][0] = UnitSize(0, 1, (2499,))
    assert list(map(len, balance(ranks, SHARED))) == [4, 28]


def test_a_group_is_split_only_if_that_saves_more_than_its_prompt():
    def loads(prompt):
        ranks = [[UnitSize(0, prompt, (300,))] * 8, [UnitSize(1, prompt, (10,))] * 8]
        return [token_count([ranks[rank][index] for rank, index in own], SHARED) for own in balance(ranks, SHARED)]

    assert loads(50) == [50 + 1200 + 130, 50 + 1200] and loads(900) == [900 + 2400, 900 + 80]


def test_a_lopsided_step_is_evened_and_an_even_one_is_left():
    def rows(*lengths):
        return [UnitSize(length, 1, (length,)) for length in lengths]

    ranks = [rows(900, 800, 700, 600), rows(10, 20, 30, 40)]
    loads = [sum(ranks[rank][index].tokens for rank, index in own) for own in balance(ranks, SHARED)]
    assert max(loads) < 1.03 * min(loads)
    assert balance([rows(100, 200), rows(150, 151)], SHARED) == [[(0, 0), (0, 1)], [(1, 0), (1, 1)]]
