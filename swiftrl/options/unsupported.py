"""Handles arguments that are not swiftrl's flags: those of ms-swift and transformers that we lack, and typos.

Each gets a notice or an error, unless its value asks for what swiftrl does anyway.
"""

from collections.abc import Collection, Mapping
from fnmatch import fnmatch

from swiftrl.console import notice
from swiftrl.errors import did_you_mean
from swiftrl.options.flag import BOOLEANS
from swiftrl.options.options import AFTER_TRAINING, FLAG_GROUPS, flags_in

# For each flag, the value that matches swiftrl's behaviour and is accepted silently.
AS_IT_IS: dict[str, str | bool] = {
    "do_train": True, "average_tokens_across_devices": True, "safe_serialization": True, "save_safetensors": True,
    "tuner_backend": "peft", "lora_dtype": "float32",
    "template_backend": "jinja", "train_sampling_strategy": "random",
    "num_beams": "1", "sampler_type": "sample", "eval_backend": "Native", "resume": True,
}  # fmt: skip

# Maps the reason why flags have no effect to the patterns of their names.
NO_EFFECT = {
    "text is tokenised before training, or with --streaming as it is read": "lazy_tokenize packing_num_proc",
    "extra columns never reach the model, and always reach the rewards": "remove_unused_columns label_names",
    "loss weights are always applied as they are": "is_binary_loss_scale",
    "the LM head only ever sees scored tokens": "use_logits_to_keep",
    "rows are packed, or else padded on the right": "padding_side",
    "--max_tokens_per_micro_batch splits the backward pass": "mini_batch_size",
    "where vLLM runs follows from --vllm_mode": "num_infer_workers vllm_device",
    "a server's engine is always the asynchronous one": "vllm_use_async_engine use_async_engine",
    "each model's config.json and chat template say what it is": (
        "ref_model_type reward_model_type teacher_model_type reward_template check_model"
    ),
    "--enable_channel_loss finds the channels in the data": "channels",
    "one optimizer makes the same update": "galore_optim_per_parameter",
    "nothing is compiled": "torch_compile*",
    "entropy and token counts are always logged": "log_entropy include_num_input_tokens_seen include_tokens_per_second",
    "evaluation runs if there is validation data, and keeps no logits": (
        "do_eval prediction_loss_only eval_accumulation_steps eval_do_concat_batches eval_use_gather_object "
        "batch_eval_metrics include_for_metrics bf16_full_eval fp16_full_eval"
    ),
    "this command samples nothing": "max_new_tokens temperature top_k top_p",
    "swiftrl keeps its own log; LOG_LEVEL=DEBUG adds the libraries'": (
        "log_level* log_on_each_node logging_nan_inf_filter skip_memory_metrics debug project trackio_* "
        "wandb_log_unique_prompts swanlab_lark_* swanlab_notification_method swanlab_webhook_url swanlab_secret"
    ),
    "it only tunes the plumbing, which swiftrl sets itself": (
        "dataloader_pin_memory dataloader_in_order dataloader_multiprocessing_context ddp_broadcast_buffers "
        "ddp_static_graph local_rank use_cache length_column_name max_shard_size bnb_4bit_quant_storage "
        "restore_callback_states_from_checkpoint enable_flattened_weight_sync use_reentrant_gc"
    ),
}

# Maps advice on what to do instead to the patterns of the unsupported flags' names.
UNSUPPORTED = {
    "Use --tuner_type lora, full, or one of PEFT's; docs/tuners.md lists them.": (
        "tuner_backend use_swift_lora adalora_* reft_* llamapro_* adapter_act adapter_length lora_ga_* use_unsloth "
        "use_badam"
    ),
    "Use --optim apollo_adamw.": "use_apollo",
    "Use GaLore's own --galore_rank, --galore_scale, --galore_proj_type and --galore_update_proj_gap.": "galore_*",
    "Leave it out: adapters are kept in float32.": "lora_dtype",
    "Use --deepspeed, --fsdp or --sequence_parallel_size; docs/scaling.md says which.": (
        "fsdp_* device_map max_memory parallelism_config accelerator_config use_ray device_groups"
    ),
    "Use --multi_turn_scheduler; docs/agents.md shows one.": "multi_turn_func",
    "Use --max_turns, which counts the model's replies.": "max_tool_calling_iterations",
    "Leave it out: each token is sampled freely.": "structured_outputs_regex num_beams",
    "Use the built-in sampler, or --use_vllm true.": "use_lmdeploy lmdeploy_*",
    "Leave it out, and pick a method with --rlhf_type.": "rlsd_* sdar_* advantage_reweight teacher_*",
    "Leave it out: the loss is the mean cross-entropy of the step's tokens.": "average_tokens_across_devices",
    "Save the changed model to a folder, and give that as --model.": "init_strategy resize_vocab",
    "Leave it out: the chat template renders each turn, and --chat_template gives another.": (
        "template_backend disable_ignore_empty_think"
    ),
    "Use --train_dataloader_shuffle or --group_by_length.": "train_sampling_strategy",
    "Use --max_new_tokens, --temperature and the other sampling flags.": "generation_*",
    "Give the flags themselves, or a config file.": "load_args load_data_args load_dataset_config",
    "Use --model or --adapters.": "ckpt_dir lora_modules",
    "Use --max_tokens_per_micro_batch.": "auto_find_batch_size",
    "Upload a checkpoint with `swiftrl export --push_to_hub true`.": "push_to_hub hub_*",
    "Use swanlab's own SWANLAB_* variables.": "swanlab_*",
    "Leave it out.": (
        "tools_prompt enable_jit_checkpoint use_flash_ckpt download_mode do_train safe_serialization save_safetensors"
    ),
}

