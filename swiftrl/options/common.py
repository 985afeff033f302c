"""The flags of every training command, one dataclass a topic. A class's docstring is its heading in --help."""

from dataclasses import dataclass

from swiftrl.options.flag import DERIVED, flag

STRATEGIES = ("no", "steps", "epoch")


@dataclass
class ModelFlags:
    """Model"""

    model: str = flag(DERIVED, "Hugging Face id or folder. Required, unless --adapters names its base model.")
    model_revision: str | None = flag(None, "Branch, tag or commit of the model on the hub.")
    adapters: list[str] = flag([], "A LoRA checkpoint folder to continue training, with a fresh optimizer.")
    torch_dtype: str | None = flag(
        None,
        "Type of the weights. Default: the checkpoint's, or the nearest one that the device computes natively.",
        choices=("float32", "bfloat16", "float16"),
    )
    bf16: bool | None = flag(None, "Mixed precision in bfloat16. Default: on for bfloat16 weights.")
    fp16: bool | None = flag(None, "Mixed precision in float16, with loss scaling. Default: on for float16 weights.")
    use_cpu: bool = flag(False, "Train on the CPU even if there is a GPU.")
    chat_template: str | None = flag(
        None, "A Jinja file, or a model whose chat template to borrow. Default: the tokenizer's own."
    )
    trust_remote_code: bool = flag(False, "Run the Python code that comes with the model.")


@dataclass
class TunerFlags:
    """What is trained"""

    tuner_type: str = flag(
        "lora", "Train LoRA adapters, or every weight.", choices=("lora", "full"), aliases=("train_type",)
    )
    lora_rank: int = flag(8, "Rank of each adapter.", least=1)
    lora_alpha: int = flag(32, "An adapter's output is scaled by lora_alpha / lora_rank.", least=1)
    lora_dropout: float = flag(DERIVED, "Dropout on adapter inputs. Default: 0.05; 0 for rlhf.", least=0, below=1)
    target_modules: list[str] = flag(
        ["all-linear"], "Name endings of the layers that get adapters; all-linear is every linear layer but the head."
    )


@dataclass
class DataFlags:
    """Data"""

    dataset: list[str] = flag([], "JSONL files to train on. FILE#N draws N rows of a file. Required.")
    val_dataset: list[str] = flag([], "JSONL files to evaluate on.")
    split_dataset_ratio: float = flag(
        0.0, "Share of each training file to hold out, if there is no --val_dataset.", least=0, below=1
    )
    max_length: int | None = flag(
        None, "Most tokens in a row; for GRPO, in a prompt. Default: the model's context size.", least=2
    )
    truncation_strategy: str = flag(
        DERIVED,
        "For a longer row: delete it, or cut tokens off its left or right end. Default: delete; left for GRPO.",
        choices=("delete", "left", "right"),
    )
    system: str | None = flag(None, "System prompt for rows that have none: text, or a file ending in .txt.")
    use_chat_template: bool = flag(DERIVED, "False joins the messages as plain text. Default: true; false for pt.")
    loss_scale: str = flag(
        DERIVED,
        "Tokens to learn: every assistant turn (default), those after the last user turn (last_round), or all. "
        "Default: default for sft, all for pt, last_round for rlhf.",
        choices=("default", "last_round", "all"),
    )
    strict: bool | None = flag(
        None, "True stops at the first malformed row, false never stops. Default: stop if over 10% are malformed."
    )
    dataset_shuffle: bool = flag(True, "Draw FILE#N and the held-out share at random, and shuffle the rows.")
    train_dataloader_shuffle: bool = flag(True, "Visit the rows in a new order each epoch.")
    data_seed: int = flag(42, "Seed for drawing, splitting and ordering rows.", least=0, below=2**32)
    dataloader_num_workers: int = flag(0, "Processes that fetch rows; text is already tokenised by then.", least=0)
    dataloader_drop_last: bool = flag(DERIVED, "Drop an epoch's last, smaller batch. Default: false; true for GRPO.")


