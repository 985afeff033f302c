"""What a forward pass over a prefix leaves for the passes that continue it: keys, values and recurrent states."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

KEYWORD = "swiftrl_prefix_cache"  # of a model's call

Slot = tuple[nn.Module, str]  # a layer's attention or mixer, and which of its tensors is meant


@dataclass
class PrefixCache:
    """One forward pass's view of it. Gradient checkpointing passes the same object to the recomputation."""

    earlier: dict[Slot, Tensor]  # from the prefix that this pass continues; empty if it starts at the first token
    is_recording: bool = False  # true while a prefix runs for the first time
    recorded: dict[Slot, Tensor] = field(default_factory=dict)

    def record(self, slot: Slot, tensor: Tensor) -> None:
        if not self.is_recording:
            return
        if slot in self.recorded:
            raise NotImplementedError("a layer runs twice in one forward pass")
        self.recorded[slot] = tensor

    def extended(self, slot: Slot, states: Tensor) -> Tensor:
        """A layer's keys or values, which are [1, heads, tokens, size], after those of the prefix."""
        if self.earlier:
            states = torch.cat([self.earlier[slot], states], dim=2)
        self.record(slot, states)
        return states
