"""Flags about optimisation, speed and output. Most have the name of a field of transformers' TrainingArguments."""

from typing import Any

from swiftrl.options.flag import DERIVED, flag, flag_group

STRATEGIES = ("no", "steps", "epoch")
SCHEDULES = (
    "cosine", "linear", "constant", "constant_with_warmup", "polynomial", "inverse_sqrt", "cosine_with_restarts",
    "cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay", "reduce_lr_on_plateau",
)  # fmt: skip


@flag_group
class TrainingFlags:
    """Training"""

    per_device_train_batch_size: int = flag(
        1, "Rows, pairs or completions in a device's micro-batch. With the loss real, one group unless set.", least=1
    )
    gradient_accumulation_steps: int = flag(
        DERIVED,
        "Batches in an optimizer step. "
        "Default: enough for a global batch of 16, which sequence and tensor parallelism then divide; "
        "in GRPO, the fewest that hold whole groups.",
        least=1,
    )
    num_train_epochs: float = flag(3, "Passes over the data.", above=0)
    max_epochs: int | None = flag(None, "Stop after this many passes, wherever the schedule then stands.", least=1)
    max_steps: int = flag(-1, "Optimizer steps to take, in place of --num_train_epochs; -1 is off.", least=-1)
    learning_rate: float = flag(DERIVED, "Peak learning rate. Default: 1e-4 for LoRA, 1e-5 for full.", least=0)
    lr_scheduler_type: str = flag("cosine", "How the learning rate falls.", choices=SCHEDULES)
    lr_scheduler_kwargs: dict[str, Any] = flag({}, """The schedule's settings, such as '{"min_lr": 1e-6}'.""")
    warmup_ratio: float = flag(0.0, "Share of the steps over which the learning rate rises.", least=0, below=1)
    warmup_steps: float = flag(0, "The same, as a number of steps.", least=0)
    optim: str = flag("adamw_torch_fused", "Any optimizer that transformers names, such as adafactor or adamw_8bit.")
    optim_args: str | None = flag(None, "Its further settings, as name=value,name=value.")
    weight_decay: float = flag(0.1, "Weight decay.", least=0)
    adam_beta1: float = flag(0.9, "Adam's first beta.", least=0, below=1)
    adam_beta2: float = flag(0.95, "Adam's second beta.", least=0, below=1)
    adam_epsilon: float = flag(1e-8, "Adam's epsilon.", above=0)
    max_grad_norm: float = flag(1.0, "Clip the gradient to this norm; 0 is off.", least=0)
    seed: int = flag(42, "Seed for new weights, dropout and sampling.", least=0, below=2**32)
    full_determinism: bool = flag(False, "Use only kernels that repeat their results exactly.")
    tf32: bool | None = flag(None, "Let a GPU round float32 products to TF32.")
    neftune_noise_alpha: float | None = flag(None, "NEFTune: the embeddings' noise. Batches stay padded.", least=0)
    enable_dft_loss: bool = flag(False, "SFT: weight each token's loss by its probability (dynamic fine-tuning).")
    label_smoothing_factor: float = flag(
        0.0, "SFT: label smoothing. It builds the full logits of the learnt tokens.", least=0, below=1
    )
    train_dataloader_shuffle: bool = flag(True, "Visit the rows in a new order each epoch.")
    group_by_length: bool = flag(False, "SFT: put rows of similar length in one step.")
    dataloader_drop_last: bool = flag(DERIVED, "Drop an epoch's last, smaller batch. Default: true for GRPO and PPO.")
    resume_from_checkpoint: str | None = flag(
        None,
        "A checkpoint to resume from, in a new run folder; or auto, to go on with the newest run in --output_dir, "
        "if there is one.",
    )
    resume_only_model: bool = flag(False, "Resume the weights, the step and the data position, with a new optimizer.")
    ignore_data_skip: bool = flag(False, "When resuming, start from the data's beginning.")


