"""Notices for flags that were given, and that the other flags or the model leave with nothing to do."""

from functools import partial

from swiftrl.console import notice
from swiftrl.options import environment
from swiftrl.options.options import GRPO, Options, flags_in
from swiftrl.options.topics.scale import EngineFlags, VllmFlags
from swiftrl.options.topics.vision import VisionFlags
from swiftrl.options.zero import zero_stage

ADAPTER_SHAPE = """
    lora_rank lora_alpha target_modules target_regex target_parameters modules_to_save lora_bias use_rslora use_dora
    init_weights
"""
FREEZING = """
    freeze_parameters freeze_parameters_regex freeze_parameters_ratio trainable_parameters trainable_parameters_regex
    trainable_layers
"""
HANDOVER = "sleep_level offload_model offload_optimizer gc_collect_after_offload"


def notice_idle(options: Options, condition: object, names: str, reason: str) -> None:
    if condition and (given := [f"--{name}" for name in names.split() if name in options.given]):
        notice(f"{', '.join(given)}: no effect {reason}.")


def switched_on(options: Options, names: str) -> str:
    """Recipes spell out `--sleep_level 0` and `--offload_model false`, which ask for nothing."""
    return " ".join(name for name in names.split() if getattr(options, name))


def notice_idle_media_settings(options: Options, model_type: str | None) -> None:
    """Once the model is known. `model_type` is None if it takes no pictures."""
    idle = list(environment.media_settings())
    if model_type is None:
        idle += [f"--{name}" for name in flags_in(VisionFlags) if name in options.given]
    else:
        idle = [name for name in idle if name in environment.QWEN_ONLY.split() and not model_type.startswith("qwen")]
    if idle:
        notice(f"{', '.join(idle)}: no effect, since the model {'is not Qwen' if model_type else 'takes only text'}.")


def notice_idle_flags(options: Options) -> None:
    idle = partial(notice_idle, options)
    method, full = options.method, options.tuner_type == "full"
    idle(True, "template", "here: the tokenizer's own chat template is used, and --chat_template gives another")
    idle(True, "model_type", "here: the model's config.json says what it is")
    idle(method == "dpo", " ".join(flags_in(*GRPO)), "in DPO")
    idle(method != "sft", "acc_strategy", "outside sft")
    idle(method in ("sft", "dpo"), "response_prefix", "without sampling")
    idle(method == "grpo", "packing packing_length", "in GRPO, whose batches count completions")
    idle(method == "grpo" and not options.dataloader_drop_last, "dataloader_drop_last", "in GRPO")
    idle(not options.packing and method != "grpo", "packing_length", "without --packing")
    idle(full, f"{ADAPTER_SHAPE} lora_dropout lorap_lr_ratio", "with --tuner_type full")
    idle(not full, FREEZING, "with --tuner_type lora")
    idle(options.adapters, ADAPTER_SHAPE, "with --adapters, which brings its own shape")
    named = options.adapters or options.target_regex or "all-linear" not in options.target_modules
    idle(named and not full, "freeze_vit freeze_aligner freeze_llm", "where adapters are loaded, or placed by name")
    idle(options.target_regex, "target_modules", "with --target_regex")
    idle(
        options.quant_bits != 4,
        "bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_compute_dtype",
        "without 4 bits",
    )
    idle(options.padding_free, "attn_impl", "in the language model: packed rows pick their own attention kernel")
    idle(not options.has_validation, "eval_strategy eval_steps per_device_eval_batch_size", "without validation data")
    idle(options.val_dataset, "split_dataset_ratio val_size", "with --val_dataset")
    idle(options.streaming, "dataloader_num_workers train_dataloader_shuffle", "with --streaming")
    idle(not options.streaming, "shuffle_buffer_size", "without --streaming")
    idle(options.max_steps > 0, "num_train_epochs", "with --max_steps")
    idle(options.lr_scheduler_type == "constant", "warmup_ratio warmup_steps", "with a constant schedule")
    _notice_idle_scale_flags(options)


def _notice_idle_scale_flags(options: Options) -> None:
    def idle(condition: object, names: str, reason: str) -> None:
        notice_idle(options, condition, switched_on(options, names), reason)

    if options.command == "rollout":
        return idle(not options.vllm_enable_lora, "vllm_max_lora_rank", "without --vllm_enable_lora")
    unsharded, engine = zero_stage(options) not in (3, None), options.engine
    idle(unsharded, "zero_hpz_partition_size", "without ZeRO-3")
    gathering = "ds3_gather_for_generation" * (not options.ds3_gather_for_generation)
    notice_idle(
        options,
        unsharded or engine or options.method != "grpo",
        gathering,
        "unless the built-in sampler runs under ZeRO-3",
    )
    if options.method != "grpo":
        return None
    idle(not engine, " ".join(flags_in(VllmFlags, EngineFlags)), "without --use_vllm true")
    idle(engine == "server", HANDOVER, "with a server, which has its own GPUs")
    own = flags_in(EngineFlags).keys() - {"vllm_enable_lora"}
    idle(engine == "server", " ".join(sorted(own)), "here: give that to `swiftrl rollout`")
    idle(engine == "colocate", " ".join(name for name in flags_in(VllmFlags) if "server" in name), "when colocated")
    idle(engine == "server", "vllm_server_pass_dataset", "here: rewards run in the trainer, and get every column")
    idle(engine == "server" and options.vllm_server_base_url, "vllm_server_host vllm_server_port", "beside a URL")
    idle(engine and unsharded, "move_model_batches", "without ZeRO-3: weights are sent a layer at a time")
    idle(engine == "colocate" and not options.vllm_enable_lora, "vllm_max_lora_rank", "without --vllm_enable_lora")
    offloading = options.offload_model or options.offload_optimizer
    idle(engine == "colocate" and not offloading, "gc_collect_after_offload", "with nothing offloaded")
    notice_idle(options, engine, "sampler_merge_weights", "with vLLM")
    idle(not options.rollout_importance_sampling_mode, "rollout_importance_sampling_threshold", "without a correction")
