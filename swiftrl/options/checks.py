"""Checks across flags. They open nothing, so they hold for --print_config too."""

import codecs
import os
import re

from swiftrl.console import notice
from swiftrl.data.weights import parse_loss_scale
from swiftrl.errors import UserError, did_you_mean, require
from swiftrl.options import environment
from swiftrl.options.batches import check_groups
from swiftrl.options.flag import json_object
from swiftrl.options.options import GRPO, Options, flags_in
from swiftrl.options.topics.rlhf import LOSSES
from swiftrl.options.topics.unbuilt import ZERO_PRESETS
from swiftrl.options.topics.vision import VisionFlags

ADAPTER_SHAPE = """
    lora_rank lora_alpha target_modules target_regex target_parameters modules_to_save lora_bias use_rslora use_dora
    init_weights
"""
FREEZING = """
    freeze_parameters freeze_parameters_regex freeze_parameters_ratio trainable_parameters trainable_parameters_regex
    trainable_layers
"""


def check(options: Options) -> None:
    _check_data(options)
    if options.command == "data":
        return
    _check_model(options)
    _check_training(options)
    if options.method != "sft":
        _check_rlhf(options)
    if options.method == "grpo":
        _check_grpo(options)
        check_groups(options)
    _notice_idle_flags(options)


def _check_data(options: Options) -> None:
    require(options.dataset, "--dataset is missing. Give a file, a folder or a hub id.")
    require(
        all(isinstance(name, str) for name in options.columns.values()),
        """--columns maps names to names, as in '{"answer": "solution"}'.""",
    )
    for name in ("model_name", "model_author"):
        require(len(getattr(options, name)) <= 2, f"--{name} takes one or two values. Quote a value that holds spaces.")
    try:
        "".encode(codecs.lookup(options.dataset_encoding or "utf-8").name)
    except LookupError:
        raise UserError(f"--dataset_encoding {options.dataset_encoding} is unknown. Try gb18030 or cp1252.") from None
    environment.media_numbers()
    base, modifiers = parse_loss_scale(options.loss_scale)
    require(
        options.method == "sft" or (base != "all" and set(modifiers) <= {"ignore_empty_think"}),
        f"--loss_scale {options.loss_scale} is for sft. In rlhf use last_round or default.",
    )
    require(
        options.truncation_strategy != "split" or options.method == "sft",
        "--truncation_strategy split is for pt and sft. Use delete or left.",
    )
    require(
        options.method != "grpo" or options.truncation_strategy in ("left", "delete"),
        f"--truncation_strategy {options.truncation_strategy} would cut the end off a prompt. Use left or delete.",
    )


def _check_model(options: Options) -> None:
    lora = options.tuner_type == "lora"
    require(not (options.bf16 and options.fp16), "--bf16 and --fp16 are both true. Keep one.")
    require(len(options.adapters) <= 1, "--adapters takes one folder. Give the one to continue training.")
    require(lora or not options.adapters, "--adapters continues a LoRA run, but --tuner_type is full. Leave out one.")
    require(lora or not options.quant_method, "quantised weights cannot be trained. Use --tuner_type lora.")
    require(not options.quant_method or options.quant_bits in (4, 8), "--quant_method bnb needs --quant_bits 4 or 8.")
    require(
        not options.new_special_tokens or not lora or options.modules_to_save or options.adapters,
        "--new_special_tokens with LoRA would leave the new embeddings untrained. "
        "Add `--modules_to_save embed_tokens lm_head`.",
    )
    require(options.trainable_layers != 0, "--trainable_layers 0 would train nothing. Give another number.")
    for name in ("target_regex", "freeze_parameters_regex", "trainable_parameters_regex"):
        try:
            re.compile(getattr(options, name) or "")
        except re.error as error:
            raise UserError(f"--{name} is not a regular expression: {error}. Mend it.") from None
    if (zero := options.deepspeed) and zero.lstrip().startswith("{"):
        json_object("deepspeed", zero)
    elif zero and zero not in ZERO_PRESETS and not zero.endswith(".json") and not os.path.exists(zero):
        raise UserError(f"--deepspeed {zero} is neither a preset nor a JSON file.{did_you_mean(zero, ZERO_PRESETS)}")


