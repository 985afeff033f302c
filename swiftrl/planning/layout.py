"""The choices that change a run's time and memory, and not what it learns."""

from dataclasses import dataclass, fields
from typing import Any

from swiftrl.options.options import Options


@dataclass(frozen=True)
class Layout:
    """All fields but the first two are flags. Each default is the value that saves no memory."""

    ranks: int
    servers: int = 0  # GPUs that only sample
    per_device_train_batch_size: int = 1
    gradient_accumulation_steps: int = 1
    max_tokens_per_micro_batch: int | None = None
    gradient_checkpointing: bool = False
    deepspeed: str | None = None
    zero_hpz_partition_size: int | None = None
    fsdp: str | None = None
    sequence_parallel_size: int = 1
    deepspeed_autotp_size: int = 1
    expert_parallel_size: int = 1
    offload_ref_model: bool = False
    offload_reward_model: bool = False
    offload_teacher_model: bool = False
    ds3_gather_for_generation: bool = True
    sampler_merge_weights: bool = True
    use_vllm: bool = False
    vllm_tensor_parallel_size: int = 1
    vllm_gpu_memory_utilization: float | None = None  # None gives vLLM the memory that the trainer leaves
    sleep_level: int = 0
    offload_optimizer: bool = False
    offload_model: bool = False
    move_model_batches: int | None = None

    @classmethod
    def of(cls, options: Options, servers: int = 1) -> "Layout":
        values: dict[str, Any] = {name: getattr(options, name) for name in KNOBS}
        values["gradient_checkpointing"] = options.gradient_checkpointing is not False  # until it has been chosen
        values["use_vllm"] = bool(options.engine)
        return cls(options.world_size, servers if options.engine == "server" else 0, **values)

    @property
    def sharding(self) -> str | None:
        return self.deepspeed or self.fsdp

    @property
    def model_parallel_size(self) -> int:
        """The ranks that run each micro-batch together."""
        return self.sequence_parallel_size * self.deepspeed_autotp_size

    @property
    def data_parallel_size(self) -> int:
        return self.ranks // self.model_parallel_size

    @property
    def splits_layers(self) -> bool:
        return self.deepspeed_autotp_size * self.expert_parallel_size > 1

    @property
    def colocated(self) -> bool:
        return self.use_vllm and not self.servers

    def differences(self, other: "Layout") -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != getattr(other, name)}


KNOBS = tuple(field.name for field in fields(Layout))[2:]
PLAIN = Layout(1)
