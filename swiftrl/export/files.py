"""Writing a model's folder, and checking that it loads as what was trained."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel

from swiftrl import __version__
from swiftrl.errors import UserError, first_line, require
from swiftrl.export.drift import Drift
from swiftrl.export.merging import load_merged
from swiftrl.export.unloaded import copy_unloaded_weights, restore_omni
from swiftrl.model.families import is_thinker
from swiftrl.model.kernels import NO_HUB_KERNELS
from swiftrl.model.score_head import save_as_classifier, stored_head
from swiftrl.model.source import ModelSource
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.options.stored import BASE, PROMPTING, TASK
from swiftrl.packing.probes import disagreement, probe_tokens
from swiftrl.runs.folder import FORMAT_VERSION


@contextmanager
def writing(folder: Path, suggestion: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"{folder} cannot be written ({first_line(error)}). {suggestion}") from None


def write_model(options: Options, source: ModelSource, folder: Path) -> Drift:
    expected: list[torch.Tensor] = []
    model = load_merged(options, source, lambda adapted: expected.append(_log_probs(adapted)))
    model.save_pretrained(folder, max_shard_size=options.max_shard_size.upper())
    if not hasattr(model, "score"):
        copy_unloaded_weights(options, source, model, folder)
    else:
        save_as_classifier(model.config, folder)
        trained = [head for head in map(stored_head, options.adapters) if head is not None]
        require(
            not trained or model.score.weight.equal(trained[-1][:1].to(model.score.weight)),
            "the merged model does not have the checkpoint's reward head. Nothing was written.",
        )
    write_preprocessing(source, folder)
    del model
    settings = {"dtype": "auto", "trust_remote_code": options.trust_remote_code, **NO_HUB_KERNELS}
    model = source.auto_class.from_pretrained(folder, **settings)
    if is_thinker(source.config):
        restore_omni(options, source, folder)
    problem = disagreement(model, found := _log_probs(model), expected[0], slack=2)
    require(not problem, f"the merged model does not behave as the checkpoint does: {problem}. Nothing was written.")
    return Drift.between(expected[0], found)


def write_preprocessing(source: ModelSource, folder: Path) -> None:
    """Save the tokenizer, the chat template and any processor. Qwen's processor gets the image sizes of training."""
    source.tokenizer.save_pretrained(folder)
    if not source.multimodal:
        return
    processor, measurer = source.multimodal.processing.processor, source.multimodal.measurer
    if measurer.side:
        least, most = measurer.image_bounds()
        processor.image_processor.size = {"shortest_edge": least, "longest_edge": most}
    processor.save_pretrained(folder)


def write_settings(options: Options, folder: Path, merged_adapters: list[str]) -> None:
    """Write the args.json that infer and deploy read, without the paths of the machine that trained."""
    record = {"format_version": FORMAT_VERSION, "swiftrl_version": __version__, "command": "export"}
    record |= {name: getattr(options, name) for name in ("torch_dtype", *PROMPTING.split(), "preserve_thinking")}
    if options.has_task:
        record |= {name: getattr(options, name) for name in (*TASK.split(), "max_length", "truncation_strategy")}
    if options.adapters and not options.merge_lora:  # whoever uses the adapter loads its base
        record |= {name: getattr(options, name) for name in (*BASE.split(), "rope_scaling", "max_model_len")}
    media = environment.portable_media_settings()
    record |= {"env": media, "merged_adapters": merged_adapters}
    (folder / "args.json").write_text(json.dumps(record, indent=2, ensure_ascii=False), encoding="utf-8")


@torch.no_grad()
def _log_probs(model: PreTrainedModel) -> torch.Tensor:
    return model(input_ids=probe_tokens(model, 12)[None], use_cache=False).logits.float().log_softmax(dim=-1)
