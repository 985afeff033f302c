"""How busy the GPU is, from NVML."""

import threading
from collections.abc import Callable
from functools import partial

import torch


class Utilisation:
    """Polls NVML in a thread, since each reading covers only the last fraction of a second."""

    def __init__(self, read: Callable[[], float], interval: float = 0.2) -> None:
        self._readings: list[float] = []
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, args=(read, interval), daemon=True).start()

    @classmethod
    def of(cls, device: torch.device) -> "Utilisation | None":
        if device.type != "cuda":
            return None
        try:
            torch.cuda.utilization(device)
        except Exception:  # the driver's library is missing, or the GPU is a MIG slice
            return None
        return cls(partial(torch.cuda.utilization, device))

    def take(self) -> list[float]:
        """Return the percentages read since the last call."""
        readings, self._readings = self._readings, []
        return readings

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, read: Callable[[], float], interval: float) -> None:
        while not self._stopped.wait(interval):
            self._readings.append(read())
