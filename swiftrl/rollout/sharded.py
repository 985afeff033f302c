"""The built-in sampler, when the weights are sharded."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn

from swiftrl.distributed import collectives, shards
from swiftrl.packing.probes import evaluating, probe_tokens
from swiftrl.rollout.engine import Engine, Sampling, Session
from swiftrl.rollout.sampler import Sampler


class GatheredSampler(Engine):
    """Each rank samples from the full weights, which it holds for the length of a rollout."""

    def __init__(self, sampler: Sampler, gather_full_params: Callable[[], AbstractContextManager[None]]) -> None:
        self.sampler = sampler
        self.gather_full_params = gather_full_params
        if shards.under_zero3(next(sampler.model.parameters())):
            # This skips the one hook that DeepSpeed leaves on the outermost module, which would wait for all ranks.
            sampler.call = sampler.model.forward
        else:  # FSDP2's hooks stay on every layer, and wait for its own streams
            sampler.cuda_graphs = False

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[Session]:
        with self.gather_full_params(), self.sampler.session(sampling) as session:
            yield session


class LockstepSampler(Engine):
    """Weights stay sharded, and each layer is gathered for each token. A rank that has finished runs dummy passes."""

    def __init__(self, sampler: Sampler, engine: nn.Module) -> None:
        self.sampler = sampler
        self.engine = engine
        sampler.call = self._call
        sampler.merge = sampler.cuda_graphs = False

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[Session]:
        with self.sampler.session(sampling) as session:
            yield session
        ids = probe_tokens(self.sampler.model, 1)[None]
        with evaluating(self.sampler.model):
            collectives.run_dummy_forwards(lambda: self._dummy_forward(ids))

    def _call(self, **inputs: object) -> object:
        collectives.announce_forward()
        return self.engine(**inputs)

    def _dummy_forward(self, ids: torch.Tensor) -> None:
        self.engine(input_ids=ids, position_ids=torch.zeros_like(ids), use_cache=False)
