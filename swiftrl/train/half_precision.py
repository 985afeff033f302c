"""Optimizer steps for bfloat16 weights, without a float32 copy of the model.

A few weights at a time are upcast to float32, updated by the optimizer's own step, and rounded back stochastically.
DeepSpeed keeps float32 master weights itself, and float16 weights are trained in float32.
"""

import math
from collections.abc import Callable, Iterator
from types import MethodType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swiftrl.model.rounding import round_stochastically

BUCKET = 2**24  # weights that are upcast at once, unless one tensor has more
# These packages' optimizers count steps for each tensor, so a step can be taken in parts.
STEPS_IN_PARTS = ("torch.optim", "transformers", "bitsandbytes", "galore_torch", "apollo_torch", "swiftrl")


def keep_small_updates(optimizer: Optimizer, seed: Callable[[], object]) -> None:
    """Replace the optimizer's step. `seed` returns a key for this step, the same on all ranks and after a resume."""
    if not any(weight.dtype == torch.bfloat16 for group in optimizer.param_groups for weight in group["params"]):
        return
    own_step = optimizer.step

    @torch.no_grad()
    def step(self: Optimizer, closure: None = None) -> None:
        weights = [weight for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        # An optimizer skips a weight without a gradient, so each bucket gets its gradients back in turn.
        gradients = {weight: weight.grad for weight in weights}
        self.zero_grad()
        size = BUCKET if type(self).__module__.startswith(STEPS_IN_PARTS) else math.inf
        for number, bucket in enumerate(_buckets(weights, size)):
            copies = {weight: _upcast(weight, gradients.pop(weight), self.state) for weight in bucket}
            _step_on_copies(self, own_step, copies)
            for index, weight in enumerate(bucket):
                _round_back(weight, copies.pop(weight), self, (seed(), number, index))

    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]


def _buckets(weights: list[Tensor], size: float) -> Iterator[list[Tensor]]:
    """Lists of up to `size` elements. The largest tensors come last, when the others' gradients have been freed."""
    bucket: list[Tensor] = []
    count = 0
    for weight in sorted(weights, key=torch.numel):
        if bucket and count + weight.numel() > size:
            yield bucket
            bucket, count = [], 0
        bucket.append(weight)
        count += weight.numel()
    if bucket:
        yield bucket


def _upcast(weight: Tensor, gradient: Tensor, states: dict[Tensor, dict[str, object]]) -> Tensor:
    """A float32 copy that takes over the weight's optimizer state. Changing the weight's dtype would unhook DDP."""
    copy = nn.Parameter(weight.detach().float())
    copy.grad = gradient.float()
    states[copy] = {
        name: value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value
        for name, value in states.pop(weight, {}).items()
    }
    return copy


def _step_on_copies(optimizer: Optimizer, step: Callable[[], object], copies: dict[Tensor, Tensor]) -> None:
    originals = [group["params"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"] = [copies.get(weight, weight) for weight in group["params"]]
    step()
    for group, weights in zip(optimizer.param_groups, originals, strict=True):
        group["params"] = weights


def _round_back(weight: Tensor, copy: Tensor, optimizer: Optimizer, seed: object) -> None:
    copy.grad = None
    state = optimizer.state[weight] = optimizer.state.pop(copy)
    if weight.dtype != torch.bfloat16:  # a float32 weight shares its memory with the copy, and is updated already
        return
    # Except in bitsandbytes, moments are stored in the weight's dtype, so they are rounded stochastically too.
    if not type(optimizer).__module__.startswith("bitsandbytes"):
        for name in [name for name, value in state.items() if _is_float32_moment(value)]:
            state[name] = round_stochastically(state[name], weight.dtype, (seed, name))
    weight.copy_(round_stochastically(copy.detach(), weight.dtype, seed))


def _is_float32_moment(value: object) -> bool:
    return type(value) is Tensor and value.ndim > 0 and value.dtype == torch.float32
