"""What the methods on preference pairs share. A pair is one unit: its chosen sequence, then its rejected one."""

from torch import Tensor

from swiftrl.data.loaded import LoadedRow
from swiftrl.losses.output import Mean, means
from swiftrl.packing.sequence import Unit
from swiftrl.train.data_order import Step
from swiftrl.train.rows import pair


def pair_units(step: Step[LoadedRow]) -> list[list[Unit[None]]]:
    return [[Unit(pair(row), None, 1, row["place"], row["channel"]) for row in rows] for rows in step.micro_batches]


def sides(values: Tensor) -> tuple[Tensor, Tensor]:
    """Split a tensor with one row for each sequence into the chosen rows and the rejected ones."""
    return values[0::2], values[1::2]


def reward_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Mean]:
    return means(
        {
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/accuracies": chosen > rejected,
            "rewards/margins": chosen - rejected,
        }
    )
