"""Which rows each step has: the order that transformers, accelerate and TRL's GRPO would give, a step at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from typing import Generic, TypeVar

import datasets
import torch
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from torch.utils.data import BatchSampler, IterableDataset
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import LengthGroupedSampler

from swiftrl.data.encode import Example
from swiftrl.distributed.mesh import Mesh
from swiftrl.options.options import Options
from swiftrl.seeds import seeded

Row = TypeVar("Row")  # an index, a stored row or a loaded one
Other = TypeVar("Other")


@dataclass(frozen=True)
class Step(Generic[Row]):
    """This rank's rows for one optimizer step."""

    # The user's micro-batches. For a method with rollouts, each entry has the prompts of the whole rollout that its
    # micro-batch belongs to, one for each of this rank's completions.
    micro_batches: list[list[Row]]
    # With --async_generate, the prompts of the rollout after that one; none at the end of an epoch.
    next_prompts: list[list[Row]] = field(default_factory=list)

    @property
    def rows(self) -> list[Row]:
        return list(chain(*self.micro_batches, *self.next_prompts))

    def map(self, expand: Callable[[Row], list[Other]]) -> "Step[Other]":
        """Replace each row by those that `expand` gives for it."""
        parts = (self.micro_batches, self.next_prompts)
        return Step(*([list(chain(*map(expand, batch))) for batch in batches] for batches in parts))


class StepSampler(TrainerCallback):
    """The steps of an epoch, as indices. The order follows from the seed and the epoch, so a resume repeats it."""

    def __init__(self, rows: datasets.Dataset, options: Options, mesh: Mesh) -> None:
        self.rows = rows
        self.options = options
        self.mesh = mesh
        self.epoch = 0

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.epoch = int(state.epoch or 0)

    def __len__(self) -> int:
        options = self.options
        if options.has_rewards:
            rollouts = len(self.rows) // (options.generation_batch_size // options.num_generations)
            micro_batches = rollouts * options.steps_per_generation * options.num_iterations
        else:
            micro_batches = len(self._micro_batches(range(len(self.rows))))
        return math.ceil(micro_batches / options.gradient_accumulation_steps)

    def __iter__(self) -> Iterator[Step[int]]:
        if self.options.has_rewards:
            yield from _rollout_steps(self._prompt_order(), self.options, self.mesh)
        else:
            yield from map(
                Step, chunks(self._micro_batches(self._row_order()), self.options.gradient_accumulation_steps)
            )

    def _micro_batches(self, order: Iterable[int]) -> BatchSampler:
        """With several ranks, an epoch's last micro-batches are filled up with its first rows."""
        batches = BatchSampler(order, self.options.per_device_train_batch_size, self.options.dataloader_drop_last)
        return BatchSamplerShard(batches, self.mesh.size, self.mesh.rank) if self.mesh.size > 1 else batches

    def _row_order(self) -> Iterable[int]:
        options, count = self.options, len(self.rows)
        if options.group_by_length:
            generator = torch.Generator().manual_seed(seeded((options.seed, self.epoch)).getrandbits(32))
            torch.empty((), dtype=torch.int64).random_(generator=generator)  # as a stock loader does, for its workers
            size = options.per_device_train_batch_size * options.gradient_accumulation_steps
            lengths = [len(ids) for ids in self.rows["input_ids"]]
            return list(LengthGroupedSampler(size, lengths=lengths, generator=generator))
        if not options.train_dataloader_shuffle:
            return range(count)
        return torch.randperm(count, generator=torch.Generator().manual_seed(options.data_seed + self.epoch)).tolist()

    def _prompt_order(self) -> Iterable[int]:
        options, count = self.options, len(self.rows)
        if not (options.dataset_shuffle and options.train_dataloader_shuffle):
            return range(count)
        generator = torch.Generator().manual_seed(options.seed)
        for _ in range(self.epoch):  # one generator shuffles all epochs in turn
            torch.randperm(count, generator=generator)
        return torch.randperm(count, generator=generator).tolist()


class StreamedSteps(IterableDataset[Step[Example]], TrainerCallback):
    """The steps of --streaming. Every rank reads the whole stream, and keeps its share."""

    def __init__(self, rows: datasets.IterableDataset, options: Options, mesh: Mesh) -> None:
        self.rows = rows
        self.options = options
        self.mesh = mesh
        self._epochs_begun = 0

    def on_epoch_begin(self, *args: object, **kwargs: object) -> None:
        self.rows.set_epoch(self._epochs_begun)
        self._epochs_begun += 1

    def __iter__(self) -> Iterator[Step[Example]]:
        options, mesh, rows = self.options, self.mesh, iter(self.rows)
        if options.has_rewards:
            return _rollout_steps(rows, options, mesh)
        size, drop_last = options.per_device_train_batch_size, options.dataloader_drop_last
        if mesh.size > 1:
            rows = IterableDatasetShard(rows, size, drop_last, mesh.size, mesh.rank)
        micro_batches = (batch for batch in chunks(rows, size) if len(batch) == size or not drop_last)
        return map(Step, chunks(micro_batches, options.gradient_accumulation_steps))


def _rollout_steps(prompts: Iterable[Row], options: Options, mesh: Mesh) -> Iterator[Step[Row]]:
    """Prompts that do not fill an epoch's last rollout are left out."""
    count = options.generation_batch_size // options.num_generations
    share = options.generation_batch_size // mesh.size
    rollouts = (
        [prompt for prompt in chunk for _ in range(options.num_generations)][mesh.rank * share :][:share]
        for chunk in chunks(prompts, count)
        if len(chunk) == count
    )
    with_next = pairwise(chain(rollouts, [[]])) if options.async_generate else ((rollout, []) for rollout in rollouts)
    micro_steps = (pair for pair in with_next for _ in range(options.steps_per_generation * options.num_iterations))
    for pairs in chunks(micro_steps, options.gradient_accumulation_steps):
        yield Step([own for own, _ in pairs], [following for _, following in pairs])


def chunks(items: Iterable[Row], size: int) -> Iterator[list[Row]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk
