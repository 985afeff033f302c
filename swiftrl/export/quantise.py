"""Quantised exports, each by its format's own library: bitsandbytes, or llm-compressor for FP8, GPTQ and AWQ."""

import io
import math
import os
import sys
from contextlib import nullcontext, redirect_stderr
from dataclasses import replace
from pathlib import Path

import torch
from datasets import Dataset
from torch import nn
from transformers import AutoConfig, PreTrainedModel

from swiftrl.console import is_debugging
from swiftrl.errors import UserError, first_line, require
from swiftrl.export.drift import Drift, log_probs
from swiftrl.export.files import write_model, write_preprocessing
from swiftrl.model.kernels import NO_HUB_KERNELS
from swiftrl.model.load import load_base
from swiftrl.model.oom import is_oom, release_memory
from swiftrl.model.parts import Parts
from swiftrl.model.source import ModelSource
from swiftrl.model.tuner import skeleton
from swiftrl.options.options import Options
from swiftrl.scratch import draft_folder

# Besides the LM head and the vision parts, these keep their precision: routers, and the small gates of hybrids.
SENSITIVE = ("mlp.gate", "router", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba")
GROUP_SIZES = (128, 64, 32, 16)
Rows = list[list[int]]  # of token ids


def check_device(options: Options) -> None:
    require(
        options.target.quant_method != "awq" or torch.cuda.is_available(),
        "llm-compressor's AWQ needs a GPU. Use --quant_method gptq, which also runs on a CPU.",
    )


def with_group_size(options: Options, source: ModelSource) -> Options:
    """A group of weights shares one scale, and each layer's inputs must fill whole groups."""
    if options.target.quant_method not in ("gptq", "awq"):
        return options
    model = skeleton(options, source)
    skipped = _skipped(model, source)
    widths = {
        each.in_features for name, each in model.named_modules() if type(each) is nn.Linear and name not in skipped
    }
    fitting = [size for size in (options.group_size, *GROUP_SIZES) if size and not any(w % size for w in widths)]
    require(
        fitting and options.group_size in (None, *fitting),
        f"--group_size {options.group_size or GROUP_SIZES[-1]} does not divide the layers' widths, "
        f"{', '.join(map(str, sorted(widths)))}. " + (f"Use {max(fitting)}." if fitting else "Use bnb or fp8."),
    )
    return replace(options, group_size=fitting[0])


def write_quantised(options: Options, source: ModelSource, folder: Path, calibration: Rows, probe: Rows) -> Drift:
    """Merge, then quantise. Plain transformers loads the result, which is compared with the merged model."""
    with draft_folder(folder.parent) as merged:
        plain = source
        if options.adapters or source.quantisation:
            write_model(options, source, merged)
            config = AutoConfig.from_pretrained(merged, trust_remote_code=options.trust_remote_code)
            options, plain = replace(options, model_revision=None), replace(source, path=str(merged), config=config)
        # The libraries' progress bars cannot be turned off, and in a file or a pipe they are only noise.
        with nullcontext() if sys.stderr.isatty() or is_debugging() else redirect_stderr(io.StringIO()):
            drift = _quantise(options, plain, folder, calibration, probe)
    require(drift.kl < math.inf, "the quantised model gives NaN. Nothing was written. Try --torch_dtype bfloat16.")
    write_preprocessing(source, folder)
    return drift


def _quantise(options: Options, plain: ModelSource, folder: Path, calibration: Rows, probe: Rows) -> Drift:
    cpu = not torch.cuda.is_available()
    loading = replace(options, adapters=[], quant_method=None, use_cpu=cpu)
    model = load_base(loading, plain).eval()
    expected = log_probs(model, probe)
    if options.target.quant_method == "bnb":
        del model
        model = load_base(replace(loading, **vars(options.target)), plain)
    else:
        _compress(options, model, plain, calibration)
    model.save_pretrained(folder, max_shard_size=options.max_shard_size.upper())
    del model
    release_memory()
    settings = {"dtype": "auto", "trust_remote_code": options.trust_remote_code, **NO_HUB_KERNELS}
    model = plain.auto_class.from_pretrained(folder, device_map="cpu" if cpu else "auto", **settings)
    return Drift.between(expected, log_probs(model, probe))


def _skipped(model: PreTrainedModel, source: ModelSource) -> list[str]:
    vision = tuple(f"{name}." for name in Parts(model).vision_modules()) if source.multimodal else ()
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and (module is model.get_output_embeddings() or name.endswith(SENSITIVE) or f"{name}.".startswith(vision))
    ]


def _compress(options: Options, model: PreTrainedModel, source: ModelSource, calibration: Rows) -> None:
    """It changes the model, whose `save_pretrained` then writes the compressed-tensors format."""
    if not is_debugging():
        os.environ.setdefault("LLM_COMPRESSOR_LOG_LEVEL", "ERROR")
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier

    method, skipped = options.target.quant_method, _skipped(model, source)
    if method == "fp8":  # a scale for each output channel, and activations scaled as they come, so it needs no data
        recipe = [QuantizationModifier(targets="Linear", scheme="FP8_DYNAMIC", ignore=skipped)]
        data = {}
    else:
        weights = QuantizationArgs(
            num_bits=options.target.quant_bits,
            strategy="group",
            group_size=options.group_size,
            symmetric=method == "gptq",
        )
        settings = {
            "config_groups": {"all": QuantizationScheme(targets=["Linear"], weights=weights)},
            "ignore": skipped,
        }
        recipe = [GPTQModifier(**settings)] if method == "gptq" else [AWQModifier(), QuantizationModifier(**settings)]
        rows = Dataset.from_dict({"input_ids": calibration, "attention_mask": [[1] * len(ids) for ids in calibration]})
        data = {"dataset": rows, "num_calibration_samples": len(rows), "shuffle_calibration_samples": False}
    try:
        oneshot(model=model, processor=source.tokenizer, recipe=recipe, **data)
    except Exception as error:
        if is_debugging():
            raise
        fix = "Lower --quant_n_samples or --max_length." if is_oom(error) else "Try another --quant_method."
        raise UserError(f"llm-compressor failed on this model. {fix}\n  {first_line(error)}") from None
