"""Makes glibc keep freed memory for the next forward pass on a CPU, as torch's allocator does on a GPU."""

import ctypes
import os
import platform

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # glibc's numbers for these settings
USERS_OWN = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "GLIBC_TUNABLES"}
LARGEST_KEPT = 32 * 2**20  # bytes, and the most that glibc takes


def keep_freed_memory() -> None:
    """Stop glibc from returning freed pages, which the kernel would zero again. A user's own settings are kept."""
    if platform.libc_ver()[0] != "glibc" or USERS_OWN & os.environ.keys():
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(MMAP_THRESHOLD, LARGEST_KEPT)
    mallopt(TRIM_THRESHOLD, -1)  # never


def limit_kernel_cache() -> None:
    """oneDNN keeps a kernel for each of 1,024 shapes. Packed rows seldom repeat one, so memory would only grow."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def trim_heap() -> None:
    """Give the memory that was kept back to the kernel."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
