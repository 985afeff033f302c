"""What the parts of a running step share: its flags, its ranks, its clock and its metrics."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch
from transformers import TrainerState

from swiftrl.distributed import collectives
from swiftrl.distributed.mesh import Mesh, Meshes
from swiftrl.options.options import Options
from swiftrl.runs.clock import PhaseClock
from swiftrl.runs.meter import Meter


class StopTraining(Exception):
    """Raised on every rank before a step has any gradients. The trainer saves a checkpoint and shows the message."""


@dataclass
class RunContext:
    options: Options
    mesh: Mesh  # all ranks
    meshes: Meshes
    device: torch.device
    clock: PhaseClock
    autocast: Callable[[], AbstractContextManager[None]]
    trainer_state: Callable[[], TrainerState]  # a function, since the Trainer replaces its state as training begins
    training: bool = True  # false during an evaluation
    meters: dict[str, Meter] = field(default_factory=lambda: {"train": Meter(), "eval": Meter()})

    @property
    def loading_mesh(self) -> Mesh:
        """The ranks that load rows of their own; see `Options.loading_ranks`."""
        return self.mesh if self.options.has_rewards else self.meshes.data

    @property
    def split(self) -> str:
        return "train" if self.training else "eval"

    @property
    def meter(self) -> Meter:
        return self.meters[self.split]

    @property
    def global_step(self) -> int:
        """The number of optimizer steps that are done."""
        return int(self.trainer_state().global_step)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.training = False
        try:
            yield
        finally:
            self.training = True

    def wait_for_ranks(self) -> None:
        """Call it just before a collective call, so that the wait is not counted as another phase's time."""
        if collectives.is_distributed():
            with self.clock.phase("wait"):
                collectives.barrier()
