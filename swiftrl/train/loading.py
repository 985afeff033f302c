"""Reading a step's rows and decoding their media, in worker processes if there are any."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, chain, islice, pairwise, tee
from typing import Any

import datasets
from torch.utils.data import DataLoader, Dataset
from transformers.trainer_utils import seed_worker

from swiftrl.data.encode import Example
from swiftrl.data.loaded import LoadedRow, LoadRows
from swiftrl.distributed.mesh import Mesh
from swiftrl.options.options import Options
from swiftrl.runs.signals import ignore_sigterm
from swiftrl.train.data_order import Row, Step, StepSampler, StreamedSteps, chunks


def load_step(load: LoadRows, step: Step[Example]) -> Step[LoadedRow]:
    """Decode the media of each distinct row once, and replace each pack of --packing by its rows."""
    distinct = {id(row): row for item in step.rows for row in item.get("pack", [item])}
    loaded = dict(zip(distinct, load(list(distinct.values())), strict=True))
    return step.map(lambda item: [loaded[id(row)] for row in item.get("pack", [item])])


class StoredRows(Dataset[Step[Example]]):
    """Turns a step of indices into a step of rows, reading each once."""

    def __init__(self, rows: datasets.Dataset) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, step: Step[int]) -> Step[Example]:
        read = {index: self.rows[index] for index in set(step.rows)}
        return step.map(lambda index: [read[index]])


class RowIndices(StoredRows):
    """Leaves a step as indices, so that a resumed run can skip steps without reading them."""

    def __getitems__(self, step: Step[int]) -> Step[int]:  # type: ignore[override]
        return step


class TrainingLoader:
    """`steps` is the Trainer's loader, of which one item is one optimizer step. `next_step` loads such an item.

    Workers load a micro-batch at a time. If each loaded a whole step, many steps' images would wait in shared memory.
    """

    def __init__(
        self, rows: datasets.Dataset | datasets.IterableDataset, load: LoadRows, options: Options, mesh: Mesh
    ) -> None:
        self.load = load
        self.options = options
        self._epoch: Iterator[object] | None = None
        self._loaded: Iterator[Step[LoadedRow]] = iter(())
        self._parts: Iterator[Step[int]] = iter(())
        if options.streaming:
            self.order: StreamedSteps | StepSampler = StreamedSteps(rows, options, mesh)
            self.steps = DataLoader(self.order, batch_size=None, collate_fn=_unchanged)
            return
        self.order = StepSampler(rows, options, mesh)
        self.steps = DataLoader(RowIndices(rows), batch_sampler=self.order, collate_fn=_unchanged)
        workers = options.dataloader_num_workers
        self._workers = _loader(
            rows, load, self, workers, partial(seed_worker, num_workers=workers, rank=mesh.rank),
            prefetch_factor=options.dataloader_prefetch_factor if workers else None,
            persistent_workers=bool(workers) and options.dataloader_persistent_workers,
        )  # fmt: skip

    def next_step(self, epoch: Iterator[Step[Any]]) -> Step[LoadedRow] | None:
        """`epoch` is an iterator over `steps`. None at its end."""
        if epoch is not self._epoch:
            self._epoch = epoch
            self._loaded = map(partial(load_step, self.load), epoch) if self.options.streaming else self._load(epoch)
        return next(self._loaded, None)

    def close(self) -> None:
        """Stop the workers. Left to the garbage collector, each would lose its queue first and be waited for."""
        self._loaded = iter(())
        vars(self).pop("_workers", None)

    def __iter__(self) -> Iterator[Step[int]]:
        """What the workers are to load in this epoch."""
        return self._parts

    def _load(self, steps: Iterator[Step[int]]) -> Iterator[Step[LoadedRow]]:
        """The steps of one rollout have the same prompts, so the rows of the last step are not loaded again."""
        planned, ahead = tee((step, self._new_parts(step, last)) for last, step in pairwise(chain([Step([])], steps)))
        self._parts = (part for _, parts in ahead for part in parts)
        results = iter(self._workers)
        loaded: dict[int, list[LoadedRow]] = {}
        for step, parts in planned:
            loaded = {index: loaded[index] for index in step.rows if index in loaded}
            for part, result in zip(parts, islice(results, len(parts)), strict=True):
                loaded.update(zip(part.rows, result.micro_batches, strict=True))
            yield step.map(loaded.__getitem__)

    def _new_parts(self, step: Step[int], last: Step[int]) -> list[Step[int]]:
        known = set(last.rows)
        new = [index for index in dict.fromkeys(step.rows) if index not in known]
        return [_row_by_row(part) for part in chunks(new, self.options.per_device_train_batch_size)]


def evaluation_loader(
    rows: datasets.Dataset, set_sizes: dict[str, int], load: LoadRows, options: Options, mesh: Mesh
) -> tuple[DataLoader[Step[Example]], list[str]]:
    """Return the loader, and for each of its batches the label of the one data set that it is from.

    Each held-out row goes to exactly one rank, so in the last batch some ranks may have fewer rows, or none.

    Each row is a micro-batch of its own, so that no batch size changes a term that is defined over a micro-batch.
    """
    size = options.per_device_eval_batch_size
    if options.has_rewards:  # the flag counts completions
        size = max(1, size // options.num_generations_eval)
    steps, labels = [], []
    for label, edges in zip(set_sizes, pairwise(accumulate(set_sizes.values(), initial=0)), strict=True):
        for batch in chunks(range(*edges), size * mesh.size):
            share = math.ceil(len(batch) / mesh.size)
            steps.append(_row_by_row(batch[mesh.rank * share : (mesh.rank + 1) * share]))
            labels.append(label)
    return _loader(rows, load, steps, options.dataloader_num_workers, None), labels


def _loader(
    rows: datasets.Dataset,
    load: LoadRows,
    steps: Iterable[Step[int]],
    workers: int,
    on_start: Callable[[int], None] | None,
    **settings: object,
) -> DataLoader[Step[Example]]:
    """Its workers ignore SIGTERM, so that the step can finish."""
    settings |= {"collate_fn": partial(load_step, load), "worker_init_fn": partial(ignore_sigterm, on_start)}
    return DataLoader(StoredRows(rows), batch_sampler=steps, num_workers=workers, **settings)  # type: ignore[arg-type]


def _row_by_row(indices: list[int]) -> Step[int]:
    return Step([[index] for index in indices])


def _unchanged(step: Row) -> Row:
    return step
