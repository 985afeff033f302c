"""The model card. It names no path, since it may be uploaded."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from swiftrl.checkpoints import read_record
from swiftrl.hubs import HUB_ID
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.options.stored import checkpoint_of

# A model's folder in the cache of Hugging Face or ModelScope, which writes `___` for a dot.
CACHED = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/|modelscope/hub/(?:models/)?([^/]+)/([^/]+)/?$")
GENERATED = re.compile(
    r"---\n((base_model|library_name|tags):.*\n|- .*\n)*---\n\n# A model trained with swiftrl\n\n"
    r"((It was trained with this system prompt:\n\n)?(?P<fence>`{3,})text\n((?!(?P=fence)).*\n)*(?P=fence)\n\n){1,2}"
    r"## Use\n\n`\w+\.from_pretrained` loads it\. The base model's licence applies\.\n"
)
SHOWN = "tuner_type learning_rate beta reward_funcs"


def is_generated(card: Path) -> bool:
    """Whether the file is a card that swiftrl generated and nobody has edited."""
    return bool(GENERATED.fullmatch(card.read_text(encoding="utf-8", errors="replace")))


def base_on_hub(options: Options) -> str | None:
    """Return the base model's hub id, if that is known."""
    folder = checkpoint_of(options)
    trained_on = read_record(folder / "args.json").get("model") if folder and not options.adapters else None
    base = str(trained_on or options.model).rpartition("::")[2]
    if cached := CACHED.search(base):
        return "/".join(filter(None, cached.groups())).replace("___", ".")
    return base if HUB_ID.fullmatch(base) and not Path(base).exists() else None


def model_card(options: Options, auto_class: str) -> str:
    folder = checkpoint_of(options)
    args, state = (read_record(folder / name) if folder else {} for name in ("args.json", "trainer_state.json"))
    base = str(options.model if options.adapters else args.get("model") or options.model)
    hub_id = base_on_hub(options)
    method = options.task_type if options.has_task else str(args.get("rlhf_type") or "sft")
    is_adapter = options.adapters and not options.merge_lora
    header = ModelCardData(
        base_model=hub_id,
        library_name="peft" if is_adapter else "transformers",
        tags=["swiftrl", method] if args else ["swiftrl"],
    )
    facts: dict[str, Any] = {"base model": hub_id or Path(base).name}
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


def _without_folders(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(Path(str(item)).name for item in value)
    return str(value)


def _block(text: str) -> str:
    """Put text in a code block, fenced with more backticks than any run of them in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
