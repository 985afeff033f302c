"""What the loaders deliver, and how many rows they read to do it."""

from collections import Counter
from unittest.mock import patch

import datasets
import pytest
from trl.trainer.utils import repeat_iterable_dataset

from swiftrl.trainers.loading import repeat_stream
from tests import tiny
from tests.running import argv, assert_same_steps, build, recorded


@pytest.fixture
def words(model_folder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(32))
    return lambda method, flags: argv(method, model_folder(), data, f"--max_steps 2 {flags}")


@pytest.mark.parametrize("accumulation", [8, 32])
def test_a_grpo_step_reads_each_prompt_once(accumulation, words):
    trainer, read = build(words("grpo", f"--gradient_accumulation_steps {accumulation}")), Counter()
    get = datasets.Dataset.__getitem__
    with patch.object(datasets.Dataset, "__getitem__", lambda rows, index: read.update([index]) or get(rows, index)):
        batches = trainer.fetch(iter(trainer.get_train_dataloader()), accumulation - 1)  # the loader reads one ahead
    assert read == Counter(range(accumulation // 4))
    assert sum(map(len, batches)) == accumulation


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_nothing_searches_a_batch_for_tensors(method, words):
    loader = build(words(method, "--per_device_train_batch_size 4")).get_train_dataloader()
    batch = next(iter(loader))
    assert len(batch) == 4 and not isinstance(batch, list | tuple | dict) and not loader.pin_memory


def test_workers_and_a_single_prompt_give_the_same_steps(words, tmp_path):
    """With one prompt, each rollout looks like a repeat of the one before."""
    flags = f"--dataset {tmp_path / 'rows.jsonl#1'} --gradient_accumulation_steps 4"
    assert_same_steps(recorded(words("grpo", f"{flags} --dataloader_num_workers 2")), recorded(words("grpo", flags)))


def test_a_stream_repeats_as_trls_does_without_copying():
    stream = datasets.IterableDataset.from_generator(lambda: ({"prompt": [index]} for index in range(7)))
    ours = list(repeat_stream(stream, prompts=3, group_size=2, micro_steps=4))
    assert ours == list(repeat_iterable_dataset(stream, mini_repeat_count=2, batch_size=3, repeat_count=4))
    assert len({id(row["prompt"]) for row in ours}) == 6
