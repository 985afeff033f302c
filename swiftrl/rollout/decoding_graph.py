"""Decoding steps as replays of a CUDA graph. A step launches about a thousand small kernels, which a GPU outruns.

A graph has fixed shapes. It goes on running the rows that have finished, as padding, and attends over more slots than
the rows have filled. It is captured again when it is too small, or twice as large as needed.
"""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from swiftrl.rollout import cuda_graph
from swiftrl.rollout.kv_cache import KVCache, StepShape

LENGTH_STEP = 256  # a graph's tokens a row are a multiple of this, or the cache's whole capacity
FEW_ROWS = 32  # a graph for fewer rows than this would be no faster

Forward = Callable[[Tensor, StepShape, Tensor], Tensor]  # from the tokens and `KVCache.indices` to the logits


class DecodingGraph:
    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        self._recorder = cuda_graph.Recorder(cache.device)
        self._replay: Callable[[], Tensor] | None = None
        self._has_new_rows = True

    def rows_added(self) -> None:
        """The cache's tensors have been replaced."""
        self._replay, self._has_new_rows = None, True

    def step(self, forward: Forward, tokens: Tensor) -> Tensor:
        cache, needed = self.cache, self.cache.step_shape
        if self._has_new_rows:  # more may join at the next step, and a capture costs as much as two steps
            self._has_new_rows = False
            return forward(tokens, needed, cache.on_device(cache.indices(needed)))
        if not self._replay or needed.length > self._shape.length or self._shape.rows >= 2 * max(FEW_ROWS, needed.rows):
            self._capture(forward, needed)
        assert self._replay
        self._tokens[: len(tokens)] = tokens
        self._indices.copy_(cache.on_device(cache.indices(self._shape)))
        return self._replay()[: len(tokens)]

    def _capture(self, forward: Forward, needed: StepShape) -> None:
        cache = self.cache
        shape = replace(needed, length=min(cache.capacity, -(-needed.length // LENGTH_STEP) * LENGTH_STEP))
        tokens, indices = cache.on_device([0] * shape.rows), cache.on_device(cache.indices(shape))
        self._shape, self._tokens, self._indices = shape, tokens, indices
        self._replay = self._recorder.capture(lambda: forward(tokens, shape, indices))
