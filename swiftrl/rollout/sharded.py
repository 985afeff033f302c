"""The built-in sampler under ZeRO-3."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from swiftrl import ranks
from swiftrl.packing.probes import evaluating, probe_tokens
from swiftrl.rollout.engine import Completion, Request, Sampling
from swiftrl.rollout.sampler import Sampler


class GatheredSampler:
    """Each rank samples from whole weights, which it holds for the length of a rollout."""

    def __init__(self, sampler: Sampler, whole: Callable[[], AbstractContextManager[None]]) -> None:
        self.sampler, self.whole = sampler, whole
        sampler.call = sampler.model.forward  # DeepSpeed leaves one hook on the outermost module, and it waits for all

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        with self.whole():
            return self.sampler.generate(requests, sampling)


class LockstepSampler:
    """Weights stay sharded, and each layer is gathered for each token. A rank that has finished makes idle passes."""

    def __init__(self, sampler: Sampler, engine: Any) -> None:
        self.sampler, self.engine = sampler, engine
        sampler.call, sampler.merge = self._call, False

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        completions = self.sampler.generate(requests, sampling)
        ids = probe_tokens(self.sampler.model, 1)[None]
        with evaluating(self.sampler.model):
            ranks.run_dummy_forwards(lambda: self._idle_pass(ids))
        return completions

    def _call(self, **inputs: Any) -> Any:
        ranks.announce_forward()
        return self.engine(**inputs)

    def _idle_pass(self, ids: torch.Tensor) -> None:
        self.engine(input_ids=ids, position_ids=torch.zeros_like(ids), use_cache=False)
