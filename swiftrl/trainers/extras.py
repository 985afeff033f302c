"""Weights beside the policy's that change during a run, and so belong in its checkpoints."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from swiftrl.console import notice
from swiftrl.errors import require
from swiftrl.model import shards
from swiftrl.rollout.offload import CpuOffloader

FILE = "weights.safetensors"  # in a folder of its own, where nothing takes it for the policy's weights or an adapter


class Extras:
    def __init__(self, name: str, model: Any, parameters: dict[str, Any], resting: CpuOffloader) -> None:
        self.name, self.model, self.parameters, self.resting = name, model, parameters, resting

    def restore(self, checkpoint: Path) -> None:
        """Before there is an optimizer, which may keep copies."""
        if not (file := checkpoint / self.name / FILE).is_file():
            return notice(f"{checkpoint} holds no {self.name}, so that starts afresh.")
        with self.resting.on_device(self.model), safe_open(file, "pt") as stored:
            require(
                set(stored.keys()) == self.parameters.keys(),
                f"the {self.name} in {checkpoint} has other layers than this run's. Resume with the same flags.",
            )
            for name, parameter in self.parameters.items():
                with shards.gathered([parameter], to_change=True), torch.no_grad():
                    parameter.copy_(stored.get_tensor(name))

    def save(self, checkpoint: Path, writes: bool) -> None:
        """Every rank must call it."""
        tensors: dict[str, torch.Tensor] = {}
        with self.resting.on_device(self.model):
            for name, parameter in self.parameters.items():
                with shards.gathered([parameter]):
                    tensors |= {name: parameter.detach().to("cpu", copy=True)} if writes else {}
        if writes:
            (checkpoint / self.name).mkdir(exist_ok=True)
            save_file(tensors, checkpoint / self.name / FILE)
