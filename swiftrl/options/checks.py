"""Checks across flags, made before any file but an adapter's config is opened."""

import math
import os
from pathlib import Path

from swiftrl.console import notice
from swiftrl.errors import UserError
from swiftrl.options.flag import flags_of
from swiftrl.options.options import GRPO_TOPICS, Options


def check(options: Options) -> None:
    _check_common(options)
    if options.method == "dpo":
        _check_dpo(options)
    if options.method == "grpo":
        _check_grpo(options)
        _check_groups(options)
    _notice_idle_flags(options)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def _check_common(options: Options) -> None:
    _require(options.dataset, "--dataset is missing. Give a JSONL file whose rows have `messages`.")
    _require(options.max_steps != 0, "--max_steps 0 would train nothing. Give a positive number, or leave it out.")
    _require(not (options.bf16 and options.fp16), "--bf16 and --fp16 are both true. Keep one.")
    _require(not (options.warmup_ratio and options.warmup_steps), "give --warmup_ratio or --warmup_steps, not both.")
    _require(
        options.padding_free or not options.share_prefix,
        "--share_prefix true needs packed rows. Leave out --padding_free false.",
    )
    _require(len(options.adapters) <= 1, "--adapters takes one folder. Give the one to continue training.")
    _require(
        not options.adapters or options.tuner_type == "lora",
        "--adapters continues a LoRA run, but --tuner_type is full. Leave out one of the two.",
    )
    _require(
        options.has_validation or not options.eval_on_start,
        "--eval_on_start needs validation data. Add --val_dataset or --split_dataset_ratio.",
    )
    if folder := options.resume_from_checkpoint:
        _require(
            all(Path(folder, name).is_file() for name in ("trainer_state.json", "optimizer.pt")),
            f"--resume_from_checkpoint {folder} has no trainer_state.json and optimizer.pt. Give a checkpoint-N "
            "folder saved without --save_only_model, or start from its weights with --adapters or --model.",
        )
    for name in ("NPROC_PER_NODE", "NNODES"):
        _require(
            os.environ.get(name, "1") in ("", "1") or "RANK" in os.environ,
            f"{name} is not supported. Launch with `torchrun --nproc_per_node N -m swiftrl {options.command} ...`.",
        )


def _check_dpo(options: Options) -> None:
    _require(options.loss_type == "sigmoid", f"--loss_type {options.loss_type} is not DPO's. Use sigmoid.")
    _require(options.beta > 0, "DPO learns nothing with --beta 0. Use a value above 0, such as 0.1.")
    _require(options.loss_scale == "last_round", "DPO compares the last replies. Use --loss_scale last_round.")


def _check_grpo(options: Options) -> None:
    _require(options.loss_type == "grpo", f"--loss_type {options.loss_type} is not GRPO's. Use grpo.")
    _require(options.loss_scale != "all", "GRPO learns the tokens that it samples. Leave out --loss_scale all.")
    _require(options.reward_funcs, "GRPO needs a reward. Add --reward_funcs, such as `--reward_funcs accuracy`.")
    _require(
        len(options.reward_weights) == len(options.reward_funcs),
        f"--reward_weights has {len(options.reward_weights)} values for {len(options.reward_funcs)} rewards "
        f"({' '.join(options.reward_funcs)}). Give one for each.",
    )
    _require(
        options.truncation_strategy != "right",
        "--truncation_strategy right would cut off the end of GRPO's prompts. Use left or delete.",
    )
    _require(all(options.stop_words), "--stop_words holds an empty word, which would end every reply. Remove it.")


def _check_groups(options: Options) -> None:
    """Batches must hold whole groups."""
    world, batch, group = options.world_size, options.per_device_train_batch_size, options.num_generations
    rollout, steps = options.generation_batch_size, options.steps_per_generation
    processes = f" x {world} processes" if world > 1 else ""
    _require(
        rollout == batch * world * steps,
        f"--generation_batch_size {rollout} is not --per_device_train_batch_size {batch}{processes} x "
        f"--steps_per_generation {steps}. Leave it out, or use {batch * world * steps}.",
    )
    if rollout % group:
        knob = next(
            (name for name in ("generation_batch_size", "steps_per_generation") if name in options.given),
            "gradient_accumulation_steps",
        )
        per_step = batch * world if knob == "generation_batch_size" else 1
        cures = [f"--{knob} {per_step * _raised(steps, batch * world, group)}"]
        if knob != "generation_batch_size":
            cures.append(f"--per_device_train_batch_size {_raised(batch, world * steps, group)}")
        if divisors := [size for size in range(2, rollout + 1) if rollout % size == 0]:
            nearest = sorted(sorted(divisors, key=lambda size: abs(size - group))[:3])
            cures.append(f"--num_generations {' or '.join(map(str, nearest))}")
        raise UserError(
            f"a rollout has {rollout} completions (batch size {batch}{processes} x {steps} micro-batches), which "
            f"--num_generations {group} does not divide.\nAny one of these works: {'; '.join(cures)}."
        )
    batch, group = options.per_device_eval_batch_size, options.num_generations_eval
    _require(
        not options.has_validation or batch * world % group == 0,
        f"--per_device_eval_batch_size {batch}{processes} does not hold whole groups of {group} completions. Use "
        f"--per_device_eval_batch_size {_raised(batch, world, group)}, "
        f"or --num_generations_eval {math.gcd(batch * world, group)}.",
    )


def _raised(value: int, factor: int, divisor: int) -> int:
    """The least number from `value` up whose product with `factor` is a multiple of `divisor`."""
    unit = divisor // math.gcd(factor, divisor)
    return math.ceil(value / unit) * unit


def _notice_idle_flags(options: Options) -> None:
    def idle(condition: object, names: list[str], reason: str) -> None:
        if condition and (given := [f"--{name}" for name in names if name in options.given]):
            notice(f"{', '.join(given)}: no effect {reason}.")

    adapter_shape = ["lora_rank", "lora_alpha", "target_modules"]
    grpo_flags = [flag.name for topic in GRPO_TOPICS for flag in flags_of(topic)]
    evaluation = ["eval_strategy", "eval_steps", "per_device_eval_batch_size"]
    idle(options.method == "dpo", grpo_flags, "in DPO")
    idle(options.tuner_type == "full", [*adapter_shape, "lora_dropout"], "with --tuner_type full")
    idle(options.adapters, adapter_shape, "with --adapters, which brings its own shape")
    idle(not options.has_validation, evaluation, "without --val_dataset or --split_dataset_ratio")
    idle(options.val_dataset, ["split_dataset_ratio"], "with --val_dataset")
    idle(options.max_steps > 0, ["num_train_epochs"], "with --max_steps")
    idle(options.lr_scheduler_type == "constant", ["warmup_ratio", "warmup_steps"], "with a constant schedule")
    idle(options.method == "grpo" and not options.dataloader_drop_last, ["dataloader_drop_last"], "in GRPO")
