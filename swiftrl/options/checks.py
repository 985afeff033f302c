"""Checks across flags. They open no model or data set, so they also run under --print_config."""

import codecs
import os
import re

from swiftrl.errors import UserError, require
from swiftrl.options import environment
from swiftrl.options.agents import check_agent
from swiftrl.options.batches import check_groups
from swiftrl.options.checks_infer import check_use
from swiftrl.options.engines import check_engine
from swiftrl.options.extensions import check_extensions
from swiftrl.options.loss_scale import parse_loss_scale
from swiftrl.options.methods import check_method, check_reward_flags
from swiftrl.options.no_effect import notice_unused_flags
from swiftrl.options.options import Options
from swiftrl.options.parallel import check_parallel
from swiftrl.options.rope import check_rope_scaling
from swiftrl.options.tasks import check_task
from swiftrl.options.tuners import check_tuner
from swiftrl.options.zero import check_zero


def check(options: Options, planning: bool = False) -> None:
    check_rope_scaling(options)
    if options.quant_method and options.command not in ("data", "deploy", "export"):
        require(options.quant_bits in (4, 8), "--quant_method bnb needs --quant_bits 4 or 8.")
    if options.has_sampler and options.command != "data":
        require(all(options.stop_words), "--stop_words holds an empty word, which ends every completion. Remove it.")
    if options.command == "rollout":
        return notice_unused_flags(options)
    check_task(options)
    if options.command in ("rlhf", "infer", "compare"):
        check_agent(options)
    if not options.trains:
        _check_data(options)
        return check_use(options)
    require(options.dataset or planning, "--dataset is missing. Give a file, a folder or a hub id.")
    _check_data(options)
    if options.command == "data":
        return
    _check_model(options)
    _check_training(options)
    _check_evaluation(options)
    check_tuner(options)
    check_extensions(options)
    check_zero(options)
    check_parallel(options)
    if options.command == "rlhf":
        check_method(options)
    if options.has_rewards:
        check_groups(options)
    if options.has_sampler:
        check_engine(options)
    notice_unused_flags(options)


def _check_data(options: Options) -> None:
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
    require(
        len(options.interleave_prob) in (0, len(options.dataset)),
        f"--interleave_prob has {len(options.interleave_prob)} values for {len(options.dataset)} data sets. "
        "Give one for each --dataset.",
    )
    for spec in (*options.dataset, *options.val_dataset):
        is_empty = re.fullmatch(r"\s*(#\d+)?|.*#0+", spec) and not os.path.exists(spec)
        require(not is_empty, f"the data set {spec!r} has no name, or asks for no rows. Fix it.")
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
        options.row_kind != "prompts" or options.truncation_strategy in ("left", "delete"),
        f"--truncation_strategy {options.truncation_strategy} would cut the end off a prompt. Use left or delete.",
    )


def _check_model(options: Options) -> None:
    lora = options.has_adapters
    require(not (options.bf16 and options.fp16), "--bf16 and --fp16 are both true. Keep one.")
    require(len(options.adapters) <= 1, "--adapters takes one folder. Give the one to continue training.")
    require(lora or not options.adapters, "--adapters continues a LoRA run, but --tuner_type is full. Leave out one.")
    require(lora or not options.quant_method, "quantised weights cannot be trained. Use --tuner_type lora.")
    require(options.trainable_layers != 0, "--trainable_layers 0 would train nothing. Give another number.")
    require(
        not (options.target_parameters and options.lora_dropout and "lora_dropout" in options.given) or not lora,
        "adapters on experts and on --target_parameters take no dropout. Use --lora_dropout 0.",
    )
    for name in ("target_regex", "freeze_parameters_regex", "trainable_parameters_regex"):
        try:
            re.compile(getattr(options, name) or "")
        except re.error as error:
            raise UserError(f"--{name} is not a regular expression: {error}. Fix it.") from None


def _check_evaluation(options: Options) -> None:
    require(
        not (options.generates_in_evaluation and options.spec.has_score_head),
        "a reward model writes no text. Leave out --predict_with_generate and --eval_use_evalscope.",
    )
    if options.load_best_model_at_end and options.save_strategy != "best":
        ratio = options.save_steps / options.eval_steps
        is_whole = abs(ratio - round(ratio)) < 1e-6 and (options.save_steps < 1) == (options.eval_steps < 1)
        require(
            options.save_strategy == options.eval_strategy and (options.save_strategy != "steps" or is_whole),
            "--load_best_model_at_end needs an evaluation at each checkpoint. Use one strategy for both, and "
            "--save_steps that are a multiple of --eval_steps.",
        )
    require(
        options.eval_strategy != "no" or options.lr_scheduler_type not in ("reduce_lr_on_plateau", "greedy"),
        f"--lr_scheduler_type {options.lr_scheduler_type} follows the evaluations. Add --val_dataset.",
    )
    require(
        options.eval_dataset or not options.eval_use_evalscope,
        "--eval_use_evalscope needs benchmarks. Name them in --eval_dataset, such as gsm8k.",
    )
    require(
        options.eval_use_evalscope or not options.eval_dataset,
        "--eval_dataset names EvalScope's benchmarks. Add --eval_use_evalscope true, or give a file as --val_dataset.",
    )
    if options.predict_with_generate:
        require(options.has_validation, "--predict_with_generate answers held-out rows. Add --val_dataset.")
        check_reward_flags(options)
    elif options.command != "rlhf" and (options.reward_funcs or options.reward_model):
        raise UserError(
            "SFT learns from no reward. Add --predict_with_generate true to score its evaluations, or use "
            "`swiftrl rlhf --rlhf_type grpo`."
        )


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
            options.evaluates or not getattr(options, name),
            f"--{name} needs validation data. Add --val_dataset or --split_dataset_ratio.",
        )
    require(
        not options.enable_channel_loss or options.method in ("sft", "dpo") or options.has_rewards,
        "--enable_channel_loss is for SFT, DPO, GRPO and PPO. Leave it out; each --val_dataset has its own metrics.",
    )
    weighted = set(parse_loss_scale(options.loss_scale)[1]) - {"ignore_empty_think"}
    require(
        not options.has_plugin_loss or not (options.enable_dft_loss or options.label_smoothing_factor),
        "a plugin's --loss_type replaces the whole loss. Leave out --enable_dft_loss and --label_smoothing_factor.",
    )
    require(options.command == "rlhf" or len(options.loss_type) == 1, "--loss_type takes one name here. Keep one.")
    require(
        bool(weighted) + options.enable_dft_loss + bool(options.label_smoothing_factor) <= 1,
        "a weighted --loss_scale, --enable_dft_loss and --label_smoothing_factor do not combine. Keep one.",
    )
    require(
        not options.group_by_length or (options.command != "rlhf" and not options.packing and not options.streaming),
        "--group_by_length is for sft without --packing and --streaming. Leave it out.",
    )
