"""Finding the differences between two commands that would change the result of training."""

import json
from collections.abc import Callable
from typing import Any

from swiftrl.options.groups.evaluation import BenchmarkFlags, PredictFlags
from swiftrl.options.groups.planning import AutoFlags
from swiftrl.options.groups.rlhf import PoolFlags
from swiftrl.options.groups.scale import EngineFlags, ParallelFlags, VllmFlags, ZeroFlags
from swiftrl.options.groups.training import CheckingFlags, OutputFlags, SpeedFlags
from swiftrl.options.no_effect import ADAPTER_SHAPE
from swiftrl.options.options import flags_in

Record = dict[str, Any]  # as in args.json
BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "loading_ranks")
# Flags that may differ. The data's fingerprint stands in for its paths, and the global batch for its factors.
HARMLESS = {
    *flags_in(OutputFlags, SpeedFlags, CheckingFlags, AutoFlags, PoolFlags, ZeroFlags, EngineFlags, VllmFlags), *BATCH,
    *flags_in(PredictFlags, BenchmarkFlags, ParallelFlags), "do_predict", "teacher_deepspeed",
    "format_version", "swiftrl_version", "auto_parallel_flags", "steps_per_generation", "resume_from_checkpoint",
    "resume_only_model", "ignore_data_skip", "dataset", "val_dataset", "cached_dataset", "cached_val_dataset",
    "dataset_dir", "custom_dataset_info", "dataset_num_proc", "load_from_cache_file", "strict", "use_cpu", "use_hf",
    "trust_remote_code", "external_plugins", "custom_register_path", "log_completions", "num_generations_eval",
    "log_rollout_offpolicy_metrics", "sampler_merge_weights", "offload_ref_model", "offload_reward_model",
    "offload_teacher_model", "precompute_ref_log_probs", "vit_gradient_checkpointing", "template", "model_type",
    "sampler_max_num_seqs", "template_time", "tool_timeout", "episode_timeout", "sandbox_timeout", "sandbox_memory",
    "sampler_cuda_graphs",
} - {"async_generate", "metric_for_best_model", "greater_is_better"}  # fmt: skip
# Flags that may differ between ranks. Those that are taken out would make ranks wait at different collectives.
HARMLESS_AMONG_RANKS = {"env"} | HARMLESS - {
    *flags_in(ZeroFlags), *BATCH, "max_tokens_per_micro_batch", "gradient_checkpointing", "use_vllm", "vllm_mode",
    "vllm_tensor_parallel_size", "sleep_level", "move_model_batches", "logging_steps", "logging_strategy", "save_steps",
    "save_strategy", "eval_steps", "eval_strategy", *flags_in(PredictFlags, ParallelFlags), "teacher_deepspeed",
}  # fmt: skip
TITLES = {
    "data_fingerprint": "the data",
    "target_fingerprint": "the data's labels, loss weights or media",
    "weights": "the model's files",
    "batch": "the global batch",
    "env": "the media variables",
    "command": "the command",
    "checkpoint": "the checkpoint",
}


def differences(
    before: Record, now: Record, harmless: set[str] = HARMLESS, plain: Callable[[Any], Any] = lambda value: value
) -> list[str]:
    """Return a line for each difference. A setting that only one of the records has is ignored."""
    # A loaded adapter brings its own shape, which a run records once the weights have loaded.
    own = {*ADAPTER_SHAPE.split(), "lora_dropout"} if now.get("adapters") else set()
    if before.get("data_fingerprint") != now.get("data_fingerprint"):
        own.add("target_fingerprint")  # the changed data already explains it
    if "swiftrl_version" in before:  # a release without this flag had no scaling
        before = {"rope_scaling": None} | before
    before, now = (record | _batch(record) for record in (before, now))
    return [
        f"{TITLES.get(name, f'--{name}')}: {_shown(before[name])}, against {_shown(value)}"
        for name, value in now.items()
        if name in before and name not in harmless | own and plain(before[name]) != plain(value)
    ]


def _batch(record: Record) -> Record:
    size, steps, world_size, loading_ranks = map(record.get, BATCH)
    ranks = loading_ranks or world_size
    return {"batch": size * steps * ranks} if type(size) is type(steps) is type(ranks) is int else {}


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)[:120].strip('"')
