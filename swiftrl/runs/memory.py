"""Measuring a run's peak memory."""

import resource
import sys

import torch


class PeakMemory:
    def __init__(self, device: torch.device, beside_vllm: bool) -> None:
        """This must be created before vLLM starts.

        torch counts the memory that a sleeping vLLM has released, and misses a KV cache that vLLM allocates itself. So
        with colocated vLLM, the peak is the largest drop in the free memory that the driver reports.
        """
        self.device = device
        self.planned_gib: float | None = None
        self._from_driver = beside_vllm and device.type == "cuda"
        self._start = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() if self._from_driver else 0
        self._peak = 0

    def reset(self) -> None:
        """Forget the GPU memory used by the trial passes before step 1."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def sample(self) -> None:
        if self._from_driver:
            self._peak = max(self._peak, self._start - torch.cuda.mem_get_info()[0])

    @property
    def gib(self) -> float:
        self.sample()
        if self._from_driver:
            peak = self._peak
        elif self.device.type == "cuda":
            peak = torch.cuda.max_memory_reserved()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return round(peak / 2**30, 2)