def _check_training(options: Options) -> None:
    require(options.max_steps != 0, "--max_steps 0 would train nothing. Give a positive number, or leave it out.")
    require(not options.streaming or options.max_steps > 0, "--streaming cannot count epochs. Add --max_steps.")
    require(not (options.warmup_ratio and options.warmup_steps), "give --warmup_ratio or --warmup_steps, not both.")
    require(
        options.padding_free or not options.share_prefix,
        "--share_prefix true needs packed rows. Leave out --padding_free false.",
    )
    for name in ("logging_steps", "save_steps", "eval_steps"):
        require(getattr(options, name) < 1 or getattr(options, name) % 1 == 0, f"--{name} above 1 must be whole.")
    for name in ("eval_on_start", "load_best_model_at_end", "early_stop_interval"):
        require(
            options.has_validation or not getattr(options, name),
            f"--{name} needs validation data. Add --val_dataset or --split_dataset_ratio.",
        )
    weighted = set(parse_loss_scale(options.loss_scale)[1]) - {"ignore_empty_think"}
    require(
        bool(weighted) + options.enable_dft_loss + bool(options.label_smoothing_factor) <= 1,
        "a weighted --loss_scale, --enable_dft_loss and --label_smoothing_factor do not combine. Keep one.",
    )
    require(
        not options.group_by_length or (options.method == "sft" and not options.packing and not options.streaming),
        "--group_by_length is for sft without --packing and --streaming. Leave it out: padding costs nothing.",
    )


def _check_rlhf(options: Options) -> None:
    method, losses = options.method, LOSSES.get(options.method, ())
    require(
        set(options.loss_type) <= set(losses) and (method == "dpo" or len(options.loss_type) <= 1),
        f"--loss_type {' '.join(options.loss_type)} is not a loss of {method}. "
        + (f"Use one of: {', '.join(losses)}." if losses else "Leave it out."),
    )
    require(
        not options.loss_weights or len(options.loss_weights) == len(options.loss_type),
        "--loss_weights needs one value for each --loss_type.",
    )
    require(method != "dpo" or options.beta > 0, "DPO learns nothing with --beta 0. Use a value above 0, such as 0.1.")
    for name in ("enable_dft_loss", "label_smoothing_factor", "neftune_noise_alpha", "new_special_tokens"):
        require(not getattr(options, name), f"--{name} is for sft. Leave it out.")
    # The reference is the model with its adapters off, which these would no longer be.
    require(options.lora_bias == "none", "--lora_bias all would train the reference model too. Leave it out in rlhf.")
    require(
        options.init_weights in ("true", "gaussian", "orthogonal"),
        f"with --init_weights {options.init_weights} the reference would not be the starting policy. Leave it out.",
    )


def _check_grpo(options: Options) -> None:
    rewards = options.reward_funcs + options.reward_model
    require(
        rewards or options.teacher_model or options.teacher_model_server,
        "GRPO needs a reward. Add --reward_funcs, such as `--reward_funcs accuracy`.",
    )
    require(
        len(options.reward_weights) == len(rewards),
        f"--reward_weights has {len(options.reward_weights)} values for {len(rewards)} rewards "
        f"({' '.join(rewards)}). Give one for each.",
    )
    require(
        len(options.reward_model_plugin) in (0, len(options.reward_model)),
        "--reward_model_plugin needs one name for each --reward_model.",
    )
    require(options.temperature > 0, "at --temperature 0 a group's completions are all the same. Use a value above 0.")
    require(all(options.stop_words), "--stop_words holds an empty word, which would end every reply. Remove it.")
    require(
        not (options.use_vllm and options.vllm_mode == "colocate")
        or options.world_size % options.vllm_tensor_parallel_size == 0,
        f"--vllm_tensor_parallel_size {options.vllm_tensor_parallel_size} does not divide the {options.world_size} "
        "processes. Change it, or NPROC_PER_NODE.",
    )


def notice_idle_media_settings(options: Options, model_type: str | None) -> None:
    """Once the model is known. `model_type` is None if it takes no pictures."""
    idle = list(environment.media_settings())
    if model_type is None:
        idle += [f"--{name}" for name in flags_in(VisionFlags) if name in options.given]
    else:
        idle = [name for name in idle if name in environment.QWEN_ONLY.split() and not model_type.startswith("qwen")]
    if idle:
        notice(f"{', '.join(idle)}: no effect, since the model {'is not Qwen' if model_type else 'takes only text'}.")


def _notice_idle_flags(options: Options) -> None:
    def idle(condition: object, names: str, reason: str) -> None:
        if condition and (given := [f"--{name}" for name in names.split() if name in options.given]):
            notice(f"{', '.join(given)}: no effect {reason}.")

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
