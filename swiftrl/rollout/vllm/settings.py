"""Flags as the arguments of vLLM's engine, for a colocated one and for a server alike. No torch."""

import os
from importlib.metadata import packages_distributions, version
from typing import Any

from swiftrl.console import notice
from swiftrl.options.options import Options

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM takes
BATCHED_TOKENS = 8192  # in one forward pass of a colocated engine
SAME_NAME = """
    gpu_memory_utilization max_model_len tensor_parallel_size max_num_seqs enable_prefix_caching enforce_eager
    enable_expert_parallel limit_mm_per_prompt
"""
# For an engine that gets its weights and its requests from swiftrl.
DRIVEN = {
    "worker_extension_cls": "swiftrl.rollout.vllm.worker.WorkerExtension",
    "generation_config": "vllm",  # or the model's own sampling defaults would leak in
    "logprobs_mode": "raw_logprobs",
    "mm_device_do_normalize": False,  # images arrive as the trainer's processor made them
}


def is_cpu_build() -> bool:
    return any("cpu" in name + version(name) for name in packages_distributions().get("vllm", ()))


def prepare_environment(options: Options) -> None:
    """Set the environment variables that vLLM reads as it starts."""
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    if is_cpu_build():
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")
        if options.vllm_gpu_memory_utilization:
            notice("--vllm_gpu_memory_utilization: no effect on a CPU, where VLLM_CPU_KVCACHE_SPACE gives it GiB.")


def engine_arguments(options: Options, defaults: dict[str, Any], lora_rank: int = 0) -> dict[str, Any]:
    """Flags win over `defaults`, and --vllm_engine_kwargs over both."""
    given = {name: getattr(options, f"vllm_{name}") for name in SAME_NAME.split()}
    arguments = defaults | {name: value for name, value in given.items() if value not in (None, {})}
    arguments |= {
        "trust_remote_code": options.trust_remote_code,
        "mm_processor_cache_gb": options.vllm_mm_processor_cache_gb or 0,
        **({} if options.command == "deploy" else DRIVEN),
    }
    if options.vllm_disable_cascade_attn:
        arguments["disable_cascade_attn"] = True
    if options.vllm_enable_lora:
        least = max(lora_rank, options.vllm_max_lora_rank)
        rank = next((rank for rank in LORA_RANKS if rank >= least), LORA_RANKS[-1])
        arguments |= {"enable_lora": True, "max_loras": len(options.served_adapters) or 1, "max_lora_rank": rank}
    if is_cpu_build() and "vllm_enforce_eager" not in options.given:
        arguments["enforce_eager"] = True  # compiling takes minutes there
    return arguments | options.vllm_engine_kwargs
