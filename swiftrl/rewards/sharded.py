"""Reward models under ZeRO-3, where every rank must run them equally often."""

from collections.abc import Callable, Mapping

import torch
from torch import nn

from swiftrl.distributed import collectives
from swiftrl.distributed.backend import Backend
from swiftrl.rewards.rm_plugin import to_device
from swiftrl.rewards.signature import accepted


class ShardedPlugin:
    """A reward-model plugin on a sharded model. It may call the model as often as it likes on each rank."""

    def __init__(self, plugin: Callable[..., object], model: nn.Module, probe: Mapping[str, object]) -> None:
        self.plugin = plugin
        self.model = model
        self.probe = probe  # inputs that run every part of the model
        self._is_out_of_memory = False

    def shard(self, backend: Backend) -> None:
        self.engine = backend.prepare_frozen(self.model)
        self.device = backend.accelerator.device
        with torch.no_grad():
            self.engine(**to_device(self.probe, self.device))

    def __call__(self, **kwargs: object) -> object:
        try:
            with self.model.register_forward_pre_hook(lambda *_: collectives.announce_forward(), prepend=True):
                return self.plugin(**accepted(self.plugin, kwargs, 0))
        except torch.OutOfMemoryError:  # in the middle of a forward pass, from where this rank cannot join the others
            self._is_out_of_memory = True
            raise
        finally:
            if not self._is_out_of_memory:
                self.run_dummy_forwards()

    def run_dummy_forwards(self) -> None:
        ids = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        collectives.run_dummy_forwards(lambda: self.engine(input_ids=ids))
