"""Which files of a folder are its model, and replacing exactly those. No torch."""

import re
from pathlib import Path

from swiftrl.errors import require
from swiftrl.runs.checkpoints import read_record

# What transformers, PEFT and vLLM load from a model's folder. Any that stayed would be mixed with the new model's.
MODEL_FILE = re.compile(
    r"(pytorch_)?model(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
    r"|adapter_(config\.json|model\.safetensors|model\.bin)|value_head\.(safetensors|bin)"
    r"|(generation_|tokenizer_|processor_|preprocessor_|video_preprocessor_)?config\.json"
    r"|tokenizer\.(json|model)|special_tokens_map\.json|added_tokens\.json|vocab\.(json|txt)|merges\.txt"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[\w.-]+\.jinja"
)


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]


def require_replaceable(folder: Path) -> None:
    """Many programs call their settings config.json."""
    config = folder / "config.json"
    require(
        not config.exists() or "model_type" in read_record(config),
        f"{config} is not a model's, and would be overwritten. Move it, or give another --output_dir.",
    )


def replace_model(draft: Path, target: Path) -> None:
    """Move the draft's files into `target`, and remove what is left of the model that was there."""
    new = files_in(draft)
    present = [*target.glob("*"), *target.glob("additional_chat_templates/*")]
    for name in new:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(target / name)
    for path in present:
        name = path.relative_to(target).as_posix()
        if MODEL_FILE.fullmatch(name) and name not in new:
            path.unlink()
