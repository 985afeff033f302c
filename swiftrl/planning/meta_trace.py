"""Running a model that has no weights, and counting what the run takes.

A hollow weight is one zero, viewed in the weight's shape. Products with it are not computed, but all else is, so
routers and masks, which the meta device cannot run, work as they do in training.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}  # each matmul's left operand index


@functools.cache
def _zero(dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype)


def _hollow(like: Tensor) -> Tensor:
    """A broadcast zero. `.data` gives it its own version counter, so that writing to one does not affect the others."""
    return _zero(like.dtype).expand(like.shape).data


def _is_hollow(tensor: Tensor) -> bool:
    return tensor.untyped_storage() is _zero(tensor.dtype).untyped_storage()


def hollow_out(model: nn.Module) -> None:
    """Move a model from the meta device to the CPU, with hollow weight matrices."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            hollow = _hollow(weight)
            setattr(module, name, nn.Parameter(hollow if weight.ndim > 1 else hollow.clone(), weight.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))


class TensorBytes(TorchDispatchMode):
    """Tracks the live and peak bytes of the tensors that are created inside this mode."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        result = self.run(function, inputs, args, kwargs or {})
        older = {id(_owner(tensor)) for tensor in inputs}
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and id(_owner(tensor)) not in older:
                self.count(tensor)
        return result

    def run(self, function: Callable[..., Any], inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def count(self, tensor: Tensor) -> None:
        owner = _owner(tensor)
        if not tensor.is_meta and (tensor.is_mkldnn or owner not in self._seen):
            size = tensor.numel() * tensor.element_size() if tensor.is_mkldnn else owner.nbytes()
            if not tensor.is_mkldnn:
                self._seen.add(owner)
            self._change(size)
            weakref.finalize(owner, self._change, -size)

    def _change(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _owner(tensor: Tensor) -> Any:
    return tensor if tensor.is_mkldnn else tensor.untyped_storage()


class DryRun(TensorBytes):
    def __init__(self) -> None:
        super().__init__()
        self.calls = self.flops = 0
        self.traffic = 0  # bytes read and written, but for weights

    def run(self, function: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        if function.is_view:
            return function(*args, **kwargs)
        if function is torch.ops.aten.addmm_.default:
            result = args[0]
        elif any(map(_is_hollow, inputs)):
            shapes = tree_map_only(Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), (args, kwargs))
            still_weights = all(_is_hollow(tensor) for tensor in inputs)
            result = function(*shapes[0], **{name: value for name, value in shapes[1].items() if name != "device"})
            result = tree_map_only(Tensor, _hollow if still_weights else _zeros_like, result)
        else:
            result = function(*args, **kwargs)
        if (left := PRODUCTS.get(function.overloadpacket.__name__)) is not None:
            self.flops += 2 * result.numel() * args[left].size(-1)
        moved = [leaf for leaf in (*inputs, *tree_leaves(result)) if isinstance(leaf, Tensor) and not _is_hollow(leaf)]
        self.calls += 1
        self.traffic += sum(tensor.nbytes for tensor in moved)
        return result


def _zeros_like(like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=like.dtype)
