"""What the data loaders hand to a trainer.

A batch is a UserList. accelerate would search a plain list for tensors, and visit every token id in Python.
"""

from collections import UserList
from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset

from swiftrl.data.encode import Example

Load = Callable[[list[Example]], list[Example]]  # decodes the rows' images and videos


class RepeatedBatch(UserList[Example]):
    """An empty batch that stands for the rows at `indices`, which the loader has only just delivered."""

    def __init__(self, indices: list[int]) -> None:
        super().__init__()
        self.indices = indices


class Collator:
    def __init__(self, load: Load) -> None:
        self.load = load

    def __call__(self, rows: list[Example] | RepeatedBatch) -> UserList[Example]:
        return rows if isinstance(rows, RepeatedBatch) else UserList(self.load(rows))


class RolloutPrompts(Dataset[Example]):
    """TRL's sampler repeats a prompt for each completion, and a rollout for each micro-step. This reads a row once."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows
        self._previous: list[int] = []

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, indices: list[int]) -> list[Example] | RepeatedBatch:
        if indices == self._previous:
            return RepeatedBatch(indices)
        self._previous = indices
        return read_rows(self.rows, indices)


def read_rows(rows: Any, indices: list[int]) -> list[Example]:
    distinct = {index: rows[index] for index in set(indices)}
    return [distinct[index] for index in indices]


def repeat_stream(stream: Any, prompts: int, group_size: int, micro_steps: int) -> Any:
    """A stream in the order of TRL's sampler. TRL's own function would copy each row for every repeat."""

    def repeat(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
        return {
            name: [value for value in values for _ in range(group_size)] * micro_steps
            for name, values in columns.items()
        }

    return stream.map(repeat, batched=True, batch_size=prompts, drop_last_batch=True)
