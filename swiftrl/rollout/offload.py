"""Freeing GPU memory for a while: the trainer's for the engine, and a frozen model's between its uses."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from swiftrl.distributed import shards
from swiftrl.runs.clock import PhaseClock


def model_tensors(models: Iterable[nn.Module]) -> list[Tensor]:
    return [tensor for model in models for p in model.parameters() for tensor in _tensors_of(p)]


def _tensors_of(parameter: Tensor) -> list[Tensor]:
    """Under ZeRO-3 a small weight stays whole beside its shard."""
    return [shards.local(parameter), *([parameter.data] if shards.under_zero3(parameter) else [])]


def optimizer_tensors(optimizer: object, models: Iterable[nn.Module]) -> list[Tensor]:
    """The optimizer's moments, and under DeepSpeed its float32 weights and gradients; not the models' weights."""
    found: list[object] = []
    while optimizer is not None:  # through accelerate's wrapper and DeepSpeed's
        own = vars(optimizer)
        found += own.get("grad_partitions_flat_buffers", {}).values()
        for weights, state in own.get("state", {}).items():
            found += [weights, *state.values()]
        optimizer = own.get("optimizer")
    weights = {tensor.untyped_storage().data_ptr() for tensor in model_tensors(models)}
    tensors = [shards.local(t) if shards.under_fsdp(t) else t for t in found if isinstance(t, Tensor)]
    return [t for t in tensors if t.ndim and t.untyped_storage().data_ptr() not in weights]


@contextmanager
def offloaded(tensors: Iterable[Tensor], device: torch.device, clock: PhaseClock, collect: bool) -> Iterator[None]:
    """Keep these tensors' bytes on the CPU for a while.

    Their storages are emptied and refilled in place, so the views into them that DeepSpeed and DDP hold stay valid.
    """
    storages = [t.untyped_storage() for t in tensors if t.device.type == device.type and t.numel()]
    movable = {storage.data_ptr(): storage for storage in storages if storage.resizable()}.values()
    copies: list[tuple[torch.UntypedStorage, list[Tensor]]] = []
    try:
        with clock.phase("offload"):
            for storage in movable:
                pinned = partial(torch.empty, dtype=torch.uint8, pin_memory=device.type == "cuda")
                copies.append((storage, [pinned(len(block)).copy_(block) for block in _blocks(storage, device)]))
                storage.resize_(0)
            if collect:
                gc.collect()
            torch.cuda.empty_cache()
        yield
    except (torch.OutOfMemoryError, GeneratorExit):
        copies.clear()  # the run ends, and there may be no room to put them back
        raise
    finally:
        with clock.phase("offload"):
            for storage, blocks in copies:
                storage.resize_(sum(map(len, blocks)))
                for block, copy in zip(_blocks(storage, device), blocks, strict=True):
                    block.copy_(copy)


def _blocks(storage: torch.UntypedStorage, device: torch.device) -> list[Tensor]:
    """Its bytes, as views whose sizes are powers of two. torch rounds each pinned allocation up to the next one."""
    size = storage.nbytes()
    sizes = [1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1]
    return list(torch.empty(0, dtype=torch.uint8, device=device).set_(storage).split(sizes))


class CpuOffloader:
    """Frozen models that stay on the CPU between their uses."""

    def __init__(self, device: torch.device, clock: PhaseClock) -> None:
        self.device = device
        self.clock = clock
        self._offloaded: dict[nn.Module, ExitStack] = {}

    def add(self, model: nn.Module) -> None:
        self._offloaded[model] = ExitStack()
        self._offloaded[model].enter_context(offloaded(model_tensors([model]), self.device, self.clock, collect=False))

    @contextmanager
    def on_device(self, *models: nn.Module) -> Iterator[None]:
        """Bring these models back for the length of the context. Those that are not offloaded are left alone."""
        restored = [model for model in models if model in self._offloaded]
        for model in restored:
            self._offloaded.pop(model).close()
        yield
        for model in restored:
            self.add(model)
