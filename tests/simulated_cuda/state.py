"""Which storages are on the simulated GPU, how much they hold, and how often the host has waited for it."""

import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

NOT_CALLERS = (str(Path(__file__).parent), str(Path(torch.__file__).parent), contextmanager.__code__.co_filename)


@dataclass
class Gpu:
    count: int = 1  # that are visible
    total: int = 80 * 2**30
    taken: int = 0  # by other processes
    hidden: int = 0  # bytes that cannot be allocated, though the driver reports them free, as after fragmentation
    allocated: int = 0
    peak: int = 0
    syncs: Counter = field(default_factory=Counter)  # by the line of code that caused them
    launches: Counter = field(default_factory=Counter)  # by operator
    in_kernel: bool = False

    @property
    def free(self):
        return self.total - self.taken - self.allocated

    def allocate(self, storage):
        size = storage.nbytes()
        if size > self.free - self.hidden:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB.")
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._release, size)

    def _release(self, size):
        self.allocated -= size

    def synchronise(self):
        if self.in_kernel:
            return
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(NOT_CALLERS):
            frame = frame.f_back
        self.syncs[f"{'/'.join(Path(frame.f_code.co_filename).parts[-3:])}:{frame.f_lineno}"] += 1

    def launch(self, name):
        if not self.in_kernel:
            self.launches[name] += 1

    @contextmanager
    def kernel(self, name):
        """Python that plays one kernel counts as one launch, and may read values without a synchronisation."""
        self.launch(name)
        outer, self.in_kernel = self.in_kernel, True
        try:
            yield
        finally:
            self.in_kernel = outer


gpu = Gpu()


def tensors_in(*values):
    """This runs several times for every operator, and torch's `tree_leaves` would take most of a test's time."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple | dict):
            tensors += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return tensors


def device_of(tensor):
    """ "cuda", "cpu", or None for a tensor that was made inside C++, which suits both."""
    return getattr(_storage(tensor), "simulated_device", None)


def tag(result, device, overwrite=False):
    for tensor in tensors_in(result):
        storage = _storage(tensor)
        old = getattr(storage, "simulated_device", None)
        if storage is not None and old != device and (overwrite or old is None):
            if device == "cuda":
                gpu.allocate(storage)
            storage.simulated_device = device
    return result


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # transformers builds some masks with vmap
            tensor = torch._C._functorch.get_unwrapped(tensor)
        if tensor.is_meta or tensor.is_mkldnn or tensor.layout != torch.strided:
            return None
        return tensor.untyped_storage()
