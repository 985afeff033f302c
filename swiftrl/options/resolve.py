"""Defaults that follow from other flags."""

import json
import math
from pathlib import Path
from typing import Any

from swiftrl.errors import UserError, first_line
from swiftrl.options.flag import DERIVED
from swiftrl.options.options import Options

GLOBAL_BATCH = 16


def resolve(options: Options) -> None:
    """Replace every DERIVED value."""

    def default(**values: Any) -> None:
        for name, value in values.items():
            if getattr(options, name) is DERIVED:
                setattr(options, name, value)

    grpo = options.method == "grpo"
    if options.adapters:
        default(model=adapter_config(options.adapters[0]).get("base_model_name_or_path") or DERIVED)
    if options.model is DERIVED:
        raise UserError("--model is missing. Give a Hugging Face id or a folder.")
    if options.val_dataset or options.eval_strategy == "no":
        options.split_dataset_ratio = 0.0
    micro_batch = options.per_device_train_batch_size * options.world_size

    default(
        lora_dropout=0.0 if options.command == "rlhf" else 0.05,
        truncation_strategy="left" if grpo else "delete",
        use_chat_template=options.command != "pt",
        loss_scale={"sft": "default", "pt": "all", "rlhf": "last_round"}[options.command],
        dataloader_drop_last=grpo,
        gradient_accumulation_steps=1 if grpo else math.ceil(GLOBAL_BATCH / micro_batch),
        learning_rate=1e-5 if options.tuner_type == "full" else 1e-4,
        share_prefix=options.padding_free,
        output_dir=f"output/{Path(options.model).name}",
        eval_steps=options.save_steps,
        beta=0.04 if grpo else 0.1,
        loss_type="grpo" if grpo else "sigmoid",
        num_generations_eval=options.num_generations,
        epsilon_high=options.epsilon,
        cosine_max_len=options.max_completion_length,
        soft_max_length=options.max_completion_length,
    )
    if not options.has_validation:
        options.eval_strategy = "no"
    if "eval_steps" in options.given or options.save_strategy == "no":
        default(eval_strategy="steps")  # validation data is there to be used, saved or not
    default(eval_strategy=options.save_strategy, per_device_eval_batch_size=options.num_generations_eval if grpo else 1)
    if options.generation_batch_size is not DERIVED:
        default(steps_per_generation=max(1, options.generation_batch_size // micro_batch))
    default(steps_per_generation=options.gradient_accumulation_steps)
    default(generation_batch_size=micro_batch * options.steps_per_generation)
    options.reward_weights = options.reward_weights or [1.0] * len(options.reward_funcs)
    options.system = _system_prompt(options.system)


def adapter_config(folder: str) -> dict[str, Any]:
    path = Path(folder, "adapter_config.json")
    if not path.is_file():
        if Path(folder, "config.json").is_file():
            raise UserError(f"--adapters {folder} holds a whole model. Pass it as --model.")
        raise UserError(f"--adapters {folder} has no adapter_config.json. Give a LoRA run's checkpoint-N folder.")
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Give another checkpoint.") from None


def _system_prompt(value: str | None) -> str | None:
    if value is None or not value.endswith(".txt"):
        return value and value.replace("\\n", "\n")
    try:
        return Path(value).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"--system {value} cannot be read ({first_line(error)}). Give a UTF-8 file.") from None
