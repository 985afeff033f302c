"""What a forward pass over a prefix leaves for the passes that continue it: keys, values and recurrent states."""

import torch
from torch import Tensor, nn

KEYWORD = "swiftrl_prefix_cache"  # of a model's call

Slot = tuple[nn.Module, str]  # a layer's attention or mixer, and which of its tensors is meant


class PrefixCache:
    """One forward pass's view of it. Gradient checkpointing passes the same object to the recomputation.

    It is no dataclass, since FSDP2 would give each layer a copy of one.
    """

    def __init__(self, earlier: dict[Slot, Tensor], is_recording: bool = False) -> None:
        self.earlier = earlier  # from the prefix that this pass continues; empty if it starts at the first token
        self.is_recording = is_recording  # true while a prefix runs for the first time
        self.recorded: dict[Slot, Tensor] = {}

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
