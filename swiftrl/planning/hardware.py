"""The devices to plan for: named by --gpus, given as numbers, or detected. Nothing here imports torch."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace

import pynvml

from swiftrl.errors import UserError, require
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.planning.free_memory import host_budget, host_total

GIB = 2**30
PCIE = 12.0  # GB/s that a collective reaches without NVLink
GPUS_PER_NODE = 8


@dataclass(frozen=True)
class GpuSpec:
    name: str
    gib: float
    tflops: float  # dense, in half precision
    tflops_float32: float
    bandwidth: float  # of its memory, in GB/s
    link: float  # GB/s that a collective reaches inside a node
    capability: float


# The vendors' figures; memory is what the driver reports. A name without a size means its first entry.
GPU_SPECS = [
    GpuSpec("T4-16GB", 14.7, 65, 8, 320, PCIE, 7.5),
    GpuSpec("V100-32GB", 31.7, 125, 15, 900, 110, 7.0),
    GpuSpec("V100-16GB", 15.7, 125, 15, 900, 110, 7.0),
    GpuSpec("RTX3090-24GB", 23.6, 71, 35, 936, PCIE, 8.6),
    GpuSpec("RTX4090-24GB", 23.6, 165, 82, 1008, PCIE, 8.9),
    GpuSpec("RTX5090-32GB", 31.3, 209, 104, 1792, 2 * PCIE, 12.0),
    GpuSpec("A10-24GB", 22.0, 125, 31, 600, PCIE, 8.6),
    GpuSpec("L4-24GB", 22.0, 121, 30, 300, PCIE, 8.9),
    GpuSpec("A40-48GB", 44.4, 150, 37, 696, PCIE, 8.6),
    GpuSpec("A6000-48GB", 47.4, 155, 38, 768, PCIE, 8.6),
    GpuSpec("L20-48GB", 44.4, 119, 60, 864, PCIE, 8.9),
    GpuSpec("L40S-48GB", 44.4, 362, 91, 864, PCIE, 8.9),
    GpuSpec("A100-80GB", 79.2, 312, 19, 2039, 220, 8.0),
    GpuSpec("A100-40GB", 39.4, 312, 19, 1555, 220, 8.0),
    GpuSpec("A800-80GB", 79.2, 312, 19, 2039, 150, 8.0),
    GpuSpec("H20-96GB", 95.0, 148, 44, 4000, 330, 9.0),
    GpuSpec("H100-80GB", 79.2, 989, 67, 3350, 330, 9.0),
    GpuSpec("H800-80GB", 79.2, 989, 67, 3350, 160, 9.0),
    GpuSpec("H200-141GB", 139.8, 989, 67, 4800, 330, 9.0),
    GpuSpec("B200-180GB", 178.3, 2250, 75, 7700, 650, 10.0),
]
UNKNOWN = GpuSpec("GPU", 0, 312, 19, 2039, PCIE, 8.0)  # an A100's speed
CORE = GpuSpec("CPU", 0, 0.2, 0.1, 20, 1.5, 0)  # one core, and ranks that talk over loopback
SPEC = re.compile(r"(?:(\d{1,6})x)?(?:([a-z]+\d+[a-z]?|\d{4}|cpu)(?:-|$))?(?:(\d{1,4}(?:\.\d+)?)gi?b?)?(-pcie)?")


@dataclass(frozen=True)
class Cluster:
    gpu: GpuSpec
    per_node: int
    nodes: int
    host_gib: float  # RAM per node
    network: float = 25.0  # GB/s that a collective reaches across nodes
    taken: float = 0  # bytes of the fullest device that other programs hold, or that a limit withholds

    @property
    def free(self) -> float:
        return self.gpu.gib * GIB - self.taken

    @property
    def devices(self) -> int:
        return self.per_node * self.nodes

    @property
    def is_cpu(self) -> bool:
        return not self.gpu.capability

    def of_size(self, devices: int) -> "Cluster":
        """A cluster of `devices` such GPUs, with at least as much host RAM for each."""
        per_node = min(devices, max(self.per_node, GPUS_PER_NODE))
        host = self.host_gib * max(1, per_node / self.per_node)
        return replace(self, per_node=per_node, nodes=math.ceil(devices / per_node), host_gib=host)

    def __str__(self) -> str:
        nodes = f"{self.nodes} nodes of " if self.nodes > 1 else ""
        link = ""
        if self.per_node > 1 and not self.is_cpu:
            link = ", NVLink" if self.gpu.link > 4 * PCIE else ", PCIe"
        return f"{nodes}{self.per_node} x {self.gpu.name}{link}"


def cluster_of(options: Options) -> Cluster:
    """Build the cluster that the flags of `swiftrl plan` describe, and detect whatever they leave out."""
    nodes = options.nodes or environment.count("NNODES")
    cluster = _named(options.gpus, nodes) if options.gpus else detected(options.use_cpu, nodes)
    numbers = {"tflops": options.gpu_tflops, "bandwidth": options.gpu_bandwidth, "link": options.link_bandwidth}
    gpu = replace(cluster.gpu, **{name: value for name, value in numbers.items() if value})  # type: ignore[arg-type]
    host, network = options.host_memory or cluster.host_gib, options.network_bandwidth or cluster.network
    return replace(cluster, gpu=gpu, host_gib=host, network=network)


def _named(text: str, nodes: int) -> Cluster:
    parsed = SPEC.fullmatch(text.lower().replace(" ", ""))
    count, name, gib, pcie = parsed.groups() if parsed else [None] * 4
    if name == "cpu":
        return _cpu(int(count or 1) or 1, nodes)
    gpu = _known(name, float(gib or 0)) if name else UNKNOWN
    if not gpu or not (name or float(gib or 0)) or (count and not int(count)):
        raise UserError(
            f"--gpus {text} is not understood. Give a count and a GPU, such as 8xV100-16GB, or a count and a size, "
            f"such as 2x48GB.\nKnown GPUs: {' '.join(gpu.name for gpu in GPU_SPECS)}."
        )
    if gib and not gpu.name.endswith(f"-{float(gib):g}GB"):
        gpu = replace(gpu, name=f"{gpu.name.partition('-')[0]}-{float(gib):g}GB", gib=0.98 * float(gib))
    per_node = int(count or environment.count("NPROC_PER_NODE"))
    if per_node > 2 * GPUS_PER_NODE:
        require(nodes == 1, f"with --nodes, --gpus counts one node's GPUs, and {per_node} is too many. Give fewer.")
        require(per_node % GPUS_PER_NODE == 0, f"{per_node} GPUs fill no nodes of 8. Give one node's, and --nodes.")
        per_node, nodes = GPUS_PER_NODE, per_node // GPUS_PER_NODE
    return Cluster(replace(gpu, link=PCIE) if pcie else gpu, per_node, nodes, per_node * max(64, 2 * gpu.gib))


def _known(name: str, gib: float) -> GpuSpec | None:
    kind = [gpu for gpu in GPU_SPECS if gpu.name.lower().partition("-")[0] in (name, f"rtx{name}")]
    return min(kind, key=lambda gpu: abs(gpu.gib - gib) if gib else 0, default=None)


def detected(use_cpu: bool, nodes: int) -> Cluster:
    """Detect this machine's devices through NVML, so that `plan` does not initialise CUDA."""
    try:
        if not use_cpu and (gpus := _visible_gpus()):
            fullest = min(gpus, key=lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).free)
            memory = pynvml.nvmlDeviceGetMemoryInfo(fullest)
            major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(fullest)
            gpu = like(pynvml.nvmlDeviceGetName(fullest), memory.total / GIB, major + minor / 10)
            gpu = replace(gpu, link=max(gpu.link, 50) if _has_nvlink(gpus[0]) else PCIE)
            return Cluster(gpu, len(gpus), nodes, host_total() / GIB, taken=memory.used)
    except pynvml.NVMLError:  # there is no driver, or it does not report memory, as with MIG
        pass
    cpu = _cpu(environment.ranks_a_node(), nodes)
    return replace(cpu, taken=max(0, cpu.free - host_budget(cpu.per_node)))


