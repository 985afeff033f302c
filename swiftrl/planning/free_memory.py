"""The host memory that this process can still take, under every limit that applies to it. No torch."""

import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Cgroup:
    limit: int
    used: int  # without the page cache, which the kernel frees when it must


def cgroups() -> list[Cgroup]:
    """The limits of a container or a Slurm job: this process's cgroup and those above it, in version 2 or 1."""
    found = []
    lines = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers == "memory":
            root, limit, usage, prefix = CGROUPS / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
        elif not controllers:
            root, limit, usage, prefix = CGROUPS, "memory.max", "memory.current", ""
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / level for level in (own, *own.parents)):
            with suppress(OSError, ValueError):  # a level may be hidden from a container, or have the limit "max"
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cache = sum(int(stats.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                found.append(Cgroup(int((folder / limit).read_text()), int((folder / usage).read_text()) - cache))
    return found


def host_total() -> int:
    return min([psutil.virtual_memory().total, *(cgroup.limit for cgroup in cgroups())])


def host_headroom(ranks: int, with_swap: bool = False) -> int:
    """The bytes that each of a node's `ranks` can still allocate."""
    machine = psutil.virtual_memory().available + (psutil.swap_memory().free if with_swap else 0)
    shared = min([machine, *(cgroup.limit - cgroup.used for cgroup in cgroups())])
    own = psutil.Process().memory_info()
    used = {resource.RLIMIT_AS: own.vms, resource.RLIMIT_DATA: getattr(own, "data", 0)}
    limits = {kind: resource.getrlimit(kind)[0] for kind in used}
    left = [limit - used[kind] for kind, limit in limits.items() if limit != resource.RLIM_INFINITY]
    return max(0, min([shared // ranks, *left]))


def host_budget(ranks: int) -> int:
    """The bytes that this rank may use in all: its headroom plus what it already holds."""
    own = psutil.Process().memory_info()
    return host_headroom(ranks) + own.rss - getattr(own, "shared", 0)


@contextmanager
def raising_on_host_oom(ranks: int) -> Iterator[None]:
    """Make an allocation beyond the free memory raise. Linux would grant it, and kill the process once it is used."""
    if sys.platform != "linux":
        yield
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + host_headroom(ranks, with_swap=True)
    resource.setrlimit(resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
