"""Which files of a folder are its model, and replacing exactly those. No torch."""

import re
from pathlib import Path

from swiftrl.checkpoints import read_record
from swiftrl.errors import require

WEIGHTS = re.compile(
    r"((model|consolidated)(\.safetensors)?(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?"
    r"|model-extra\.safetensors|(adapter_model|value_head)\.(safetensors|bin)"
)
# What transformers, PEFT and vLLM load from a model's folder. A stale one would be mixed with the new model's files.
MODEL_FILE = re.compile(
    rf"{WEIGHTS.pattern}|(adapter_|generation_|tokenizer_|processor_|preprocessor_|video_preprocessor_)?config\.json"
    r"|(tokenizer|tekken|special_tokens_map|added_tokens|vocab)\.json|(tokenizer|spiece|sentencepiece\.bpe)\.model"
    r"|(modules|sentence_bert_config|config_sentence_transformers)\.json"
    r"|(vocab|merges)\.txt|chat_template\.(jinja|json)|additional_chat_templates/[\w.-]+\.jinja"
)


def has_weights(folder: Path) -> bool:
    return any(WEIGHTS.fullmatch(path.name) for path in folder.glob("*"))


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]


def require_replaceable(folder: Path) -> None:
    """Refuse to overwrite a config.json that is not a model's, since many programs use that name."""
    config = folder / "config.json"
    require(
        not config.exists() or "model_type" in read_record(config),
        f"{config} is not a model's, and would be overwritten. Move it, or give another --output_dir.",
    )


def replace_model(draft: Path, target: Path) -> None:
    """Move the draft's files into `target`, and remove what is left of the model that was there."""
    new = files_in(draft)
    # Where there are no weights, a file such as vocab.txt is the user's own.
    present = [*target.glob("*"), *target.glob("additional_chat_templates/*")] if has_weights(target) else []
    for name in new:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(target / name)
    for path in present:
        name = path.relative_to(target).as_posix()
        if MODEL_FILE.fullmatch(name) and name not in new:
            path.unlink()
