"""Recognising an OOM, and giving memory back after one."""

import gc

import torch

from swiftrl.model.allocator import trim_heap

# In the messages of CUDA, torch's CPU allocator, cuBLAS, C++ and oneDNN.
SIGNS = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "bad_alloc", "could not create a primitive")


def is_oom(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in SIGNS)


def release_memory() -> None:
    """Free cached memory. Call it outside the `except` block, whose traceback holds the failed step's tensors."""
    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()
