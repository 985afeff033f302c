"""Sequence parallelism (Ulysses: Jacobs et al., 2023). Each rank holds an equal stretch of the packed row.

Layers that treat tokens one by one run on that stretch. Around attention and the recurrent layers the ranks swap, so
that each has all tokens of some heads. The prefix tree is therefore whole wherever it is used.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from swiftrl.distributed.mesh import Mesh
from swiftrl.packing.recurrence import Recurrence, Scan

KEYWORD = "swiftrl_row_shard"  # of a model's call
# A decoder's inputs that have an entry for each token, and the axis of those entries.
TOKEN_AXES = {"input_ids": 1, "inputs_embeds": 1, "per_layer_inputs": 1, "position_ids": -1, "visual_pos_masks": 1}


@dataclass(frozen=True)
class RowShard:
    mesh: Mesh
    tokens: int  # of the whole row
    outputs: Tensor  # which of the batch's outputs are read from this rank's tokens

    @classmethod
    def of(cls, mesh: Mesh, tokens: int, output_index: list[int], device: torch.device) -> "RowShard":
        owners = torch.tensor(output_index, dtype=torch.long) // math.ceil(tokens / mesh.size)
        return cls(mesh, tokens, (owners == mesh.rank).nonzero().flatten().to(device, non_blocking=True))

    @property
    def width(self) -> int:
        """The tokens on each rank. The row is padded at its end, so a rank always has at least one."""
        return math.ceil(self.tokens / self.mesh.size)

    @property
    def start(self) -> int:
        return self.mesh.rank * self.width

    def own_tokens(self, values: Tensor, axis: int) -> Tensor:
        own = values.movedim(axis, -1)[..., self.start : self.start + self.width]
        return pad(own, (0, self.width - own.size(-1))).movedim(-1, axis).contiguous()

    def own_heads(self, count: int) -> slice:
        return slice(self.mesh.rank * count // self.mesh.size, (self.mesh.rank + 1) * count // self.mesh.size)

    def by_heads(self, values: Tensor) -> Tensor:
        """From [1, own tokens, heads, ...] to [1, all tokens, own heads, ...].

        Grouped key heads are repeated if the ranks do not divide them, so that each rank gets those of its queries.
        """
        ranks, heads = self.mesh.size, values.size(2)
        if heads % ranks:
            values = values.repeat_interleave(ranks // math.gcd(ranks, heads), dim=2)
        received = _AllToAll.apply(values[0].unflatten(1, (ranks, -1)).transpose(0, 1), self.mesh.group)
        return received.flatten(0, 1)[None, : self.tokens]

    def by_tokens(self, values: Tensor) -> Tensor:
        """From [1, all tokens, own heads, ...] to [1, own tokens, heads, ...]."""
        ranks = self.mesh.size
        padded = pad(values[0], (0, 0) * (values.ndim - 2) + (0, ranks * self.width - self.tokens))
        received = _AllToAll.apply(padded.unflatten(0, (ranks, -1)), self.mesh.group)
        return received.transpose(0, 1).flatten(1, 2)[None]

    def all_outputs(self, own: Tensor, count: int) -> Tensor:
        """A head's values for this rank's `outputs`, joined with those of the other ranks."""
        if own.dtype == torch.bool:
            return self.all_outputs(own.to(torch.uint8), count).bool()
        return _Sum.apply(own.new_zeros(count, *own.shape[1:]).index_copy(0, self.outputs, own), self.mesh)

    def all_tokens(self, own: Tensor) -> Tensor:
        """From [own tokens, width] to [all tokens, width]."""
        after = (self.mesh.size - 1) * self.width - self.start
        return _Sum.apply(pad(own, (0, 0, self.start, after)), self.mesh)[: self.tokens]


class _AllToAll(torch.autograd.Function):
    """Entry r of the first axis goes to rank r. Doing that twice changes nothing, so it is its own backward pass."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, values = group, values.contiguous()
        received = torch.empty_like(values)
        dist.all_to_all_single(received, values, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


class _Sum(torch.autograd.Function):
    """The sum over ranks that all go on to compute the same loss from it.

    The backward pass would add up their equal gradients, which multiplying does without a collective call. The
    backend's mean over all ranks then counts the loss once.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, mesh: Mesh) -> Tensor:
        ctx.ranks = mesh.size
        return mesh.sum(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.ranks, None


@dataclass(frozen=True)
class _Channels:
    """What a `Recurrence` reads of a depthwise convolution, for some of its channels."""

    weight: Tensor
    bias: Tensor | None
    groups: int
    kernel_size: tuple[int, ...]


@dataclass(frozen=True)
class ShardedRecurrence:
    """Each rank runs `whole` for its own channels and heads, which do not depend on the others."""

    whole: Recurrence
    shard: RowShard

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        own, bias = self.shard.own_heads(convolution.groups), convolution.bias
        weight = convolution.weight[own]
        part = _Channels(weight, None if bias is None else bias[own], len(weight), convolution.kernel_size)
        return self.shard.by_tokens(self.whole.convolve(cast(nn.Conv1d, part), self.shard.by_heads(inputs)))

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        part = scan.for_heads(self.shard.own_heads(inputs[0].size(2)))
        return self.shard.by_tokens(self.whole.scan(part, list(map(self.shard.by_heads, inputs))))


def keep_own_tokens(decoder: nn.Module, args: object, keywords: dict[str, Any]) -> tuple[object, object] | None:
    """A hook on the language model, which a vision-language model calls once it has put in the images."""
    shard = keywords.get(KEYWORD)
    if not isinstance(shard, RowShard):
        return None
    given = {name: axis for name, axis in TOKEN_AXES.items() if keywords.get(name) is not None}
    own: dict[str, object] = {name: shard.own_tokens(keywords[name], axis) for name, axis in given.items()}
    if features := keywords.get("deepstack_visual_embeds"):  # Qwen3-VL's, with one entry for each image token
        is_image = keywords["visual_pos_masks"][0]
        first, end = (int(is_image[:edge].sum()) for edge in (shard.start, shard.start + shard.width))
        own["deepstack_visual_embeds"] = [layer[first:end] for layer in features]
    return args, keywords | own
