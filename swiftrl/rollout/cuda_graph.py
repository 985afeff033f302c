"""Recording a function's kernels as a CUDA graph, so that the host launches them all with one call."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import linear

LEAST_FREE = 1 / 4  # of the GPU's memory


class Recorder:
    """Its graphs share their memory, so only the latest may be replayed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graph: torch.cuda.CUDAGraph | None = None
        self._pool = torch.cuda.MemPool()

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`run` computes nothing yet. Each call of the result repeats it on the same tensors, with their new values."""
        free, total = torch.cuda.mem_get_info(self.device)
        if free < total * LEAST_FREE:  # a graph cannot use the blocks that the allocator has cached from training
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        # A cast that autocast has cached could be freed while the graph still reads it.
        autocast = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        # `torch.cuda.graph` would also wait for the GPU and empty the allocator's cache, at every capture.
        with torch.cuda.stream(_capture_stream(self.device)), autocast:
            graph.capture_begin(cast(Any, self._pool.id), capture_error_mode="thread_local")
            try:
                output = run()
            finally:
                graph.capture_end()
        self._graph, self._output = graph, output
        return self._replay

    def _replay(self) -> Tensor:
        assert self._graph
        self._graph.replay()
        return self._output.clone()

    def __del__(self) -> None:
        """The pool gives its memory back only if nothing uses it any more."""
        self._graph, self._output = None, torch.empty(0)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream. It is allocated here, or it would hold on to a graph's memory."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        square = torch.ones(8, 8, device=device)
        linear(square @ square, square, square[0])
    return stream


@contextmanager
def raising_on_sync() -> Iterator[None]:
    """A graph cannot hold code that waits for the GPU. Here such code raises, before it can spoil a capture."""
    with warnings.catch_warnings(action="ignore"):  # torch calls the setting a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
