"""Checks on vLLM that need the model's config and the device, and that run before any weights load."""

from dataclasses import replace

from datasets import Dataset

from swiftrl.errors import require
from swiftrl.model.source import ModelSource
from swiftrl.options.no_effect import OFFLOAD_FLAGS, notice_no_effect, switched_on
from swiftrl.options.options import Options
from swiftrl.options.zero import offloads
from swiftrl.rollout.vllm.remote import Servers, check_servers
from swiftrl.rollout.vllm.settings import is_cpu_build

CONTEXT_TURNS = 8  # that vLLM's context has room for, without --max_turns


def with_server_limits(options: Options, servers: Servers) -> Options:
    """The smallest of the servers' context sizes becomes the run's. Adapters are sent apart if all can take them."""
    options = replace(options, vllm_max_model_len=min(info["max_model_len"] for info in servers.values()))
    if "vllm_enable_lora" not in options.given and options.has_adapters and not options.use_dora:
        options = replace(options, vllm_enable_lora=all(info["max_lora_rank"] for info in servers.values()))
    return options


def check_engine(options: Options, source: ModelSource, servers: Servers) -> None:
    if not options.engine:
        return
    require(
        source.is_mergeable or options.trains,
        f"vLLM takes {options.model} only as a server. Leave out --infer_backend, or use `swiftrl deploy`.",
    )
    require(
        source.is_mergeable,
        f"{options.model} is quantised in a way that an update cannot be merged into. Leave out --use_vllm, or train "
        "the original model.",
    )
    check_servers(servers, source.config)
    if options.engine == "colocate":
        _check_colocated(options, source)


def _check_colocated(options: Options, source: ModelSource) -> None:
    require(
        options.use_cpu == is_cpu_build(),
        f"this runs on {'the CPU' if options.use_cpu else 'a GPU'}, and the installed vLLM is not built for that. "
        f"Leave out --{'use_vllm' if options.trains else 'infer_backend'}, to use the built-in sampler.",
    )
    heads = getattr(source.config.get_text_config(), "num_attention_heads", 0)
    width = options.vllm_tensor_parallel_size
    require(
        heads % width == 0, f"--vllm_tensor_parallel_size {width} does not divide the model's {heads} heads. Change it."
    )
    require(
        (options.vllm_max_model_len or 0) <= source.context_size,
        f"--vllm_max_model_len is beyond the model's context of {source.context_size}. Lower it, or leave it out.",
    )
    if options.use_cpu:
        notice_no_effect(options, True, switched_on(options, OFFLOAD_FLAGS), "on memory, since this run is on the CPU")
        return
    for flag, what in (("offload_model", "param"), ("offload_optimizer", "optimizer")):
        if getattr(options, flag):
            notice_no_effect(options, offloads(options, what), flag, "where DeepSpeed or FSDP2 offloads already")


def context_needed(options: Options, source: ModelSource, datasets: list[Dataset | None]) -> int:
    """The smallest context that fits the data. vLLM does not start unless its KV cache holds one full context."""
    if options.vllm_max_model_len:
        return options.vllm_max_model_len
    most = min(source.context_size, (options.max_length or source.context_size) + options.max_completion_length)
    if options.streaming or options.eval_use_evalscope:
        return most
    column = "prompt" if options.row_kind == "prompts" else "input_ids"  # GKD's rows start with the prompt
    batches = (batch for rows in datasets if rows for batch in rows.select_columns(column).iter(1000))
    longest = max(len(prompt) for batch in batches for prompt in batch[column])
    if not options.has_agent:
        return min(source.context_size, longest + options.max_completion_length)
    # The first observation stands for the tools' schemas, or for the prompt that an environment writes.
    turns = 1 if options.completion_length_limit_scope == "total" else options.max_turns or CONTEXT_TURNS
    return min(most, longest + turns * (options.max_observation_length + options.max_completion_length))
