"""What the training step asks of a method, and what a method is given to work with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from datasets import Dataset
from torch import Tensor, nn
from transformers import TrainerCallback

from swiftrl.data.loaded import LoadedRow
from swiftrl.losses.output import LossOutput
from swiftrl.model.head import Head
from swiftrl.packing.batch import PackedBatch
from swiftrl.packing.forward import ModelCall, Outputs
from swiftrl.packing.sequence import Unit
from swiftrl.rollout.collector import Rewards
from swiftrl.rollout.engine import Engine
from swiftrl.rollout.multi_turn.loop import EpisodeLoop
from swiftrl.rollout.teacher_server import TeacherServer
from swiftrl.rollout.vllm.remote import Servers
from swiftrl.train.data_order import Step
from swiftrl.train.runner import ModelRunner

LossInputs = TypeVar("LossInputs")


@dataclass(frozen=True)
class Resources:
    """The run's folder, data, servers, rewards and further models. A method takes the parts that it needs."""

    folder: Path  # the run's
    train_rows: Dataset
    eval_rows: Dataset | None
    servers: Servers
    rewards: Rewards | None = None
    teacher: nn.Module | None = None
    critic: nn.Module | None = None
    sft_rows: Dataset | None = None  # for an auxiliary SFT loss
    episode_loop: EpisodeLoop | None = None
    eval_sizes: dict[str, int] = field(default_factory=dict)  # the rows of each set in `eval_rows`, by its label
    teacher_server: TeacherServer | None = None


class Method(ABC, Generic[LossInputs]):
    """A way of learning from rows. `LossInputs` is what its loss needs to know of each unit."""

    head: Head
    # Further losses that training adds, each with its own denominator. Only their `prepare`, `forward` and `loss` run.
    auxiliary: Sequence["Method[Any]"] = ()
    is_auxiliary = False
    loss_spans_step = False  # whether a unit's loss depends on the step's other units; see `see_step`
    evaluates_whole_set = False  # whether evaluation calls `run_held_out` and `end_evaluation`, and not `loss`
    plugin_loss: Callable[..., Tensor] | None = None  # the trainer sets these two, if the flags name plugins
    plugin_metrics: Any = None
    engine: Engine | None = None  # from `setup` on, if it samples from the policy

    def __init__(self, runner: ModelRunner, resources: Resources) -> None:
        self.runner = runner
        self.resources = resources
        self.context = runner.context
        self.options = runner.context.options
        self.callbacks: list[TrainerCallback] = []  # the trainer adds them to its own

    @property
    def weight(self) -> float:
        """Of its loss in this training step."""
        return 1.0

    @abstractmethod
    def prepare(self, step: Step[LoadedRow]) -> list[list[Unit[LossInputs]]]:
        """This rank's units for a step, with one list for each of the user's micro-batches."""

    @abstractmethod
    def loss(self, outputs: Outputs, units: list[Unit[LossInputs]]) -> LossOutput:
        """The micro-batch's summed loss. It must support a backward pass even if this rank has no `units` in it."""

    def forward(self, model: ModelCall, batch: PackedBatch, units: list[Unit[LossInputs]]) -> Outputs:
        """The pass with gradients. The memory trial calls it too, with a full batch and no units."""
        return self.runner.forward(model, batch, self.head, with_router_loss=True)

    def see_step(self, outputs: list[Outputs], units: list[Unit[LossInputs]]) -> None:
        """With `loss_spans_step` and several micro-batches, it gets all their outputs before the first `loss`."""

    def after_balancing(self, micro_batches: list[list[Unit[LossInputs]]]) -> list[list[Unit[LossInputs]]]:
        """Called when each unit is on the rank that will run it, so what is added to it here may stay on the GPU.

        If ranks have swapped units, all of this rank's are in one list.
        """
        return micro_batches

    def setup(self) -> None:
        """Called once before the first step, when the models can run."""

    def close(self) -> None:
        """Called once after the last step."""

    def start_evaluation(self) -> None:
        """Called before each pass over the held-out rows."""

    def run_held_out(self, step: Step[LoadedRow]) -> None:
        """Run a batch of held-out rows, and keep the outputs."""

    def end_evaluation(self) -> dict[str, float]:
        """The metrics of those outputs, on all ranks."""
        return {}

    def postprocess_logs(self, logs: dict[str, float]) -> None:
        """Add the metrics that follow from others to a row of the log."""

    def state_dict(self) -> dict[str, object]:
        """What this rank's next step needs from earlier ones, as plain values and tensors."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. It is empty if the checkpoint has none that fits this run."""
