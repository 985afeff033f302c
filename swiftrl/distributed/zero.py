"""The DeepSpeed backend, and the config that it is started with."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from accelerate import Accelerator
from filelock import FileLock
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from transformers import PreTrainedModel, TrainingArguments
from transformers.integrations.deepspeed import HfDeepSpeedConfig, set_hf_deepspeed_config
from trl.models.utils import add_hooks, prepare_deepspeed, remove_hooks

from swiftrl.distributed import shards
from swiftrl.distributed.backend import Backend, ModelCall
from swiftrl.errors import UserError, first_line
from swiftrl.options.options import Options
from swiftrl.options.zero import check_zero, zero_config

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
PENDING_GRADIENTS = "ds_grads_remaining"  # ZeRO-3's attribute on each module


def deepspeed_settings(options: Options) -> dict[str, object]:
    """The config, checked once more now that the precision is known, and by DeepSpeed itself."""
    check_zero(options)
    if options.use_cpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.runtime.zero.config import get_zero_config

    try:
        get_zero_config(zero_config(options))
    except (ValueError, AssertionError) as error:
        details = " ".join(line.strip() for line in str(error).splitlines()[1:3]) or first_line(error)
        raise UserError(f"DeepSpeed refuses `zero_optimization` in --deepspeed. Fix it.\n  {details[:300]}") from None
    # `check_zero` has matched the config's batch sizes to the flags. With "auto", DeepSpeed gets the Trainer's: a
    # whole step as one batch, with no accumulation.
    return zero_config(options) | dict.fromkeys(BATCH_KEYS, "auto")


def teacher_settings(options: Options) -> dict[str, object]:
    """DeepSpeed's config for --teacher_deepspeed. Only stage 3 does anything to a model that does not train."""
    zero = zero_config(replace(options, deepspeed=options.teacher_deepspeed))["zero_optimization"]
    zero = {name: value for name, value in zero.items() if value != "auto" and name != "offload_optimizer"}
    return {
        "zero_optimization": zero if zero["stage"] == 3 else {"stage": 0},
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": bool(options.bf16)},
        "fp16": {"enabled": bool(options.fp16)},
    }


@contextmanager
def loading_teacher(options: Options, arguments: TrainingArguments) -> Iterator[None]:
    """transformers shards whichever model loads while a ZeRO-3 config is set, so the teacher's is set meanwhile."""
    if not options.teacher_deepspeed:
        yield
        return
    own = HfDeepSpeedConfig(teacher_settings(options))  # transformers keeps only a weak reference to it
    yield
    del own
    set_hf_deepspeed_config(arguments.hf_deepspeed_config)


def frozen_engine(teacher: PreTrainedModel, options: Options) -> nn.Module:
    import deepspeed
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    engine: nn.Module = deepspeed.initialize(model=teacher, config=teacher_settings(options))[0]
    engine.eval()
    for weight in teacher.get_output_embeddings().parameters():
        # Beside a student under ZeRO-3, TRL's kernels ask each weight of an LM head whether it has been gathered.
        vars(weight).setdefault("ds_status", ZeroParamStatus.AVAILABLE)
    return engine


class _BuildLock:
    """Before torch 2.14, a process that is killed while it compiles leaves a lock for which all later ones wait."""

    def __init__(self, path: str) -> None:
        self._lock = FileLock(f"{path}.swiftrl")  # the system releases this one when the process dies
        self.release = self._lock.release

    def try_acquire(self) -> bool:
        return bool(self._lock.acquire())


def join_ranks() -> None:
    """Start DeepSpeed's communication, which ZeRO-3 needs as the model loads. On CPUs accelerate does not."""
    import deepspeed
    from torch.utils import cpp_extension

    if hasattr(cpp_extension, "FileBaton"):
        cpp_extension.FileBaton = _BuildLock
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)
    # AutoTP would sum over CPU ranks in shared memory, which crashes unless DeepSpeed's own launcher has set that up.
    deepspeed.comm.comm.cdb.shm_vector_kernel_level = 0


class ZeroBackend(Backend):
    steps_optimizer = True
    engine: "DeepSpeedEngine"  # from `start` on: it exists only once training begins

    def __init__(self, accelerator: Accelerator, policy: nn.Module) -> None:
        super().__init__(accelerator, policy)
        self.shards_weights = self.is_stage_3 = accelerator.state.deepspeed_plugin.zero_stage == 3
        self._is_gathered = False

    def start(self, wrapped: "DeepSpeedEngine") -> None:
        self.engine = wrapped
        wrapped.optimizer.check_grad_overflow = True  # in float32, stages 1 and 2 would not check

    def prepare_trained(self, model: nn.Module) -> None:
        """DeepSpeed places the model itself, and keeps float32 copies of the weights."""

    def prepare_frozen(self, model: nn.Module) -> nn.Module:
        return prepare_deepspeed(model, self.accelerator)

    def micro_batch(self, wrapped: nn.Module, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def outlasting(self, model: ModelCall) -> ModelCall:
        """ZeRO-3 releases a module's weights when its count of pending gradients is 0, and each forward pass resets it.

        So the counts are put back when this pass's backward pass starts. Otherwise it would gather the whole model.
        """

        def call(*args: object, **keywords: object) -> dict[str, Tensor]:
            outputs = model(*args, **keywords)
            counts = {m: vars(m)[PENDING_GRADIENTS] for m in self.engine.modules() if PENDING_GRADIENTS in vars(m)}

            def restore(gradient: Tensor) -> None:
                for module, count in counts.items():
                    setattr(module, PENDING_GRADIENTS, count)

            register_multi_grad_hook(
                [output for output in outputs.values() if output.requires_grad], restore, mode="any"
            )
            return outputs

        return call if self.is_stage_3 and torch.is_grad_enabled() else model

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """DeepSpeed does not know how many micro-batches a step has, so it is told which one is the last."""
        self.engine.set_gradient_accumulation_boundary(is_last)
        self.engine.backward(loss, scale_wrt_gas=False)

    def step(self) -> bool:
        engine = self.engine
        if not engine.zero_optimization_stage() and not engine.fp16_enabled():
            # At stage 0 DeepSpeed does not check the gradients, and without mixed precision it reports no norm.
            gradients = [parameter.grad for parameter in engine.parameters() if parameter.grad is not None]
            engine._global_grad_norm = torch.nn.utils.get_total_norm(gradients)
            if not engine._global_grad_norm.isfinite():
                engine.zero_grad()
                return False
        engine.step()
        return bool(engine.was_step_applied())

    def needs_all_ranks(self, trained: bool) -> bool:
        return (self.is_stage_3 and not self._is_gathered) or (trained and torch.is_grad_enabled())

    @contextmanager
    def gather_full_params(self) -> Iterator[None]:
        """ZeRO-3's hooks are off meanwhile."""
        self.engine.empty_partition_cache()
        with shards.gathered(self.policy.parameters()):
            remove_hooks(self.engine)
            self._is_gathered = True
            try:
                yield
            finally:
                self._is_gathered = False
                add_hooks(self.engine)
