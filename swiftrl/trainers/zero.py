"""What training under DeepSpeed needs beyond transformers' own integration."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from filelock import FileLock
from trl.models.utils import add_hooks, remove_hooks

from swiftrl.errors import UserError, first_line, require
from swiftrl.model import shards
from swiftrl.options.options import Options
from swiftrl.options.zero import check_zero, zero_config


def deepspeed_settings(options: Options) -> dict[str, Any]:
    """The config, checked once more now that the precision is known, and by DeepSpeed itself."""
    check_zero(options)
    require(
        options.torch_dtype == "float32" or options.bf16 or options.fp16,
        f"DeepSpeed trains {options.torch_dtype} weights in mixed precision only. Leave out --bf16 and --fp16.",
    )
    if options.use_cpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.runtime.zero.config import get_zero_config

    try:
        get_zero_config(zero_config(options))
    except (ValueError, AssertionError) as error:
        details = " ".join(line.strip() for line in str(error).splitlines()[1:3]) or first_line(error)
        raise UserError(f"DeepSpeed refuses `zero_optimization` in --deepspeed. Mend it.\n  {details[:300]}") from None
    return zero_config(options)


class _BuildLock:
    """Before torch 2.14, a process that is killed while it compiles leaves a lock for which all later ones wait."""

    def __init__(self, path: str) -> None:
        self._lock = FileLock(f"{path}.swiftrl")  # which the system frees
        self.release = self._lock.release

    def try_acquire(self) -> bool:
        return bool(self._lock.acquire())


def join_ranks() -> None:
    """On CPU ranks accelerate starts torch's process group alone, and ZeRO-3 shards as the model loads."""
    import deepspeed
    from torch.utils import cpp_extension

    if hasattr(cpp_extension, "FileBaton"):
        cpp_extension.FileBaton = _BuildLock
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)


class Zero:
    """A trainer's DeepSpeed engine, which exists once training begins."""

    def __init__(self, engine: Any, policy: Any) -> None:
        self.engine, self.policy = engine, policy
        self.shards_weights = engine.zero_optimization_stage() == 3
        self._whole = False
        engine.optimizer.check_grad_overflow = True  # in float32, stages 1 and 2 would not

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        """Pieces are not DeepSpeed's micro-batches, so it is told which is the last, and divides by nothing."""
        self.engine.set_gradient_accumulation_boundary(last)
        self.engine.backward(loss, scale_wrt_gas=False)

    def step(self) -> bool:
        """Whether the weights changed. With gradients that are not finite, they do not."""
        engine = self.engine
        if not engine.zero_optimization_stage() and not engine.fp16_enabled():
            # Here DeepSpeed does not look, and without mixed precision it reports no norm.
            gradients = [parameter.grad for parameter in engine.parameters() if parameter.grad is not None]
            engine._global_grad_norm = torch.nn.utils.get_total_norm(gradients)
            if not engine._global_grad_norm.isfinite():
                engine.zero_grad()
                return False
        engine.step()
        return bool(engine.was_step_applied())

    def needs_all_ranks(self, trained: bool) -> bool:
        """Whether a layer must now run on every rank or none: to gather its weights, or to reduce its gradients."""
        return (self.shards_weights and not self._whole) or (trained and torch.is_grad_enabled())

    def warm_up(self, engine: Callable[..., Any], calls: list[dict[str, Any]]) -> None:
        """Only within its engine's call does ZeRO-3 learn of weights that are read from outside their layer."""
        with torch.no_grad():
            for inputs in calls * self.shards_weights:
                engine(**inputs)

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Whole weights on every rank, and no hooks, so that each rank may go its own way."""
        self.engine.empty_partition_cache()
        with shards.gathered(self.policy.parameters()):
            remove_hooks(self.engine)
            self._whole = True
            try:
                yield
            finally:
                self._whole = False
                add_hooks(self.engine)
