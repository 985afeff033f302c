"""What a run says before it starts."""

from typing import Any

from swiftrl.console import say
from swiftrl.data.skipped import Skipped
from swiftrl.model.device import device_name
from swiftrl.options.options import Options
from swiftrl.packing.hooks import Packing
from swiftrl.runs.folder import RunFolder


def print_data(
    options: Options, folder: RunFolder, train_set: Any, eval_set: Any, skipped: Skipped, truncated: int
) -> None:
    counts = [f"{len(train_set):,} training rows"]
    if eval_set:
        counts.append(f"{len(eval_set):,} held out")
    if truncated:
        counts.append(f"{truncated:,} truncated to {options.max_length} tokens")
    if skipped.records:
        counts.append(f"{len(skipped.records):,} skipped, listed in skipped_rows.jsonl:\n{skipped.reasons()}")
    say(f"Run      {folder.path}")
    say(f"Data     {', '.join(counts)}")


def print_plan(options: Options, model: Any, packing: Packing) -> None:
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    tuning = f"LoRA rank {options.lora_rank}" if options.tuner_type == "lora" else "full tuning"
    mixed = "bfloat16" if options.bf16 else "float16" if options.fp16 else options.torch_dtype
    precision = options.torch_dtype if mixed == options.torch_dtype else f"{options.torch_dtype} mixed with {mixed}"
    batch = options.per_device_train_batch_size * options.gradient_accumulation_steps * options.world_size
    unit = {"sft": "rows", "dpo": "pairs", "grpo": f"completions in groups of {options.num_generations}"}[
        options.method
    ]
    say(f"Model    {options.model}, {tuning}: {trained / 1e6:,.2f}M of {total / 1e6:,.2f}M parameters train")
    say(f"Device   {device_name(options)}, {precision}")
    say(f"Step     {options.method.upper()} on {batch} {unit}; {packing}\n")
