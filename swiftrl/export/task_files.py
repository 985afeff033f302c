"""Writing a classifier, an embedding or a reranker, and checking that it loads as what was trained."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from tokenizers import processors
from torch import Tensor
from transformers import PreTrainedModel

from swiftrl.console import notice
from swiftrl.data.task_encode import TaskEncoder
from swiftrl.errors import require
from swiftrl.export.files import write_preprocessing
from swiftrl.export.merging import load_merged
from swiftrl.model.parts import run_backbone
from swiftrl.model.score_head import save_as_classifier
from swiftrl.model.source import ModelSource, open_config
from swiftrl.model.task_head import TaskHead
from swiftrl.model.task_model import POOLING
from swiftrl.options.options import Options
from swiftrl.packing.probes import TOLERANCE, probe_tokens, rounding_dtype


def write_task_model(options: Options, source: ModelSource, encoder: TaskEncoder, folder: Path) -> float:
    """Returns how far the written model's outputs are from the checkpoint's, on average."""
    head, expected = TaskHead.of(options, source.tokenizer), []
    model = load_merged(options, source, lambda adapted: expected.append(_outputs(adapted, head, source)))
    model.save_pretrained(folder, max_shard_size=options.max_shard_size.upper())
    if hasattr(model, "score"):
        save_as_classifier(model.config, folder)
    del model
    if options.task_type == "embedding":
        _write_sentence_transformer(options, source, encoder, folder)
    write_preprocessing(source, folder)

    written = replace(
        options, model=str(folder), adapters=[], quant_method=None, rope_scaling=None, model_revision=None
    )
    model = load_merged(written, replace(source, path=str(folder), config=open_config(written).config))
    gap = (_outputs(model, head, source) - expected[0]).abs().mean().item()
    limit = 2 * TOLERANCE[rounding_dtype(model)] * max(1.0, expected[0].abs().mean().item())
    require(gap <= limit, f"the merged model's outputs are off by {gap:.2g}. Nothing was written.")
    return gap


@torch.no_grad()
def _outputs(model: PreTrainedModel, head: TaskHead, source: ModelSource) -> Tensor:
    ids = probe_tokens(model, 48).view(4, 12)
    if source.is_encoder:
        return head.of_encoder(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    states = run_backbone(model, model.forward, input_ids=ids, use_cache=False).last_hidden_state
    return head(model, states[:, -1], ids[:, -1])["outputs"]


def _write_sentence_transformer(options: Options, source: ModelSource, encoder: TaskEncoder, folder: Path) -> None:
    """The files of sentence-transformers, in the form that all its releases read."""
    if source.template:
        return notice("this embedding reads texts through its chat template, so sentence-transformers cannot run it.")
    tokenizer = source.tokenizer
    if not source.is_encoder:  # sentence-transformers would put each text into a chat template
        tokenizer.chat_template = None
    if encoder.adds_end_token:
        around = tokenizer.convert_ids_to_tokens([*encoder.leading_ids, tokenizer.eos_token_id])
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single=[*around[:-1], "$A", around[-1]],
            special_tokens=[(token, tokenizer.convert_tokens_to_ids(token)) for token in dict.fromkeys(around)],
        )
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modes = {f"pooling_mode_{theirs}": ours == options.pooling for ours, theirs in POOLING.items()}
    prompts = {"prompts": {"query": f"{options.system} ", "document": ""}} if options.system else {}
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": source.config.get_text_config().hidden_size} | modes,
        "sentence_bert_config.json": {"max_seq_length": options.max_length, "do_lower_case": False},
        "config_sentence_transformers.json": {"similarity_fn_name": "cosine"} | prompts,
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
