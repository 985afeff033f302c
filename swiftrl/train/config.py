"""The flags as the config of one of TRL's trainers. Neither their losses nor their loaders are used."""

import os
import sys
from dataclasses import fields
from datetime import timedelta
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.trainer_utils import check_target_module_exists
from transformers.training_args import OptimizerNames
from trl import DPOConfig, SFTConfig

from swiftrl.console import notice
from swiftrl.distributed.zero import deepspeed_settings, join_ranks
from swiftrl.errors import UserError, did_you_mean, first_line, require
from swiftrl.model.kernels import NO_HUB_KERNELS
from swiftrl.model.source import hub_arguments
from swiftrl.options.extensions import projection_package
from swiftrl.options.fsdp import LAUNCHED_WITH_FSDP
from swiftrl.options.options import Options
from swiftrl.train.muon import muon_settings

# The flags that transformers has under the same name.
SAME_NAME = """
    num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs weight_decay adam_beta1 adam_beta2
    adam_epsilon max_grad_norm optim optim_args seed data_seed bf16 fp16 tf32 use_cpu full_determinism trust_remote_code
    per_device_eval_batch_size neftune_noise_alpha ignore_data_skip ddp_timeout
    ddp_bucket_cap_mb ddp_find_unused_parameters logging_strategy logging_steps logging_first_step run_name
    save_strategy save_steps save_only_model save_on_each_node eval_strategy eval_steps eval_delay greater_is_better
    load_best_model_at_end
"""


def trl_config(options: Options) -> TrainingArguments:
    os.environ.pop(LAUNCHED_WITH_FSDP, None)  # or accelerate would shard the model too, and load it on one rank only
    check_optimizer(options)
    try:
        config = _config(options)
        if config.n_gpu > 1:
            # Hiding the other GPUs would not help once an import, such as bitsandbytes, has started CUDA.
            notice(f"using one of {config.n_gpu} GPUs. To use all, set NPROC_PER_NODE={config.n_gpu}.")
            config._n_gpu = 1
        if options.deepspeed:
            join_ranks()
        if options.use_cpu and torch.distributed.group.WORLD is not None:  # transformers passes it on for GPUs only
            torch.distributed.group.WORLD.set_timeout(timedelta(seconds=options.ddp_timeout))
        if not (options.optimizer or projection_package(options)):  # those are built from the model
            Trainer.get_optimizer_cls_and_kwargs(config)  # which finds a missing package before the weights load
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(f"invalid training argument: {first_line(error)}") from None
    return config


def check_optimizer(options: Options) -> None:
    names = [each.value for each in OptimizerNames]
    hint = did_you_mean(options.optim, names) or " Give one that transformers names, such as adafactor."
    require(options.optim in names, f"there is no --optim {options.optim}.{hint}")
    items = (options.optim_args or "").split(",")
    require(not options.optim_args or all(item.count("=") == 1 for item in items), "write --optim_args as a=1,b=2.")
    if options.optimizer == "muon":
        muon_settings(options)
    try:
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=options.learning_rate or 1.0)
        get_scheduler(options.lr_scheduler_type, optimizer, 0, 10, options.lr_scheduler_kwargs)
    except (ValueError, TypeError) as error:
        raise UserError(f"invalid training argument: {first_line(error)}") from None


def check_projected_layers(options: Options, model: torch.nn.Module) -> None:
    names = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    targets = options.optim_target_modules
    matches = "all-linear" in targets or any(check_target_module_exists(targets, name) for name in names)
    require(
        matches or not projection_package(options),
        f"--optim_target_modules names no linear layer. Their names look like {''.join(names[:1])}.",
    )


def projector_classes(options: Options) -> list[Any]:
    """GaLore and APOLLO keep objects of these classes in the optimizer's state, which a resume must load."""
    package = projection_package(options)
    modules = [module for name, module in sys.modules.items() if package and name.startswith(f"{package}.")]
    return [value for module in modules for name, value in vars(module).items() if name.endswith("Projector")]


def _config(options: Options) -> TrainingArguments:
    # transformers 5.23 renamed gradient checkpointing.
    renamed = any(field.name == "activation_checkpointing" for field in fields(TrainingArguments))
    checkpointing = "activation_checkpointing" if renamed else "gradient_checkpointing"
    common = {name: getattr(options, name) for name in SAME_NAME.split()} | {
        "output_dir": options.output_dir,
        "optim_target_modules": options.optim_target_modules or None,
        # One item from the loader is a whole step, which `train_step` splits into micro-batches.
        "per_device_train_batch_size": options.per_device_train_batch_size * options.gradient_accumulation_steps,
        "gradient_accumulation_steps": 1,
        checkpointing: bool(options.gradient_checkpointing),  # if the flag is not given, the memory trial sets it later
        f"{checkpointing}_kwargs": {"use_reentrant": False} | options.gradient_checkpointing_kwargs,
        "warmup_steps": options.warmup_steps or options.warmup_ratio,  # below 1 it is read as a share
        "report_to": [name for name in options.report_to if name != "none"],
        "metric_for_best_model": None if options.eval_strategy == "no" else options.metric_for_best_model,
        "eval_on_start": options.eval_on_start and not options.continued_run,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "log_level_replica": "passive",
        "use_cache": True,  # only what a checkpoint's config says: training passes never cache
        "ddp_backend": options.ddp_backend or ("gloo" if options.use_cpu else None) if options.world_size > 1 else None,
        "deepspeed": deepspeed_settings(options) if options.deepspeed else None,
        # TRL loads full tuning's reference model with these.
        "model_init_kwargs": {
            "dtype": options.torch_dtype,
            "device_map": None,
            # Otherwise it asks for the policy's SDPA by name, which a part such as Gemma's audio tower refuses.
            **({"attn_implementation": None} if options.attn_impl in (None, "sdpa") else {}),
            **NO_HUB_KERNELS,
            **hub_arguments(options),
        },
    }
    if options.trl_prepares_reference:
        # Dropout is already off everywhere but in the adapters, where the user may have asked for it.
        return DPOConfig(**common, disable_dropout=False)
    return SFTConfig(**common, dataset_kwargs={"skip_prepare_dataset": True})
