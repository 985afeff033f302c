"""The changes to torch and TRL that make the simulated GPU visible. SIMULATED_GPUS is the number of GPUs."""

import os
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch._dynamo  # it inspects torch.cuda as it is imported
from torch.nn.attention import varlen

from tests.simulated_cuda.kernels import TritonKernel, flash_attention
from tests.simulated_cuda.modes import Calls
from tests.simulated_cuda.state import gpu

NAME = "NVIDIA H100 (simulated)"


def nothing(*args, **kwargs):
    pass


class NoDeviceSwitch(nullcontext):
    def __init__(self, *args, **kwargs):
        super().__init__()


class Event:
    """The GPU has reached an event once the host has launched something after it, as when launches limit speed."""

    def record(self, stream=None):
        self.launches = gpu.launches.total()

    def query(self):
        return gpu.launches.total() > self.launches

    def synchronize(self):
        gpu.synchronise()


def patch_cuda():
    properties = partial(SimpleNamespace, name=NAME, major=9, minor=0, multi_processor_count=132, clock_rate=1980000)
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: gpu.count,  # as once CUDA has started, CUDA_VISIBLE_DEVICES no longer changes it
        "current_device": lambda: 0,
        "is_bf16_supported": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "get_device_name": lambda: NAME,
        "get_device_capability": lambda: (9, 0),
        "get_device_properties": lambda: properties(
            total_memory=gpu.total, memory_clock_rate=2619000, memory_bus_width=5120
        ),
        "get_per_process_memory_fraction": lambda: 1.0,
        "mem_get_info": lambda: (gpu.free, gpu.total),
        "memory_allocated": lambda: gpu.allocated,
        "memory_reserved": lambda: gpu.allocated,
        "max_memory_allocated": lambda: gpu.peak,
        "max_memory_reserved": lambda: gpu.peak,
        "reset_peak_memory_stats": lambda: setattr(gpu, "peak", gpu.allocated),
        "synchronize": gpu.synchronise,
        "get_rng_state": lambda: torch.zeros(1),
        "get_rng_state_all": list,
    }
    answers |= dict.fromkeys(["set_device", "empty_cache", "manual_seed", "manual_seed_all", "set_rng_state"], nothing)
    answers["set_sync_debug_mode"] = nothing
    for name, answer in answers.items():
        for module in (torch.cuda, torch.cuda.random):
            if hasattr(module, name):
                setattr(module, name, lambda *args, answer=answer, **kwargs: answer())
    torch.cuda.device, torch.cuda.Event, torch.cuda.current_stream = NoDeviceSwitch, Event, nothing
    torch.optim.Optimizer._accelerator_graph_capture_health_check = nothing
    torch.optim.Optimizer._cuda_graph_capture_health_check = nothing


def patch_autocast():
    """The CPU's autocast plays CUDA's."""

    def on_cpu(device):
        return "cpu" if device == "cuda" else device

    start = torch.autocast.__init__
    torch.autocast.__init__ = lambda self, device_type, *args, **kw: start(self, on_cpu(device_type), *args, **kw)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        function = getattr(torch, name)
        setattr(torch, name, lambda device="cpu", function=function: function(on_cpu(device)))


def patch_backward():
    """Python code in a backward pass, such as a checkpoint's recomputation, must see the devices too."""
    run = torch.autograd._engine_run_backward

    def run_with_devices(*args, **kwargs):
        with Calls():
            return run(*args, **kwargs)

    torch.autograd._engine_run_backward = run_with_devices
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}


def patch_kernels():
    from trl.kernels import chunked_divergence, chunked_logprob

    varlen.varlen_attn = flash_attention
    chunked_logprob._forward_kernel = TritonKernel(chunked_logprob._forward_tile)
    chunked_logprob._backward_kernel = TritonKernel(chunked_logprob._backward_tile)
    chunked_logprob._MM_OUT_DTYPE = chunked_divergence._MM_OUT_DTYPE = False
    chunked_divergence._use_triton = lambda device: False


class Recorder:
    """In place of a CUDA graph the function is called again, with the same padding and the same tensors."""

    def __init__(self, device):
        pass

    def capture(self, run):
        return run


def patch_graphs():
    from swiftrl.rollout import cuda_graph

    cuda_graph.Recorder = Recorder


def install():
    gpu.count = int(os.environ.get("SIMULATED_GPUS", 1))
    patch_cuda()
    patch_autocast()
    patch_backward()
    patch_kernels()
    patch_graphs()
