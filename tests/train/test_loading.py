"""What the loaders deliver, and how many rows they read to do it."""

import random
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import datasets
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from trl.trainer.utils import RepeatSampler, repeat_iterable_dataset

from swiftrl.data.loaded import without_media
from swiftrl.distributed.mesh import Mesh
from swiftrl.train.loading import TrainingLoader, evaluation_loader
from tests import tiny
from tests.running import argv, assert_same_steps, build, recorded


@pytest.fixture
def words(model_folder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(32))
    return lambda method, flags: argv(method, model_folder(), data, f"--max_steps 2 {flags}")


def random_run(rng, has_rewards):
    """A number of rows, a rank, and the options that the loaders read."""
    world, size, group = rng.randint(1, 3), rng.randint(1, 4), rng.choice([1, 2, 4])
    steps_per_generation, shuffle = group * rng.randint(1, 2), rng.random() < 0.7
    options = SimpleNamespace(
        has_rewards=has_rewards, streaming=rng.random() < 0.3, per_device_train_batch_size=size, num_generations=group,
        gradient_accumulation_steps=rng.randint(1, 5), steps_per_generation=steps_per_generation, group_by_length=False,
        generation_batch_size=world * size * steps_per_generation, num_iterations=rng.randint(1, 2), seed=3,
        train_dataloader_shuffle=shuffle, dataset_shuffle=shuffle, dataloader_drop_last=rng.random() < 0.3,
        data_seed=7, async_generate=True, dataloader_num_workers=0, dataloader_prefetch_factor=None,
    )  # fmt: skip
    return rng.randint(24, 40), Mesh(rng.randrange(world), world), options


def numbered(count, streaming):
    rows = datasets.Dataset.from_dict({"number": range(count)})
    return rows.to_iterable_dataset() if streaming else rows


def numbers(batches):
    return [[row["number"] for row in batch] for batch in batches]


def loaded_epoch(loader):
    return list(iter(partial(loader.next_step, iter(loader.steps)), None))


def stock_loader(rows, options, mesh):
    """As transformers' Trainer builds it for SFT, and as TRL's builds it for GRPO."""
    size, settings = options.per_device_train_batch_size, {}
    if options.has_rewards:
        size *= options.steps_per_generation
        repeats = options.num_generations, options.generation_batch_size // options.num_generations
        repeats += (options.steps_per_generation * options.num_iterations,)
        if options.streaming:
            rows = repeat_iterable_dataset(rows, *repeats)
        else:
            settings = {"sampler": RepeatSampler(rows, *repeats, options.dataset_shuffle, options.seed)}
    else:
        shuffle = options.train_dataloader_shuffle and not options.streaming
        settings = {"shuffle": shuffle, "drop_last": options.dataloader_drop_last}
    return prepare_data_loader(
        DataLoader(rows, size, collate_fn=list, **settings), torch.device("cpu"), mesh.size, mesh.rank,
        dispatch_batches=False, use_seedable_sampler=True, data_seed=options.data_seed,
    )  # fmt: skip


@pytest.mark.parametrize("has_rewards", [False, True])
def test_steps_have_the_micro_batches_of_the_stock_loaders(has_rewards):
    for seed in range(40):
        count, mesh, options = random_run(random.Random(seed), has_rewards)
        ours = TrainingLoader(numbered(count, options.streaming), without_media, options, mesh)
        theirs = stock_loader(numbered(count, options.streaming), options, mesh)
        for epoch in range(2):
            ours.order.on_epoch_begin(None, SimpleNamespace(epoch=epoch), None)
            theirs.set_epoch(epoch)
            steps, expected, accumulation = loaded_epoch(ours), numbers(theirs), options.gradient_accumulation_steps
            assert [numbers(step.micro_batches) for step in steps] == [
                expected[start : start + accumulation] for start in range(0, len(expected), accumulation)
            ], seed
            assert options.streaming or len(ours.steps) == len(steps)
            if has_rewards:  # each micro-batch also knows the next rollout's prompts, but not past the epoch's end
                period = options.steps_per_generation * options.num_iterations
                following = [batch for step in steps for batch in numbers(step.next_prompts)]
                assert following == expected[period:] + [[]] * period


def test_workers_load_a_few_micro_batches_ahead_however_large_a_step_is(tmp_path):
    _, _, options = random_run(random.Random(0), has_rewards=False)
    vars(options).update(
        streaming=False, per_device_train_batch_size=1, gradient_accumulation_steps=16, dataloader_num_workers=2,
        dataloader_persistent_workers=True, group_by_length=True,
    )  # fmt: skip

    def load(rows):
        (tmp_path / f"{rows[0]['number']}.loaded").touch()
        return rows

    rows = numbered(80, False).add_column("input_ids", [[1] * (1 + number % 7) for number in range(80)])
    loader = TrainingLoader(rows, load, options, Mesh())
    epoch = iter(loader.steps)
    first = loader.next_step(epoch)
    rest = list(iter(partial(next, epoch), None))
    assert len(first.rows) == 16 and len(rest) == 3  # the workers have begun on the second step, and on no other
    assert len(list(tmp_path.glob("*.loaded"))) <= 16 + 2 * 2

    # A later epoch has the same order in a run that starts there.
    resumed = TrainingLoader(rows, load, options, Mesh())
    for each in (loader, resumed):
        each.order.on_epoch_begin(None, SimpleNamespace(epoch=1), None)
    assert loaded_epoch(loader) == loaded_epoch(resumed)


def test_each_held_out_row_goes_to_one_rank():
    for seed in range(30):
        rng = random.Random(seed)
        rows, world = numbered(rng.randint(1, 20), False), rng.randint(1, 4)
        options = SimpleNamespace(
            per_device_eval_batch_size=rng.randint(1, 5), has_rewards=False, dataloader_num_workers=0
        )
        loaders = [
            evaluation_loader(rows, {"rows": len(rows)}, without_media, options, Mesh(rank, world))[0]
            for rank in range(world)
        ]
        steps = [step.rows for batch in zip(*loaders, strict=True) for step in batch]
        assert [row["number"] for step in steps for row in step] == list(range(len(rows)))
        assert max(map(len, steps)) <= options.per_device_eval_batch_size


@pytest.mark.parametrize("accumulation", [8, 32])
def test_a_grpo_step_is_one_item_and_a_rollout_reads_each_prompt_once(accumulation, words):
    trainer, read = build(words("grpo", f"--gradient_accumulation_steps {accumulation} --num_iterations 2")), Counter()
    get, epoch = datasets.Dataset.__getitem__, iter(trainer.get_train_dataloader())
    with patch.object(datasets.Dataset, "__getitem__", lambda rows, index: read.update([index]) or get(rows, index)):
        step, again = (trainer.loader.next_step(epoch) for _ in range(2))
    assert read == Counter(range(accumulation // 4)) and step == again
    assert len(step.micro_batches) == accumulation and trainer.args.gradient_accumulation_steps == 1
    assert len({id(row) for row in step.rows}) == accumulation // 4


def test_workers_and_a_single_prompt_give_the_same_steps(words, tmp_path):
    flags = f"--dataset {tmp_path / 'rows.jsonl#1'} --gradient_accumulation_steps 4"
    assert_same_steps(recorded(words("grpo", f"{flags} --dataloader_num_workers 2")), recorded(words("grpo", flags)))
