"""Weights beside the policy's that change during a run, such as the critic's, and so belong in its checkpoints."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from swiftrl.console import notice
from swiftrl.distributed import shards
from swiftrl.errors import require
from swiftrl.rollout.offload import CpuOffloader

FILE = "weights.safetensors"  # in a folder of its own, where nothing takes it for the policy's weights or an adapter


@dataclass(frozen=True)
class AuxCheckpoint:
    name: str
    model: nn.Module
    parameters: dict[str, nn.Parameter]
    offloader: CpuOffloader

    def load(self, checkpoint: Path) -> None:
        """Call it before the optimizer is built, since that may copy the weights."""
        if not (file := checkpoint / self.name / FILE).is_file():
            return notice(f"{checkpoint} holds no {self.name}, so that starts afresh.")
        with self.offloader.on_device(self.model), safe_open(file, "pt") as stored:
            require(
                set(stored.keys()) == self.parameters.keys(),
                f"the {self.name} in {checkpoint} has other layers than this run's. Resume with the same flags.",
            )
            for name, parameter in self.parameters.items():
                with shards.gathered([parameter], to_change=True), torch.no_grad():
                    shards.whole(parameter).copy_(stored.get_tensor(name))

    def save(self, checkpoint: Path, writes: bool) -> None:
        """Every rank must call it, also those that write no file."""
        with self.offloader.on_device(self.model):
            tensors = shards.whole_on_host(self.parameters, writes)
        if writes:
            (checkpoint / self.name).mkdir(exist_ok=True)
            save_file(tensors, checkpoint / self.name / FILE)
