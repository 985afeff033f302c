"""Flags about sharding, parallelism and vLLM."""

from typing import Any

from swiftrl.options.flag import DERIVED, flag, flag_group

ZERO_PRESETS = ("zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")
FSDP_PRESETS = ("fsdp2", "fsdp2_offload")


@flag_group
class ZeroFlags:
    """DeepSpeed"""

    deepspeed: str | None = flag(None, f"A ZeRO preset ({', '.join(ZERO_PRESETS)}), a JSON file, or JSON.")
    ds3_gather_for_generation: bool = flag(
        True, "Under ZeRO-3 and FSDP2, gather the weights for the built-in sampler. False is much slower."
    )
    zero_hpz_partition_size: int | None = flag(
        None, "Under ZeRO-3, keep a second copy sharded over this many ranks, such as a node's.", least=1
    )


@flag_group
class ParallelFlags:
    """FSDP2, and sequence, tensor and expert parallelism"""

    fsdp: str | None = flag(
        None,
        f"A preset ({', '.join(FSDP_PRESETS)}), or a config file of ms-swift or accelerate. In place of DeepSpeed.",
    )
    fsdp_config: dict[str, Any] = flag({}, "FSDP's settings, as transformers takes them.")
    sequence_parallel_size: int = flag(1, "Ranks that split each packed row between them.", least=1)
    deepspeed_autotp_size: int = flag(1, "Ranks that split each layer of a dense model between them.", least=1)
    expert_parallel_size: int = flag(
        1, "Ranks that split a mixture's experts between them.", least=1,
        aliases=("deepspeed_autoep_size", "expert_model_parallel_size"),
    )  # fmt: skip


@flag_group
class EngineFlags:
    """vLLM: the engine"""

    vllm_gpu_memory_utilization: float | None = flag(
        None, "vLLM's share of GPU memory. Default: colocated, what the plan gives it; 0.9 in a server.",
        above=0, most=1, aliases=("gpu_memory_utilization",),
    )  # fmt: skip
    vllm_max_model_len: int | None = flag(
        None, "Most tokens in a prompt and its completion. Default: colocated, what the data needs; else the model's.",
        least=2,
    )  # fmt: skip
    vllm_tensor_parallel_size: int = flag(1, "GPUs per engine.", least=1, aliases=("tensor_parallel_size",))
    vllm_max_num_seqs: int | None = flag(
        None, "Sequences that vLLM decodes at once. Default: colocated, its part of a rollout.", least=1,
        aliases=("max_num_seqs",),
    )  # fmt: skip
    vllm_enable_lora: bool = flag(False, "Send vLLM the language model's adapters as they are, not merged.")
    vllm_max_lora_rank: int = flag(16, "vLLM's largest LoRA rank. Colocated, it is raised to fit.", least=1)
    vllm_enable_prefix_caching: bool = flag(True, "Let a group share its prompt.", aliases=("enable_prefix_caching",))
    vllm_enforce_eager: bool = flag(
        False, "Compile nothing: a quicker start, slower steps.", aliases=("enforce_eager",)
    )
    vllm_enable_expert_parallel: bool = flag(False, "Spread an MoE's experts over vLLM's GPUs.")
    vllm_disable_cascade_attn: bool = flag(False, "Switch off vLLM's cascade attention.")
    vllm_mm_processor_cache_gb: float | None = flag(None, "Size of vLLM's processed-media cache. Default: 0.", least=0)
    vllm_limit_mm_per_prompt: dict[str, Any] = flag(
        {}, "Media per prompt that vLLM reserves memory for.", aliases=("limit_mm_per_prompt",)
    )
    vllm_engine_kwargs: dict[str, Any] = flag(
        {}, "Further arguments of vLLM's engine. They win over the flags.", aliases=("engine_kwargs",)
    )


@flag_group
class VllmFlags:
    """vLLM: training with it"""

    use_vllm: bool = flag(False, "Sample with vLLM, not with the built-in sampler.")
    vllm_mode: str = flag(
        "colocate", "In each rank, or in `swiftrl rollout`. A server's address implies that.",
        choices=("colocate", "server"),
    )  # fmt: skip
    sleep_level: int = flag(
        0, "Colocated, between rollouts: 1 frees vLLM's KV cache and offloads its weights, 2 discards the weights.",
        least=0, most=2,
    )  # fmt: skip
    offload_model: bool = flag(False, "Colocated: offload the policy and the reference while vLLM samples.")
    offload_optimizer: bool = flag(False, "Colocated: offload the optimizer state while vLLM samples.")
    gc_collect_after_offload: bool = flag(False, "Run Python's garbage collector after offloading.")
    move_model_batches: int | None = flag(
        None, "Gather sharded layers for vLLM in this many batches. Default: one layer at a time.", least=1
    )
    vllm_server_host: list[str] = flag([], "The servers' hosts. Default: 127.0.0.1.")
    vllm_server_port: list[int] = flag([8000], "Their ports, or one for all.", least=1, most=65535)
    vllm_server_base_url: list[str] = flag([], "Their URLs, in place of hosts and ports.")
    vllm_server_group_port: list[int] = flag(
        [], "For each, the first rank's port for NCCL. Default: a free one.", least=1, most=65535
    )
    vllm_server_timeout: float = flag(240, "Seconds to wait for a server that does not answer.", above=0)
    vllm_server_pass_dataset: bool = flag(
        False, "Expect the reward from an environment that the server names. Plugins always get every column."
    )
    async_generate: bool = flag(False, "With a server: sample the next rollout while this one trains.")


@flag_group
class CorrectionFlags:
    """Rollout correction: GRPO and PPO"""

    rollout_importance_sampling_mode: str | None = flag(
        DERIVED,
        "Weight each token by how much likelier the trainer finds it. Default: None; token_truncate with "
        "--async_generate.",
        choices=("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
    )
    rollout_importance_sampling_threshold: float = flag(2, "The cap on that weight.", above=0)
    log_rollout_offpolicy_metrics: bool = flag(False, "Log the sampler-trainer mismatch, even with no correction.")


@flag_group
class ServerFlags:
    """The server"""

    host: str = flag("127.0.0.1", "The address to listen on. Beyond loopback, `rollout` needs a key.")
    port: int = flag(8000, "The port.", least=1, most=65535)
    api_key: str | None = flag(None, "The key that clients must give. Default: VLLM_API_KEY, which `ps` does not show.")
    served_model_name: str | None = flag(None, "The model's name on the OpenAI routes.")
    vllm_data_parallel_size: int = flag(1, "Engines behind the port.", least=1)
