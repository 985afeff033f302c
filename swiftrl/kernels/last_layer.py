"""Of the last layer's output only the states that predict a scored token are read, so the others are not computed."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from swiftrl.packing.attention import KEYWORD, SegmentAttention


class LastLayer:
    """Hooks on that layer's attention and MLP. Unlike hooks on the layer, they run again in a checkpoint's replay."""

    def __init__(self, attention: Any, mlp: Any) -> None:
        self._read: Tensor | None = None
        self._shape: tuple[int, ...] | None = None
        self.hooks: list[RemovableHandle] = [
            attention.register_forward_pre_hook(self._enter, with_kwargs=True),
            mlp.register_forward_pre_hook(self._select, with_kwargs=True),
            mlp.register_forward_hook(self._spread),
        ]

    def _enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        attention, self._read = kwargs.get(KEYWORD), None
        if not isinstance(attention, SegmentAttention) or attention.read is None or not len(attention.read):
            return None  # not every MLP can take no tokens
        self._read = attention.read
        return args, kwargs | {KEYWORD: partial(attention, last_layer=True)}

    def _select(self, mlp: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An MLP that takes more than the states may take something for each token."""
        self._shape = None
        if self._read is not None and len(args) == 1 and not kwargs:
            self._shape = args[0].shape
            return (args[0].index_select(1, self._read),), kwargs
        return None

    def _spread(self, mlp: Any, args: tuple[Any, ...], output: Any) -> Any:
        if self._shape is None:
            return None
        states, *others = output if isinstance(output, tuple) else (output,)
        states = states.new_zeros(self._shape).index_copy(1, self._read, states)
        return (states, *others) if isinstance(output, tuple) else states