@dataclass
class TrainingFlags:
    """Training"""

    per_device_train_batch_size: int = flag(
        1, "Rows (DPO: pairs; GRPO: completions) in a device's micro-batch.", least=1
    )
    gradient_accumulation_steps: int = flag(
        DERIVED, "Micro-batches in an optimizer step. Default: enough for a global batch of 16; 1 for GRPO.", least=1
    )
    num_train_epochs: float = flag(3.0, "Passes over the data.", above=0)
    max_steps: int = flag(-1, "Optimizer steps to take, in place of --num_train_epochs; -1 is off.", least=-1)
    learning_rate: float = flag(DERIVED, "Peak learning rate. Default: 1e-4 for LoRA, 1e-5 for full.", least=0)
    lr_scheduler_type: str = flag(
        "cosine",
        "How the learning rate falls.",
        choices=("cosine", "linear", "constant", "constant_with_warmup", "polynomial", "inverse_sqrt"),
    )
    warmup_ratio: float = flag(0.0, "Share of the steps over which the learning rate rises.", least=0, below=1)
    warmup_steps: int = flag(0, "The same, as a number of steps.", least=0)
    weight_decay: float = flag(0.1, "AdamW's weight decay.", least=0)
    adam_beta1: float = flag(0.9, "AdamW's first beta.", least=0, below=1)
    adam_beta2: float = flag(0.95, "AdamW's second beta.", least=0, below=1)
    adam_epsilon: float = flag(1e-8, "AdamW's epsilon.", above=0)
    max_grad_norm: float = flag(1.0, "Clip the gradient to this norm; 0 is off.", least=0)
    seed: int = flag(42, "Seed for new weights, dropout and sampling.", least=0, below=2**32)
    resume_from_checkpoint: str | None = flag(
        None, "A checkpoint folder whose weights, optimizer and place in the data to resume from, in a new run folder."
    )
    external_plugins: list[str] = flag([], "Python files to run first; they register rewards.")


@dataclass
class SpeedFlags:
    """Speed and memory (none of these changes the update)"""

    gradient_checkpointing: bool = flag(True, "Recompute activations in the backward pass: slower, less memory.")
    padding_free: bool = flag(True, "Pack a micro-batch into one row. False trains on padded batches.")
    share_prefix: bool = flag(DERIVED, "Compute a prompt once for all its replies. Default: as --padding_free.")
    max_tokens_per_micro_batch: int | None = flag(
        None,
        "Cut each step's rows into passes of at most this many tokens. "
        "Default: the tokens of a padded micro-batch of the step's longest row.",
        least=1,
    )


@dataclass
class OutputFlags:
    """Logs, evaluation and checkpoints"""

    output_dir: str = flag(DERIVED, "Where run folders go. Default: output/<model name>.")
    add_version: bool = flag(True, "Make a new vN-<time> folder inside --output_dir for this run.")
    logging_steps: int = flag(5, "Log every this many steps, and at the first and last.", least=1)
    report_to: list[str] = flag(["tensorboard"], "Where else metrics go.", choices=("tensorboard", "none"))
    save_strategy: str = flag("steps", "When to save; unless no, the last step is saved too.", choices=STRATEGIES)
    save_steps: int = flag(500, "Save every this many steps.", least=1)
    save_total_limit: int | None = flag(None, "Keep only this many checkpoints, the best among them.", least=1)
    save_only_model: bool = flag(False, "Leave out the optimizer state; such a checkpoint cannot be resumed.")
    eval_strategy: str = flag(
        DERIVED, "When to evaluate. Default: as --save_strategy, if there is validation data.", choices=STRATEGIES
    )
    eval_steps: int = flag(DERIVED, "Evaluate every this many steps. Default: --save_steps.", least=1)
    eval_on_start: bool = flag(False, "Also evaluate before the first step.")
    per_device_eval_batch_size: int = flag(
        DERIVED, "Rows in a device's evaluation batch. Default: 1; one group for GRPO.", least=1
    )
