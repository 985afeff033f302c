"""Reward models, critics and classifiers: a language model with a `score` head, named as in transformers."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS
from transformers.utils import cached_file

from swiftrl.console import notice
from swiftrl.errors import UserError, first_line
from swiftrl.model.source import ModelSource
from swiftrl.options.options import Options

HEAD = "score.weight"


def stored_head(path: str, revision: str | None = None) -> Tensor | None:
    """Read the score head of a checkpoint or an adapter without its other weights. None if it has none."""

    def find(name: str) -> str | None:
        return cached_file(path, name, revision=revision, _raise_exceptions_for_missing_entries=False)

    if Path(path, "adapter_config.json").is_file():
        file, key = find("adapter_model.safetensors"), f"base_model.model.{HEAD}"
    elif index := find("model.safetensors.index.json"):
        shard = json.loads(Path(index).read_bytes())["weight_map"].get(HEAD)
        file, key = shard and find(shard), HEAD
    else:
        file, key = find("model.safetensors"), HEAD
    if not file:
        return None
    try:
        with safe_open(file, "pt") as tensors:
            return tensors.get_tensor(key) if key in set(tensors.keys()) else None
    except SafetensorError as error:
        raise UserError(f"{file} is damaged ({first_line(error)}). Copy it again.") from None


def has_score_head(options: Options, source: ModelSource) -> bool:
    heads = [stored_head(source.path, options.model_revision), *map(stored_head, options.adapters)]
    return any(head is not None for head in heads)


def add_score_head(model: PreTrainedModel, options: Options, source: ModelSource, spread: float) -> PreTrainedModel:
    """Add the checkpoint's score head, or else a random one with the standard deviation `spread`."""
    embeddings, output = model.get_input_embeddings(), model.get_output_embeddings()
    # Only the parity check needs logits, so the LM head is tied to the embeddings to save its memory.
    output.weight = embeddings.weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = True
    if not options.has_task:
        model.config.num_labels = 1
    outputs = model.config.num_labels
    model.config.get_text_config().pad_token_id = source.tokenizer.pad_token_id
    weight = stored_head(source.path, options.model_revision)
    if weight is not None and len(weight) != outputs and options.has_task:
        notice(f"the model's head has {len(weight)} outputs, and the task needs {outputs}, so a new one is trained.")
        weight = None
    if weight is None:
        generator = torch.Generator().manual_seed(options.seed)
        weight = spread * torch.randn(outputs, output.in_features, generator=generator)
    weight = weight[:outputs]
    model.score = nn.Linear(output.in_features, outputs, bias=False, device="meta")
    model.score.weight = nn.Parameter(weight.to(model.device, getattr(torch, str(options.torch_dtype))))
    return model


def save_as_classifier(config: PretrainedConfig, folder: str | Path) -> None:
    """Save the config as that of transformers' sequence classifier, if the model has one: the weight names match."""
    if not hasattr(config, "vision_config") and config.model_type in CLASSIFIERS:
        config.architectures = [CLASSIFIERS[config.model_type]]
        config.save_pretrained(folder)


def last_tokens(ids: Tensor, pad_id: int) -> Tensor:
    """Where each row's reward is read. As in transformers, that is the last token that is not the pad token."""
    return (torch.arange(ids.size(1), device=ids.device) * (ids != pad_id)).argmax(dim=1)
