"""A prefix that several micro-batches continue. Its forward pass and its backward pass each run once.

    forward(prefix)                          keeps its graph, and hands its keys and values on as leaves
    forward(micro-batch 1), backward         adds to the leaves' gradients
    forward(micro-batch 2), backward
    backward(prefix)                         starts from those gradients

This is the depth-first walk over a prefix tree of AReaL-DTA (arXiv 2602.00482).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from swiftrl.packing.prefix_cache import PrefixCache, Slot
from swiftrl.packing.sequence import TokenSequence
from swiftrl.packing.tree import common_length

# It runs a sequence from a token on, or a dummy token for None, and returns the head's values.
RunPrefix = Callable[[TokenSequence | None, int, PrefixCache], list[Tensor]]


@dataclass(frozen=True)
class PrefixPass:
    """One model's forward pass over a prefix."""

    outputs: list[Tensor]  # of the model's call
    states: list[Tensor]  # with their graph
    leaves: dict[Slot, Tensor]  # the same tensors without it, which the micro-batches read

    def loss(self) -> Tensor:
        """A zero whose backward pass is the prefix's. It also goes through the outputs, where DeepSpeed's hooks are."""
        pairs = [pair for pair in zip(self.states, self.leaves.values(), strict=False) if pair[1].grad is not None]
        zero = torch.stack([0 * output.float().sum() for output in self.outputs]).sum()
        return _WithGradients.apply(zero, [leaf.grad for _, leaf in pairs], *(state for state, _ in pairs))


class _WithGradients(torch.autograd.Function):
    """Gives each state its gradient as it is: float16's loss scale is in it already."""

    @staticmethod
    def forward(ctx: Any, zero: Tensor, gradients: list[Tensor], *states: Tensor) -> Tensor:
        ctx.gradients = gradients
        return zero.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, *ctx.gradients


class SharedPrefix:
    """The tokens that some sequences start with.

    A rank whose sequences have no more in common than the `parent` runs a dummy token, to stay in lockstep.
    """

    def __init__(self, sequences: list[TokenSequence], parent: "SharedPrefix | None" = None) -> None:
        self.parent = parent
        self.start: int = parent.length if parent else 0
        self.length: int = max(self.start, shareable_length(sequences))
        self.sequence = None
        if self.length > self.start:
            first = next(sequence for sequence in sequences if sequence.output_positions)
            self.sequence = TokenSequence(first.ids[: self.length], self.length, [self.length - 1], first.media)
        self._passes: dict[int, PrefixPass] = {}

    def leaves(self, number: int, run: RunPrefix) -> dict[Slot, Tensor]:
        """The states for each micro-batch's forward pass of this `number`. The first micro-batch computes them."""
        if number not in self._passes:
            earlier = self.parent.leaves(number, run) if self.parent else {}
            cache = PrefixCache(earlier if self.sequence else {}, is_recording=bool(self.sequence))
            outputs = run(self.sequence, self.start, cache)
            states, cache.recorded, cache.is_recording = cache.recorded, {}, False
            leaves = {slot: state.detach().requires_grad_(state.requires_grad) for slot, state in states.items()}
            self._passes[number] = PrefixPass(outputs, list(states.values()), leaves if self.sequence else earlier)
        return self._passes[number].leaves

    def finish(self) -> list[Tensor]:
        """Call it after the last micro-batch. It returns a loss for each pass that needs a backward pass."""
        passes, self._passes = self._passes.values(), {}
        return [each.loss() for each in passes if any(output.requires_grad for output in each.outputs)]


def shareable_length(sequences: list[TokenSequence]) -> int:
    """How many tokens they all start with, before any output position. It is 0 unless that includes all their media."""
    sequences = [sequence for sequence in sequences if sequence.output_positions]
    if len(sequences) < 2 or len({sequence.media and sequence.media.key for sequence in sequences}) > 1:
        return 0
    limit = min(sequence.output_positions[0] for sequence in sequences)
    length = common_length([sequence.ids[:limit] for sequence in sequences])
    return length if length >= sequences[0].media_end else 0