def _visible_gpus() -> list[object]:
    pynvml.nvmlInit()
    gpus = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    names = tuple(filter(None, visible.replace(" ", "").split(",")))
    return [
        gpu for index, gpu in enumerate(gpus) if str(index) in names or pynvml.nvmlDeviceGetUUID(gpu).startswith(names)
    ]


def _has_nvlink(gpu: object) -> bool:
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        with suppress(pynvml.NVMLError):  # the GPU has no such link
            if pynvml.nvmlDeviceGetNvLinkState(gpu, link):
                return True
    return False


def like(name: str, gib: float, capability: float) -> GpuSpec:
    """Make a spec from the driver's description of a GPU, with the speeds of the known GPU of that name."""
    known = next(filter(None, (_known(word, gib) for word in re.split(r"[ -]", name.lower()))), UNKNOWN)
    return replace(known, name=name.removeprefix("NVIDIA "), gib=gib, capability=capability)


def _cpu(ranks: int, nodes: int) -> Cluster:
    cores = environment.cores() / ranks
    host = host_total() / GIB
    speeds = CORE.tflops * cores, CORE.tflops_float32 * cores, CORE.bandwidth * min(cores, 8)
    return Cluster(GpuSpec("CPU", host / ranks, *speeds, CORE.link, 0), ranks, nodes, host, CORE.link)
