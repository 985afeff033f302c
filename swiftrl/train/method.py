"""What the training step asks of a method, and what a method is given to work with."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from datasets import Dataset
from torch import nn
from transformers import TrainerCallback

from swiftrl.data.loaded import LoadedRow
from swiftrl.losses.output import LossOutput
from swiftrl.model.head import Head
from swiftrl.packing.batch import PackedBatch
from swiftrl.packing.forward import ModelCall, Outputs
from swiftrl.packing.sequence import Unit
from swiftrl.rollout.collector import Rewards
from swiftrl.rollout.vllm.remote import Servers
from swiftrl.train.loading import Step
from swiftrl.train.runner import ModelRunner

Inputs = TypeVar("Inputs")


@dataclass(frozen=True)
class Resources:
    """What the flags name beside the policy and its reference. A method takes the parts that it needs."""

    folder: Path  # the run's
    train_rows: Dataset
    eval_rows: Dataset | None
    servers: Servers
    rewards: Rewards | None = None
    teacher: nn.Module | None = None
    critic: nn.Module | None = None
    ptx_rows: Dataset | None = None


class Method(ABC, Generic[Inputs]):
    """A way of learning from rows. `Inputs` is what its loss needs to know of each unit."""

    head: Head
    auxiliary: Sequence["Method[Any]"] = ()  # their losses are added in training, each with its own denominator
    is_auxiliary = False

    def __init__(self, runner: ModelRunner, resources: Resources) -> None:
        self.runner = runner
        self.resources = resources
        self.context = runner.context
        self.options = runner.context.options
        self.callbacks: list[TrainerCallback] = []  # the trainer adds them to its own

    @abstractmethod
    def prepare(self, step: Step[LoadedRow]) -> list[list[Unit[Inputs]]]:
        """This rank's units for a step, with one list for each of the user's micro-batches."""

    @abstractmethod
    def loss(self, outputs: Outputs, units: list[Unit[Inputs]]) -> LossOutput:
        """The summed loss of a micro-batch, which is empty on a rank that has fewer units than another."""

    def forward(self, model: ModelCall, batch: PackedBatch, units: list[Unit[Inputs]]) -> Outputs:
        """The pass with gradients. The memory trial calls it too, with a full batch and no units."""
        return self.runner.forward(model, batch, self.head, with_router_loss=True)

    def after_balancing(self, micro_batches: list[list[Unit[Inputs]]]) -> list[list[Unit[Inputs]]]:
        """The units are now on the rank that trains them, so what is added here may stay on the GPU."""
        return micro_batches

    def setup(self) -> None:
        """Called once before the first step, when the models can run."""

    def close(self) -> None:
        """Called once after the last step."""

    def start_evaluation(self) -> None:
        """Called before each pass over the held-out rows."""

    def postprocess_logs(self, logs: dict[str, float]) -> None:
        """Add the metrics that follow from others to a row of the log."""

    def state_dict(self) -> dict[str, object]:
        """What this rank's next step needs from earlier ones, as plain values and tensors."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. It is empty if the checkpoint has none that fits this run."""
