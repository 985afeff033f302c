"""The data loaders. One item from a loader is this rank's rows for one optimizer step.

The rows come in the order in which transformers, accelerate and TRL's GRPO would give them, micro-batch by micro-batch.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, pairwise
from typing import Generic, TypeVar

import datasets
import torch
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import seed_worker

from swiftrl.data.encode import Example
from swiftrl.data.loaded import LoadedRow, LoadRows
from swiftrl.distributed.mesh import Mesh
from swiftrl.options.options import Options
from swiftrl.runs.signals import ignore_sigterm

Row = TypeVar("Row")  # an index, a stored row or a loaded one


@dataclass(frozen=True)
class Step(Generic[Row]):
    # The user's micro-batches. For a method with rollouts, each entry has the prompts of the whole rollout that its
    # micro-batch belongs to, one for each of this rank's completions.
    micro_batches: list[list[Row]]
    # With --async_generate, the prompts of the rollout after that one; none at the end of an epoch.
    next_prompts: list[list[Row]] = field(default_factory=list)

    @property
    def rows(self) -> list[Row]:
        return list(chain(*self.micro_batches, *self.next_prompts))


def load_step(load: LoadRows, step: Step[Example]) -> Step[LoadedRow]:
    """Decode the media of each distinct row once, and replace each pack of --packing by its rows."""
    distinct = {id(row): row for item in step.rows for row in item.get("pack", [item])}
    loaded = dict(zip(distinct, load(list(distinct.values())), strict=True))

    def look_up(batches: list[list[Example]]) -> list[list[LoadedRow]]:
        return [[loaded[id(row)] for item in batch for row in item.get("pack", [item])] for batch in batches]

    return Step(look_up(step.micro_batches), look_up(step.next_prompts))


class StoredRows(Dataset[Step[Example]]):
    """Turns a step of indices into a step of rows, reading each once."""

    def __init__(self, rows: datasets.Dataset) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, step: Step[int]) -> Step[Example]:
        read = {index: self.rows[index] for index in set(step.rows)}
        parts = (step.micro_batches, step.next_prompts)
        return Step(*([[read[index] for index in batch] for batch in batches] for batches in parts))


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
                Step, _chunks(self._micro_batches(self._row_order()), self.options.gradient_accumulation_steps)
            )

    def _micro_batches(self, order: Iterable[int]) -> BatchSampler:
        """With several ranks, an epoch's last micro-batches are filled up with its first rows."""
        batches = BatchSampler(order, self.options.per_device_train_batch_size, self.options.dataloader_drop_last)
        return BatchSamplerShard(batches, self.mesh.size, self.mesh.rank) if self.mesh.size > 1 else batches

    def _row_order(self) -> Iterable[int]:
        options, count = self.options, len(self.rows)
        if options.group_by_length:  # it draws from torch's own generator, which is seeded for each epoch
            size = options.per_device_train_batch_size * options.gradient_accumulation_steps
            return list(LengthGroupedSampler(size, lengths=[len(ids) for ids in self.rows["input_ids"]]))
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
        size = options.per_device_train_batch_size
        if mesh.size > 1:
            rows = IterableDatasetShard(rows, size, num_processes=mesh.size, process_index=mesh.rank)
        return map(Step, _chunks(_chunks(rows, size), options.gradient_accumulation_steps))


def training_loader(
    rows: datasets.Dataset | datasets.IterableDataset, load: LoadRows, options: Options, mesh: Mesh
) -> tuple[DataLoader[Step[Example]], TrainerCallback]:
    """The loader, and the callback that tells it the epoch."""
    workers = options.dataloader_num_workers
    on_start = partial(seed_worker, num_workers=workers, rank=mesh.rank)
    # --dataloader_prefetch_factor counts micro-batches, and an item here is a whole step.
    prefetch = math.ceil((options.dataloader_prefetch_factor or 2) / options.gradient_accumulation_steps)
    loader = partial(
        _loader, load=load, workers=workers, on_start=on_start, prefetch_factor=prefetch if workers else None,
        persistent_workers=bool(workers) and options.dataloader_persistent_workers,
    )  # fmt: skip
    if options.streaming:
        stream = StreamedSteps(rows, options, mesh)
        return loader(stream, batch_size=None), stream
    sampler = StepSampler(rows, options, mesh)
    return loader(StoredRows(rows), batch_sampler=sampler), sampler


def evaluation_loader(
    rows: datasets.Dataset, load: LoadRows, options: Options, mesh: Mesh
) -> DataLoader[Step[Example]]:
    """Each held-out row goes to exactly one rank, so in the last batch some ranks may have fewer rows, or none.

    Each row is a micro-batch of its own, so that no batch size changes a term that is defined over a micro-batch.
    """
    size = options.per_device_eval_batch_size
    if options.has_rewards:  # the flag counts completions
        size = max(1, size // options.num_generations_eval)
    steps = []
    for batch in _chunks(range(len(rows)), size * mesh.size):
        share = math.ceil(len(batch) / mesh.size)
        steps.append(Step([[index] for index in batch[mesh.rank * share : (mesh.rank + 1) * share]]))
    return _loader(StoredRows(rows), load, options.dataloader_num_workers, None, batch_sampler=steps)


def _loader(
    steps: Dataset[Step[Example]],
    load: LoadRows,
    workers: int,
    on_start: Callable[[int], None] | None,
    **settings: object,
) -> DataLoader[Step[Example]]:
    """Its workers ignore SIGTERM, so that the step can finish."""
    settings |= {"collate_fn": partial(load_step, load), "worker_init_fn": partial(ignore_sigterm, on_start)}
    return DataLoader(steps, num_workers=workers, **settings)  # type: ignore[arg-type]


def _rollout_steps(prompts: Iterable[Row], options: Options, mesh: Mesh) -> Iterator[Step[Row]]:
    """Prompts that do not fill an epoch's last rollout are left out."""
    count = options.generation_batch_size // options.num_generations
    share = options.generation_batch_size // mesh.size
    rollouts = (
        [prompt for prompt in chunk for _ in range(options.num_generations)][mesh.rank * share :][:share]
        for chunk in _chunks(prompts, count)
        if len(chunk) == count
    )
    with_next = pairwise(chain(rollouts, [[]])) if options.async_generate else ((rollout, []) for rollout in rollouts)
    micro_steps = (pair for pair in with_next for _ in range(options.steps_per_generation * options.num_iterations))
    for pairs in _chunks(micro_steps, options.gradient_accumulation_steps):
        yield Step([own for own, _ in pairs], [following for _, following in pairs])


def _chunks(items: Iterable[Row], size: int) -> Iterator[list[Row]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk
