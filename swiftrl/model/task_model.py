"""What a model's own files say about its task: whether it is BERT-like, its classes, and its pooling."""

import json
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_MASKED_LM_MAPPING, PretrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from swiftrl.errors import UserError, first_line, require
from swiftrl.options.options import Options

# sentence-transformers' names, in its older and newer files.
POOLING = {"mean": "mean_tokens", "cls": "cls_token", "last": "lasttoken"}
PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")


def is_encoder(config: PretrainedConfig) -> bool:
    is_masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING or "AutoModelForMaskedLM" in getattr(config, "auto_map", {})
    return is_masked and not (config.is_encoder_decoder or getattr(config, "is_decoder", False))


def is_classifier(config: PretrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def encoder_head_modules(model: PreTrainedModel) -> list[str]:
    """The layers of an encoder's classifier, which train whole beside any adapters."""
    if model.base_model is model:
        return []
    heads = [name for name, child in model.named_children() if child is not model.base_model and [*child.parameters()]]
    return heads + ["pooler"] * (getattr(model.base_model, "pooler", None) is not None)


def set_classes(config: PretrainedConfig, options: Options) -> None:
    """Write the classes into the config, from which the head is built, and which checkpoints save."""
    config.num_labels = options.num_labels or 1
    if options.class_names:
        config.id2label = dict(enumerate(options.class_names))
        config.label2id = {name: number for number, name in config.id2label.items()}
    config.problem_type = options.problem_type if options.task_type == "seq_cls" else None


def find_pooling(options: Options, path: str, config: PretrainedConfig) -> str:
    """--pooling, or else that of the model's sentence-transformers files."""
    stored = None
    for module in _read(path, "modules.json", options.model_revision) or []:
        kind = module["type"].rpartition(".")[2]
        require(
            kind in PLAIN_MODULES,
            f"{options.model} has a {kind} module after its layers, which swiftrl does not run. Use another model.",
        )
        if kind == "Pooling":
            settings = _read(path, f"{module['path']}/config.json", options.model_revision) or {}
            modes = [name for name, on in settings.items() if name.startswith("pooling_mode_") and on]
            named = "+".join(modes).removeprefix("pooling_mode_") or str(settings.get("pooling_mode"))
            stored = next((ours for ours, theirs in POOLING.items() if named in (ours, theirs)), named)
    pooling = options.pooling or stored or ("mean" if is_encoder(config) else "last")
    require(pooling in POOLING, f"{options.model} is pooled by {pooling}. Choose --pooling mean, cls or last.")
    text = config.get_text_config()
    is_causal = getattr(text, "is_causal", True) and getattr(text, "use_bidirectional_attention", None) is not True
    require(
        is_encoder(config) or (pooling == "last" and is_causal),
        "a decoder's embedding is its last token's, under causal attention. Add --pooling last, or use another model.",
    )
    return pooling


def _read(path: str, name: str, revision: str | None) -> Any:
    file = cached_file(
        path, name, revision=revision, _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )  # fmt: skip
    try:
        return json.loads(Path(file).read_bytes()) if file else None
    except ValueError as error:
        raise UserError(f"{file} is damaged ({first_line(error)}). Copy it again.") from None
