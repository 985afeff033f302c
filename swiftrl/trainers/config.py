"""Options as TRL's configs. Whatever affects results is set here, so that TRL's defaults do not matter."""

from dataclasses import fields
from typing import Any

from transformers import TrainingArguments
from trl import DPOConfig, GRPOConfig, SFTConfig

from swiftrl.model.source import hub_arguments
from swiftrl.options.options import Options

SAME_NAME = """
    per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps num_train_epochs max_steps
    learning_rate lr_scheduler_type weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm seed data_seed
    bf16 fp16 use_cpu dataloader_num_workers dataloader_drop_last logging_steps save_strategy save_steps
    save_total_limit save_only_model eval_strategy eval_steps eval_on_start trust_remote_code
"""
SAME_NAME_IN_GRPO = """
    beta loss_type num_generations num_generations_eval steps_per_generation num_iterations epsilon epsilon_high
    max_completion_length temperature reward_weights
"""


def trl_config(options: Options, output_dir: str) -> Any:
    # transformers 5.23 renamed it.
    renamed = any(field.name == "activation_checkpointing" for field in fields(TrainingArguments))
    checkpointing = "activation_checkpointing" if renamed else "gradient_checkpointing"
    headline = "reward" if options.method == "grpo" else "loss"
    common = _copied(options, SAME_NAME) | {
        "output_dir": output_dir,
        checkpointing: options.gradient_checkpointing,
        f"{checkpointing}_kwargs": {"use_reentrant": False},
        "warmup_steps": options.warmup_steps or options.warmup_ratio,  # below 1 it is read as a share
        "train_sampling_strategy": "random" if options.train_dataloader_shuffle else "sequential",
        "report_to": [name for name in options.report_to if name != "none"],
        "metric_for_best_model": None if options.eval_strategy == "no" else headline,
        "logging_first_step": True,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "remove_unused_columns": False,
        "pad_to_multiple_of": None,
        "router_aux_loss_coef": 0.0,
        "use_cache": True,  # only what a checkpoint's config says: training passes never cache
        "ddp_backend": "gloo" if options.use_cpu and options.world_size > 1 else None,
        "ddp_find_unused_parameters": False,
        "ddp_broadcast_buffers": False,
        # TRL loads full tuning's reference model with these.
        "model_init_kwargs": {"dtype": options.torch_dtype, "device_map": None, **hub_arguments(options)},
    }
    if options.method == "sft":
        return SFTConfig(**common, loss_type="nll", max_length=None, dataset_kwargs={"skip_prepare_dataset": True})
    # Dropout is already off everywhere but in the adapters, where the user may have asked for it.
    common["disable_dropout"] = False
    if options.method == "dpo":
        return DPOConfig(
            **common,
            beta=options.beta,
            loss_type=[options.loss_type],
            label_smoothing=0.0,
            f_divergence_type="reverse_kl",
            max_length=None,
        )
    return GRPOConfig(
        **common,
        **_copied(options, SAME_NAME_IN_GRPO),
        shuffle_dataset=options.train_dataloader_shuffle,
        scale_rewards="group",
        multi_objective_aggregation="sum_then_normalize",
        importance_sampling_level="token",
        mask_truncated_completions=False,
        top_entropy_quantile=1.0,
        entropy_coef=0.0,
        use_bias_correction_kl=False,
        vllm_importance_sampling_correction=False,
    )


def _copied(options: Options, names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names.split()}