@flag_group
class SpeedFlags:
    """Speed and memory (none of these changes the update)"""

    gradient_checkpointing: bool | None = flag(
        None,
        "Recompute activations in the backward pass: slower, less memory. Default: only where memory is short.",
        aliases=("activation_checkpointing",),
    )
    gradient_checkpointing_kwargs: dict[str, Any] = flag(
        {}, "Settings for torch's checkpointing. They turn it on.", aliases=("activation_checkpointing_kwargs",)
    )
    padding_free: bool = flag(True, "Pack a micro-batch into one row. False trains on padded batches.")
    share_prefix: bool = flag(DERIVED, "Compute a prompt once for all its responses. Default: as --padding_free.")
    tuned_layers: bool = flag(
        True, "Use swiftrl's faster and leaner LoRA layers, MLPs and LM head. False runs the libraries' own."
    )
    max_tokens_per_micro_batch: int | None = flag(
        None,
        "Split each step's rows into micro-batches of at most this many tokens. "
        "Default: as many as still make a step faster, and fit in the free memory.",
        least=1,
    )
    attn_impl: str | None = flag(
        None,
        "Attention for padded batches; packed rows have their own. Default: transformers' choice.",
        choices=("sdpa", "eager", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4"),
        synonyms={"flash_attn": "flash_attention_2"},
    )
    experts_impl: str | None = flag(None, "transformers' kernel for a mixture of experts, such as grouped_mm.")
    use_liger_kernel: bool = flag(False, "Use Liger's kernels in the decoder layers, on a GPU.")
    liger_kernel_config: dict[str, Any] = flag({}, "Which of Liger's kernels to use.")
    torch_empty_cache_steps: int | None = flag(None, "Release the GPU's cached memory every this many steps.", least=1)
    dataloader_num_workers: int = flag(1, "Processes that fetch rows; unless given, none on a CPU.", least=0)
    dataloader_persistent_workers: bool = flag(False, "Keep those processes between epochs.")
    dataloader_prefetch_factor: int | None = flag(None, "Batches that each of them fetches ahead.", least=1)
    ddp_backend: str | None = flag(None, "torch.distributed's backend. Default: nccl; gloo on a CPU.")
    ddp_timeout: int = flag(18_000_000, "Seconds that a rank waits for the others.", least=1)
    ddp_bucket_cap_mb: int | None = flag(None, "Size of the gradient messages between ranks.", least=1)
    ddp_find_unused_parameters: bool = flag(False, "Allow trainable weights that a forward pass does not use.")


@flag_group
class CheckingFlags:
    """Checking a command"""

    print_config: bool = flag(False, "Check the flags, print the resolved options as JSON, and exit.")
    ignore_args_error: bool = flag(False, "Give a notice for an unknown flag, and go on.")


@flag_group
class OutputFlags:
    """Logs, evaluation and checkpoints"""

    output_dir: str = flag(DERIVED, "Where run folders go. Default: output/<model name>.")
    add_version: bool = flag(True, "Make a new vN-<time> folder inside --output_dir for this run.")
    overwrite_output_dir: bool = flag(False, "Without --add_version, let this run overwrite an earlier one.")
    logging_strategy: str = flag("steps", "When to log; unless no, the last step is logged too.", choices=STRATEGIES)
    logging_steps: float = flag(5, "Log every this many steps; below 1, a share of the run.", above=0)
    logging_first_step: bool = flag(True, "Log the first step too.")
    acc_strategy: str = flag("token", "SFT: log token_acc, or seq_acc for whole rows.", choices=("token", "seq"))
    enable_channel_loss: bool = flag(
        False, "Also log training's metrics for each value of the column `channel`, or else for each data set."
    )
    disable_tqdm: bool = flag(False, "Draw no progress bar.")
    report_to: list[str] = flag(
        ["tensorboard"], "Where else metrics go.", choices=("tensorboard", "wandb", "swanlab", "mlflow", "none")
    )
    write_report: bool = flag(True, "End the run by writing report.html and images/.")
    run_name: str | None = flag(
        None, "The run's name in those trackers. Default: its folder's.", aliases=("swanlab_exp_name",)
    )
    swanlab_project: str | None = flag(None, "Its project in swanlab. Default: swiftrl.")
    swanlab_workspace: str | None = flag(None, "That project's workspace.")
    swanlab_mode: str | None = flag(None, "Where swanlab logs to.", choices=("cloud", "local", "offline", "disabled"))
    logging_dir: str | None = flag(None, "Where TensorBoard's events go. Default: runs/ in the run folder.")
    save_strategy: str = flag("steps", "When to save; unless no, the last step is saved too.", choices=STRATEGIES)
    save_steps: float = flag(500, "Save every this many steps; below 1, a share of the run.", above=0)
    save_total_limit: int | None = flag(
        None, "Keep this many checkpoints, and always the newest and the best; -1 keeps all."
    )
    save_only_model: bool = flag(False, "Leave out the optimizer state; resuming then needs --resume_only_model.")
    save_on_each_node: bool = flag(False, "Save on every node, if they share no disk.")
    save_final_model: bool = flag(False, "Also write the final weights into the run folder itself.")
    create_checkpoint_symlink: bool = flag(False, "Link `last` and `best` to those checkpoints at the end.")
    eval_strategy: str = flag(
        DERIVED,
        "When to evaluate. Default: as --save_strategy, if there is validation data.",
        choices=STRATEGIES,
        aliases=("evaluation_strategy",),
    )
    eval_steps: float = flag(DERIVED, "Evaluate every this many steps. Default: --save_steps.", above=0)
    eval_delay: float = flag(0, "Steps or epochs to wait before the first evaluation.", least=0)
    eval_on_start: bool = flag(False, "Also evaluate before the first step.")
    per_device_eval_batch_size: int = flag(
        DERIVED, "Rows in a device's evaluation batch. Default: 1; one group for GRPO and PPO.", least=1
    )
    metric_for_best_model: str | None = flag(DERIVED, "What makes a checkpoint best. Default: loss; reward for GRPO.")
    greater_is_better: bool | None = flag(None, "For that metric. Default: true, unless its name ends in loss.")
    load_best_model_at_end: bool = flag(False, "Make the best checkpoint the one that --save_final_model writes.")
    early_stop_interval: int | None = flag(None, "Stop after this many evaluations with no new best.", least=1)