NO_EFFECT_ON_SERVER = {"episodes run in the trainer, so give it there": "external_plugins enable_thinking max_length"}

# The same two tables, for the commands that use a trained model.
NO_EFFECT_AFTER = {
    "adapters are merged in memory, and `swiftrl export` writes the result": "merge_lora",
    "rows are calibrated one at a time": "quant_batch_size",
    "the command places the model itself; CUDA_VISIBLE_DEVICES chooses the GPUs": "device_map",
    "requests are not logged": "verbose log_interval",
    "the engine chooses it": "port max_batch_size",
    "vLLM gets merged weights": "vllm_enable_lora vllm_max_lora_rank",
    "the checkpoint says how it was trained": "tuner_type train_type",
}
UNSUPPORTED_AFTER = {
    "Export the model, then convert it with that format's own tools.": "to_mcore to_hf",
    "Quantise with `swiftrl export`, and give its result as --model.": "quant_method quant_bits",
    "Use `swiftrl data --output`.": "to_cached_dataset",
    "Add #ROWS to the name in --val_dataset.": "val_dataset_sample",
    "Give it to vLLM in --vllm_engine_kwargs.": "vllm_*",
    "Use --logprobs, or ask `swiftrl deploy` with vLLM.": "top_logprobs",
    "Give the teacher itself as --model.": "sampler_type",
    "Leave it out: an unfinished command resumes when it is repeated.": "cache_files resume",
    "Only EvalScope's own benchmarks run. Use `evalscope eval` on `swiftrl deploy`.": "eval_backend local_dataset",
    "Use --infer_backend transformers or vllm.": "sglang_* lmdeploy_*",
}


def is_known(name: str) -> bool:
    return bool(_answer(name, NO_EFFECT) or _answer(name, UNSUPPORTED))


def values_by_flag(words: list[str]) -> dict[str, list[str]]:
    """Group arguments as {flag name: its values}. Arguments before the first flag are dropped."""
    settings: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = settings[name] = [value] if equals else []
        else:
            values.append(word)
    return settings


def problems(words: list[str], command: str, known: Collection[str], forgiving: bool) -> list[str]:
    """Return an error for each argument that must stop the run, and give notices for those with no effect."""
    found = []
    if words and not words[0].startswith("--"):
        found.append(f"{words[0]!r} follows no flag that takes it. Quote a value that holds spaces.")
    for name, values in values_by_flag(words).items():
        text = " ".join(values) or "true"
        reason, suggestion = _answer(name, NO_EFFECT), _answer(name, UNSUPPORTED)
        if command in AFTER_TRAINING:
            reason = _answer(name, NO_EFFECT_AFTER) or reason
            suggestion = _answer(name, UNSUPPORTED_AFTER) or suggestion
        if command == "rollout":
            reason = _answer(name, NO_EFFECT_ON_SERVER) or reason
        if name in AS_IT_IS and AS_IT_IS[name] in (text, BOOLEANS.get(text.lower())):
            continue
        if reason:
            notice(f"--{name} has no effect: {reason}.")
        elif suggestion:
            if name in AS_IT_IS or text.lower() not in ("false", "none", "null"):  # switching it off is no error
                found.append(f"--{name} is not supported. {suggestion}")
        elif owner := next((other for other in ("rlhf", "sft") if name in flags_in(*FLAG_GROUPS[other])), None):
            found.append(f"--{name} is a flag of `swiftrl {owner}`, not of `swiftrl {command}`.")
        else:
            nearest = did_you_mean(name, known).replace("mean ", "mean --")
            complaint = f"there is no flag --{name}.{nearest or f' See `swiftrl {command} --help`.'}"
            if forgiving:
                notice(complaint)
            else:
                found.append(complaint)
    return found


def _answer(name: str, table: Mapping[str, str]) -> str | None:
    return next((text for text, patterns in table.items() if any(fnmatch(name, p) for p in patterns.split())), None)
