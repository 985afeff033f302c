"""Reward models under ZeRO-3, where every rank must run them equally often."""

from collections.abc import Callable
from typing import Any

import torch
from trl.models.utils import prepare_deepspeed

from swiftrl import ranks
from swiftrl.rewards.rm_plugin import to_device
from swiftrl.rewards.signature import accepted


class ShardedScoring:
    """A reward-model plugin on a sharded model. It may call the model as often as it likes on each rank."""

    def __init__(self, plugin: Callable[..., Any], model: Any, probe: dict[str, Any]) -> None:
        self.plugin, self.model, self.probe = plugin, model, probe
        self._in_step = True

    def shard(self, accelerator: Any) -> None:
        self.engine = prepare_deepspeed(self.model, accelerator)
        with torch.no_grad():
            self.engine(**to_device(self.probe, self.engine.device))

    def __call__(self, **kwargs: Any) -> Any:
        try:
            with self.model.register_forward_pre_hook(lambda *_: ranks.announce_forward(), prepend=True):
                return self.plugin(**accepted(self.plugin, kwargs, 0))
        except torch.OutOfMemoryError:  # in the middle of a pass, from where this rank cannot join the others
            self._in_step = False
            raise
        finally:
            if self._in_step:
                ranks.run_dummy_forwards(self._idle_pass)

    def _idle_pass(self) -> None:
        self.engine(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.engine.device))
