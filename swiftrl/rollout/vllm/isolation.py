"""vLLM changes settings of the whole process. These context managers keep the trainer's as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy
import torch


@contextmanager
def keeping_trainer_settings() -> Iterator[None]:
    """As it starts, vLLM seeds every random generator and turns TF32 off."""
    python, arrays = random.getstate(), numpy.random.get_state()
    precision = torch.backends.cuda.matmul.fp32_precision
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        yield
    random.setstate(python)
    numpy.random.set_state(arrays)
    torch.backends.cuda.matmul.fp32_precision = precision


class EngineStream:
    """vLLM moves the thread to a CUDA stream of its own, while ZeRO-3 waits only for the default stream."""

    def __init__(self, on_gpu: bool) -> None:
        self._stream = torch.cuda.current_stream() if on_gpu else None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Run on the stream that vLLM last chose, then return to the trainer's."""
        if self._stream is None:
            yield
            return
        trainers = torch.cuda.current_stream()
        if self._stream != trainers:  # vLLM creates its own stream only if it has seen no stream being set
            torch.cuda.synchronize()
            torch.cuda.set_stream(self._stream)
        try:
            yield
        finally:
            self._stream = torch.cuda.current_stream()
            if self._stream != trainers:
                torch.cuda.synchronize()
                torch.cuda.set_stream(trainers)
