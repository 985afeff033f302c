import random

import pytest

from swiftrl.packing.cuts import Shape, cut, grouped_order, token_count
from swiftrl.packing.hooks import PADDED, ForwardMode

SHARED = ForwardMode(True, True)


def group(number, prompt, replies, live=True):
    return [Shape(number, prompt, (reply,), live=live) for reply in replies]


def sizes(pieces):
    return [piece.stop - piece.start for piece in pieces]


@pytest.mark.parametrize("packing", [SHARED, ForwardMode(True), PADDED])
def test_random_steps(packing):
    for seed in range(300):
        rng = random.Random(seed)
        size, count, batch_size = rng.choice([1, 2, 8]), rng.randint(1, 5), rng.randint(1, 6)
        ranks = []
        for _ in range(rng.randint(1, 3)):
            shapes = []
            for number in range(count):
                shapes += group(number, rng.randint(1, 99), rng.choices(range(1, 50), k=size), rng.random() < 0.7)
            rng.shuffle(shapes)
            order = grouped_order(shapes)
            assert sorted(order) == list(range(len(shapes)))
            ranks.append([shapes[index] for index in order])
        limit = rng.choice([None, 40, 300])
        pieces = cut(ranks, packing, batch_size, limit)

        assert [piece.start for piece in pieces] == [0] + [piece.stop for piece in pieces[:-1]]
        assert min(sizes(pieces)) > 0
        padded = batch_size * max(shape.longest_row for shapes in ranks for shape in shapes)
        for shapes in ranks:
            assert not any(shape.live for shape in shapes[pieces[-1].stop :])
            for piece in pieces:
                if limit is None and not packing.packed:
                    assert len(shapes[piece]) <= batch_size
                else:
                    assert len(shapes[piece]) == 1 or token_count(shapes[piece], packing) <= (limit or padded)


def test_groups_stay_whole_when_they_fit():
    shapes = group(0, 100, [10] * 4) + group(1, 100, [10] * 4) + group(2, 100, [10] * 4)
    assert sizes(cut([shapes], SHARED, 1, 400)) == [8, 4]


def test_a_group_too_large_is_split_and_each_part_counts_the_prompt():
    assert sizes(cut([group(0, 100, [100] * 8)], SHARED, 2, None)) == [3, 3, 2]


@pytest.mark.parametrize(("batch_size", "size"), [(7, 8), (6, 4), (12, 8)])
def test_groups_with_short_prompts_take_no_more_passes_than_the_batch_size_would(batch_size, size):
    shapes = [shape for number in range(8 * batch_size // size) for shape in group(number, 10, [200] * size)]
    assert len(cut([shapes], SHARED, batch_size, None)) == 8


def test_whole_groups_cost_passes_only_where_they_save_tokens():
    for seed in range(200):
        rng = random.Random(seed)
        size, prompt = rng.choice([2, 4, 8]), rng.choice([5, 50, 500])
        groups = [group(number, prompt, rng.choices(range(1, 200), k=size)) for number in range(rng.randint(1, 9))]
        shapes = [shape for members in groups for shape in members]
        budget = max(token_count(members, SHARED) for members in groups) + rng.randint(0, 900)
        computed = sum(token_count(shapes[piece], SHARED) for piece in cut([shapes], SHARED, 1, budget))
        assert computed <= 1.05 * token_count(shapes, SHARED)


def test_token_counts():
    pairs = [Shape(0, 10, (3, 5)), Shape(1, 20, (1, 2))]
    assert [token_count(pairs, packing) for packing in (SHARED, ForwardMode(True), PADDED)] == [41, 71, 100]
