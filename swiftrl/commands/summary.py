"""What a run says before it starts."""

from typing import Any

from swiftrl.console import say
from swiftrl.data.skipped import Skipped
from swiftrl.data.tokenised import Tokenised
from swiftrl.model.device import device_name
from swiftrl.options.options import Options
from swiftrl.packing.hooks import Packing


def data_line(
    options: Options, train: Tokenised, train_set: Any, validation: Tokenised | None, skipped: Skipped
) -> str:
    counts = [f"{'streamed; checked the first ' * options.streaming}{len(train.dataset):,} training rows"]
    if options.packing and not options.streaming:
        counts.append(f"in {len(train_set):,} packs of up to {options.packing_length} tokens")
    if validation:
        counts.append(f"{len(validation.dataset):,} held out")
    if truncated := train.truncated + (validation.truncated if validation else 0):
        counts.append(f"{truncated:,} truncated to {options.max_length} tokens")
    if skipped:
        counts.append(f"{len(skipped):,} skipped, listed in skipped_rows.jsonl:\n{skipped.reasons()}")
    return ", ".join(counts)


def print_plan(options: Options, model: Any, packing: Packing) -> None:
    total = model.num_parameters()
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    tuning = f"LoRA rank {options.lora_rank}" if options.tuner_type == "lora" else "full tuning"
    mixed = "bfloat16" if options.bf16 else "float16" if options.fp16 else options.torch_dtype
    precision = options.torch_dtype if mixed == options.torch_dtype else f"{options.torch_dtype} mixed with {mixed}"
    batch = options.per_device_train_batch_size * options.gradient_accumulation_steps * options.world_size
    unit = {"sft": "rows", "dpo": "pairs", "grpo": f"completions in groups of {options.num_generations}"}[
        options.method
    ]
    unit = "packs" if options.packing else unit
    tuning += f" on {options.quant_bits}-bit weights" if options.quant_method else ""
    say(f"Model    {options.model}, {tuning}: {trained / 1e6:,.2f}M of {total / 1e6:,.2f}M parameters train")
    say(f"Device   {device_name(options)}, {precision}")
    say(f"Step     {options.method.upper()} on {batch} {unit}; {packing}\n")
