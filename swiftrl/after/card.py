"""The model card. It names no path, since it may be uploaded."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.options.stored import checkpoint_of
from swiftrl.runs.checkpoints import read_record

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
SHOWN = "tuner_type learning_rate beta reward_funcs"


def model_card(options: Options, auto_class: str) -> str:
    folder = checkpoint_of(options)
    args, state = (read_record(folder / name) if folder else {} for name in ("args.json", "trainer_state.json"))
    base = str(options.model if options.adapters else args.get("model") or options.model).removeprefix("hf::")
    is_on_hub = bool(HUB_ID.fullmatch(base)) and not Path(base).exists()
    method = str(args.get("rlhf_type") or "sft")
    is_adapter = options.adapters and not options.merge_lora
    header = ModelCardData(
        base_model=base if is_on_hub else None,
        library_name="peft" if is_adapter else "transformers",
        tags=["swiftrl", *[method] * bool(args)],
    )
    facts: dict[str, Any] = {"base model": base if is_on_hub else Path(base).name}
    if args:
        facts |= {"method": method, "steps": state.get("global_step"), "data": args.get("dataset")}
        facts |= {name: args.get(name) for name in SHOWN.split() if method != "sft" or name != "beta"}
    facts |= environment.portable_media_settings()
    facts |= {"max_pixels": options.max_pixels}
    lines = [f"{name}: {_without_folders(value)}" for name, value in facts.items() if value not in (None, [])]
    parts = [
        f"---\n{header.to_yaml()}\n---",
        "# A model trained with swiftrl",
        _block("\n".join(lines)),
        *(["It was trained with this system prompt:", _block(options.system)] if options.system else []),
        "## Use",
        f"`{auto_class}.from_pretrained` loads it. The base model's licence applies.",
    ]
    return "\n\n".join(parts) + "\n"


def _without_folders(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(Path(str(item)).name for item in value)
    return str(value)


def _block(text: str) -> str:
    """Fenced with more backticks than it holds."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
