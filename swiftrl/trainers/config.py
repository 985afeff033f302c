"""Options as TRL's configs. Whatever affects results is set here, so that TRL's defaults do not matter."""

from dataclasses import fields
from datetime import timedelta
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler
from trl import DPOConfig, GRPOConfig, SFTConfig

from swiftrl.console import notice
from swiftrl.errors import UserError, first_line
from swiftrl.model.kernels import NO_HUB_KERNELS
from swiftrl.model.source import hub_arguments
from swiftrl.options.options import Options
from swiftrl.trainers.zero import deepspeed_settings, join_ranks

SAME_NAME = """
    per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps num_train_epochs max_steps
    learning_rate lr_scheduler_type weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm seed data_seed
    bf16 fp16 use_cpu dataloader_num_workers dataloader_drop_last logging_steps save_strategy save_steps
    save_only_model eval_strategy eval_steps trust_remote_code
    lr_scheduler_kwargs optim optim_args full_determinism tf32 neftune_noise_alpha label_smoothing_factor
    ignore_data_skip torch_empty_cache_steps ddp_timeout ddp_bucket_cap_mb
    ddp_find_unused_parameters logging_strategy logging_first_step run_name save_on_each_node eval_delay
    greater_is_better load_best_model_at_end router_aux_loss_coef
"""
SAME_NAME_IN_GRPO = "num_generations_eval num_iterations max_completion_length temperature reward_weights"


def trl_config(options: Options) -> Any:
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
        # Building these now finds a bad --optim or --lr_scheduler_kwargs before the weights load.
        Trainer.get_optimizer_cls_and_kwargs(config)
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=options.learning_rate or 1.0)
        get_scheduler(options.lr_scheduler_type, optimizer, 0, 10, options.lr_scheduler_kwargs)
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(
            f"transformers refuses these training flags. Mend the one that it names.\n  {first_line(error)}"
        ) from None
    return config


def _config(options: Options) -> Any:
    # transformers 5.23 renamed it.
    renamed = any(field.name == "activation_checkpointing" for field in fields(TrainingArguments))
    checkpointing = "activation_checkpointing" if renamed else "gradient_checkpointing"
    order = (
        "group_by_length" if options.group_by_length else "random" if options.train_dataloader_shuffle else "sequential"
    )
    workers = options.dataloader_num_workers
    common = _copied(options, SAME_NAME) | {
        "output_dir": options.output_dir,
        checkpointing: bool(options.gradient_checkpointing),  # if it is open, the trainer sets it later
        f"{checkpointing}_kwargs": {"use_reentrant": False} | options.gradient_checkpointing_kwargs,
        "warmup_steps": options.warmup_steps or options.warmup_ratio,  # below 1 it is read as a share
        "train_sampling_strategy": order,
        "dataloader_pin_memory": False,  # batches hold lists of token ids, which it would search for tensors
        "dataloader_persistent_workers": bool(workers) and options.dataloader_persistent_workers,
        "dataloader_prefetch_factor": options.dataloader_prefetch_factor if workers else None,
        "report_to": [name for name in options.report_to if name != "none"],
        "metric_for_best_model": None if options.eval_strategy == "no" else options.metric_for_best_model,
        "eval_on_start": options.eval_on_start and not options.continued_run,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "log_level_replica": "passive",
        "remove_unused_columns": False,
        "pad_to_multiple_of": None,
        "use_cache": True,  # only what a checkpoint's config says: training passes never cache
        "ddp_backend": options.ddp_backend or ("gloo" if options.use_cpu else None) if options.world_size > 1 else None,
        "deepspeed": deepspeed_settings(options) if options.deepspeed else None,
        # TRL loads full tuning's reference model with these.
        "model_init_kwargs": {
            "dtype": options.torch_dtype,
            "device_map": None,
            **NO_HUB_KERNELS,
            **hub_arguments(options),
        },
    }
    if options.method not in ("dpo", "kto", "grpo", "ppo"):
        return SFTConfig(
            **common,
            loss_type="dft" if options.enable_dft_loss else "nll",
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
        )
    # Dropout is already off everywhere but in the adapters, where the user may have asked for it.
    common["disable_dropout"] = False
    return _rollout_config(options, common) if options.has_rewards else _dpo_config(options, common)


def _dpo_config(options: Options, common: dict[str, Any]) -> Any:
    if options.method == "kto":  # it takes the reference from DPO's trainer, and no loss
        return DPOConfig(**common, max_length=None)
    terms = list(zip(options.loss_type, options.loss_weights or [1.0] * len(options.loss_type), strict=True))
    doubt = options.label_smoothing
    for place, (name, weight) in enumerate(list(terms)):
        if name == "sigmoid" and doubt:
            # TRL's sigmoid loss ignores smoothing. The smoothed one is this sum of two that it has.
            terms[place] = (name, weight * 2 * (1 - doubt))
            terms.append(("robust", -weight * (1 - 2 * doubt)))
    terms += [("sft", options.rpo_alpha)] if options.rpo_alpha else []
    return DPOConfig(
        **common,
        beta=options.beta,
        loss_type=[name for name, _ in terms],
        loss_weights=[weight for _, weight in terms],
        label_smoothing=doubt,
        ld_alpha=options.ld_alpha,
        f_divergence_type="reverse_kl",
        use_weighting=False,
        discopop_tau=options.discopop_tau,
        max_length=None,
    )


def _rollout_config(options: Options, common: dict[str, Any]) -> Any:
    """TRL sets up the loader, the reference and the fused head. The advantages and the loss are ours."""
    factor = 2 if options.num_generations == 1 else 1  # TRL refuses groups of one, which a critic allows
    common["per_device_eval_batch_size"] = options.num_generations_eval  # TRL checks it; the trainer has its own loader
    config = GRPOConfig(
        **common,
        **_copied(options, SAME_NAME_IN_GRPO),
        beta=0.0 if options.names_reference else options.kl_weight,  # with which TRL sets up its own
        num_generations=factor * options.num_generations,
        steps_per_generation=factor * options.steps_per_generation,
        shuffle_dataset=options.dataset_shuffle and options.train_dataloader_shuffle and not options.streaming,
    )
    for name in ("num_generations", "steps_per_generation", "generation_batch_size"):
        setattr(config, name, getattr(options, name))
    return config


def _copied(options: Options, names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names.split()}
