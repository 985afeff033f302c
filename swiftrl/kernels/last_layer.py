"""The last layer's output is read only at the output positions, so its other tokens are not computed."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.hooks import RemovableHandle

from swiftrl.packing import row_shard
from swiftrl.packing.attention import SegmentAttention
from swiftrl.packing.attention_interface import KEYWORD

Call = tuple[tuple[Tensor, ...], dict[str, object]]  # a module's arguments and keywords


class LastLayer:
    """Hooks on the layer's attention and MLP. Unlike hooks on the layer, gradient checkpointing runs them again."""

    def __init__(self, attention: nn.Module, mlp: nn.Module) -> None:
        self._index: Tensor | None = None  # of the tokens to compute
        self._shape: tuple[int, ...] | None = None  # of the MLP's input, if tokens were left out of it
        self.hooks: list[RemovableHandle] = [
            attention.register_forward_pre_hook(self._skip_queries, with_kwargs=True),
            mlp.register_forward_pre_hook(self._select, with_kwargs=True),
            mlp.register_forward_hook(self._scatter),
        ]

    def _skip_queries(self, module: nn.Module, args: tuple[Tensor, ...], keywords: dict[str, object]) -> Call | None:
        attention = keywords.get(KEYWORD)
        self._index = None
        if not isinstance(attention, SegmentAttention) or not attention.output_index:
            return None  # not every MLP can take zero tokens
        index = attention.output_index
        if isinstance(shard := keywords.get(row_shard.KEYWORD), row_shard.RowShard):  # the MLP has only its tokens
            index = [each - shard.start for each in index if 0 <= each - shard.start < shard.width] or [0]
        self._index = torch.tensor(index)
        return args, keywords | {KEYWORD: partial(attention, last_layer=True)}

    def _select(self, mlp: nn.Module, args: tuple[Tensor, ...], keywords: dict[str, object]) -> Call | None:
        self._shape = None
        if self._index is None or len(args) > 1 or keywords:  # a further argument may have an entry for each token
            return None
        self._index = self._index.to(args[0].device, non_blocking=True)
        self._shape = args[0].shape
        return (args[0].index_select(1, self._index),), keywords

    def _scatter(self, mlp: nn.Module, args: object, output: Tensor | tuple[Tensor, ...]) -> object:
        if self._shape is None or self._index is None:
            return None
        states, *others = output if isinstance(output, tuple) else (output,)
        # Checkpointing must not see what this saves. It would start to recompute earlier than on a rank without
        # outputs, and ZeRO-3 would then gather weights in another order there.
        with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            states = states.new_zeros(self._shape).index_copy(1, self._index, states)
        return (states, *others) if isinstance(output, tuple) else states
