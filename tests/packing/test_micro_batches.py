import random

import pytest

from swiftrl.packing.micro_batches import UnitSize, batch_budget, grouped_order, split_micro_batches, token_count
from swiftrl.packing.mode import PADDED, ForwardMode

SHARED = ForwardMode(True, True)


def group(number, prompt, completions):
    return [UnitSize(number, prompt, (completion,)) for completion in completions]


def sizes(slices):
    return [part.stop - part.start for part in slices]


@pytest.mark.parametrize("mode", [SHARED, ForwardMode(True), PADDED])
def test_random_steps(mode):
    for seed in range(300):
        rng = random.Random(seed)
        size, count, batch_size = rng.choice([1, 2, 8]), rng.randint(1, 5), rng.randint(1, 6)
        units = []
        for number in range(count):
            units += group(number, rng.randint(1, 99), rng.choices(range(1, 50), k=size))
        rng.shuffle(units)
        order = grouped_order(units)
        assert sorted(order) == list(range(len(units)))
        units, limit = [units[index] for index in order], rng.choice([None, 40, 300])
        parts = [units[part] for part in split_micro_batches(units, mode, batch_size, limit)]

        assert all(parts) and [unit for part in parts for unit in part] == units
        for part in parts:
            assert len(part) <= batch_size if limit is None else len(part) == 1 or token_count(part, mode) <= limit


def test_groups_stay_whole_when_they_fit():
    units = group(0, 100, [10] * 4) + group(1, 100, [10] * 4) + group(2, 100, [10] * 4)
    assert sizes(split_micro_batches(units, SHARED, 1, 400)) == [8, 4]


def test_a_group_too_large_is_split_and_each_part_counts_the_prompt():
    assert sizes(split_micro_batches(group(0, 100, [100] * 8), SHARED, 1, 400)) == [3, 3, 2]


@pytest.mark.parametrize(("batch_size", "size"), [(7, 8), (6, 4), (12, 8)])
def test_groups_with_short_prompts_take_no_more_passes_than_the_batch_size_would(batch_size, size):
    units = [unit for number in range(8 * batch_size // size) for unit in group(number, 10, [200] * size)]
    assert len(split_micro_batches(units, SHARED, 1, batch_budget(units, batch_size))) == 8


def test_whole_groups_cost_passes_only_where_they_save_tokens():
    for seed in range(200):
        rng = random.Random(seed)
        size, prompt = rng.choice([2, 4, 8]), rng.choice([5, 50, 500])
        groups = [group(number, prompt, rng.choices(range(1, 200), k=size)) for number in range(rng.randint(1, 9))]
        units = [unit for members in groups for unit in members]
        budget = max(token_count(members, SHARED) for members in groups) + rng.randint(0, 900)
        computed = sum(token_count(units[part], SHARED) for part in split_micro_batches(units, SHARED, 1, budget))
        assert computed <= 1.05 * token_count(units, SHARED)


def test_token_counts():
    pairs = [UnitSize(0, 10, (3, 5)), UnitSize(1, 20, (1, 2))]
    assert [token_count(pairs, mode) for mode in (SHARED, ForwardMode(True), PADDED)] == [41, 71, 88]
