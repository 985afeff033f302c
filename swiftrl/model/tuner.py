"""Which weights train: LoRA's configuration, and full tuning's frozen parts."""

import copy
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model
from transformers import PreTrainedModel

from swiftrl.checkpoints import read_record
from swiftrl.distributed import shards
from swiftrl.errors import UserError, did_you_mean, first_line, require
from swiftrl.model.families import bypassed_by_fused_kernels, grouped_linear_layers
from swiftrl.model.parts import AUDIO_PARTS, Parts, is_linear
from swiftrl.model.peft_tuners import peft_tuner_config
from swiftrl.model.source import ModelSource
from swiftrl.model.task_model import encoder_head_modules
from swiftrl.options.options import LORA, Options


def skeleton(options: Options, source: ModelSource) -> PreTrainedModel:
    """Build the model without weights, to check layer names early. PEFT checks late, and only that one matches."""
    with torch.device("meta"):
        return source.auto_class.from_config(copy.deepcopy(source.config), trust_remote_code=options.trust_remote_code)


def new_adapter_config(
    options: Options, source: ModelSource, model: PreTrainedModel, scores: bool = False
) -> PeftConfig | None:
    """Return the new adapters' config, or None for full tuning and loaded adapters. `scores` trains the score head."""
    if not options.has_adapters or options.adapters:
        return None
    head = model.get_output_embeddings()
    layers = {name: m for name, m in model.named_modules() if isinstance(getattr(m, "weight", None), torch.Tensor)}
    adaptable = {name: module for name, module in layers.items() if module.weight.ndim == 2 and module is not head}
    whole = _trained_whole(options, source, model, scores)
    left_out = _left_out_of_all_linear(options, model)
    if source.is_encoder:  # an embedding has no use for BERT's pooler
        outside = {*whole, "pooler"}
        left_out |= {layer for name, layer in layers.items() if outside.intersection(name.split(".")[:2])}
    usual = {name: module for name, module in adaptable.items() if module not in left_out}
    kinds = [name for name in options.target_modules if name.startswith("all-")]
    named = [name for name in options.target_modules if name not in kinds]
    targets: str | list[str] = "all-linear"
    if options.target_regex:
        targets = options.target_regex
        matched = {name for name in layers if re.fullmatch(targets, name)}
        require(
            matched and matched <= adaptable.keys(),
            f"--target_regex must match only layers that can take an adapter, such as {list(adaptable)[-1]}.",
        )
    elif source.is_vlm and "all-linear" in options.target_modules:
        parts = Parts(model)
        adapted = {"llm"} if options.tuner_type == "lora_llm" else options.unfrozen_parts
        unfrozen = {name: layer for name, layer in usual.items() if parts.of(name) in adapted}
        require(unfrozen, "every part is frozen. Set --freeze_llm, --freeze_aligner or --freeze_vit to false.")
        targets = _endings("target_modules", kinds, unfrozen) + _endings("target_modules", named, adaptable)
    elif source.is_encoder:
        targets = _endings("target_modules", kinds, usual) + _endings("target_modules", named, usual)
    elif left_out or (_has_experts(model) and not _resumes_on_experts(options)):
        # Given all-linear or a bare gate_proj, PEFT would also adapt some families' routed experts and routers.
        targets = sorted({".".join(path.split(".")[-2:]) for path in _endings("target_modules", kinds, usual)})
        targets += _endings("target_modules", named, adaptable)
    elif options.target_modules != ["all-linear"]:
        targets = _endings("target_modules", options.target_modules, adaptable)
    parameters = dict(model.named_parameters())
    saved = _endings("modules_to_save", options.modules_to_save, layers) + whole
    task_type = ("SEQ_CLS" if scores else "FEATURE_EXTRACTION") if source.is_encoder else "CAUSAL_LM"
    if options.tuner_type not in LORA:
        return peft_tuner_config(options, model, task_type, targets, saved)
    config = LoraConfig(
        task_type=task_type,
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=targets,
        target_parameters=_endings("target_parameters", options.target_parameters, parameters) or None,
        modules_to_save=saved or None,
        bias=options.lora_bias,
        use_rslora=options.use_rslora,
        use_dora=options.use_dora,
        init_lora_weights=_initialisation(options),
        revision=options.model_revision,
    )
    _check_mamba_targets(config, model)
    if config.lora_dropout and _adapts_bare_weights(model, config):
        require(
            "lora_dropout" not in options.given,
            "adapters on experts and on --target_parameters take no dropout. Use --lora_dropout 0.",
        )
        config.lora_dropout = 0.0
    return config


def _trained_whole(options: Options, source: ModelSource, model: PreTrainedModel, scores: bool) -> list[str]:
    """The modules that train without adapters: a score head or classifier, and under lora_llm the vision parts."""
    names = encoder_head_modules(model) if source.is_encoder else ["score"] * scores
    if options.tuner_type != "lora_llm":
        return names
    require(source.is_vlm, "--tuner_type lora_llm is for a model that takes images or audio. Use lora.")
    # PEFT swaps in a copy of each. Those that hold the weights are the smallest, so the tower keeps its structure.
    parts, whole_parts = Parts(model), ("vit", "aligner", *(AUDIO_PARTS if options.has_audio else ()))
    for name, module in model.named_modules():
        is_inside = any(name.startswith(f"{outer}.") for outer in names)
        if parts.of(name) in whole_parts and list(module.parameters(recurse=False)) and not is_inside:
            names.append(name)
    return names


def _has_experts(model: PreTrainedModel) -> bool:
    return any("experts" in name for name, _ in model.named_parameters())


def _left_out_of_all_linear(options: Options, model: PreTrainedModel) -> set[torch.nn.Module]:
    """Linear layers that LoRA does not fit, and those whose adapter a fused kernel would bypass.

    A run that is resumed keeps the adapters that it has.
    """
    grouped = grouped_linear_layers(model)
    stored = _resumed_config(options).get("target_modules") or ()
    if any(name.endswith("out_proj") for name in stored):
        return grouped
    return grouped | bypassed_by_fused_kernels(model)


def _check_mamba_targets(config: LoraConfig, model: PreTrainedModel) -> None:
    """PEFT refuses some families' Mamba layers, but only once the weights are loaded."""
    if bypassed_by_fused_kernels(model):
        try:
            _adapted_copy(model, config)
        except ValueError as error:
            raise UserError(f"{first_line(error)} The default, all-linear, leaves it out.") from None


def _adapted_copy(model: PreTrainedModel, config: LoraConfig) -> torch.nn.Module:
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        return get_peft_model(copy.deepcopy(model), replace(config, lora_dropout=0.0, init_lora_weights=True))


def _initialisation(options: Options) -> str | bool:
    """PEFT repeats PiSSA's SVD whenever it loads the adapter. The fast SVD is random, so it would give another base."""
    name = options.init_weights
    if name.startswith("pissa_niter") and _resumed_config(options).get("init_lora_weights") != name:
        return "pissa"
    return {"true": True, "false": False}.get(name, name)


def _resumes_on_experts(options: Options) -> bool:
    """Whether the checkpoint to resume has adapters on experts that no flag asked for, which it then keeps."""
    return not set(_resumed_config(options).get("target_parameters") or ()) <= set(options.target_parameters)


def _resumed_config(options: Options) -> dict[str, Any]:
    start = options.resume_from_checkpoint
    return read_record(Path(start, "adapter_config.json")) if start else {}


def _adapts_bare_weights(model: PreTrainedModel, config: LoraConfig) -> bool:
    """Whether PEFT would adapt bare parameters. It adds an MoE's experts by its own rules, so try it on a copy."""
    if not config.target_parameters and all(weight.ndim != 3 for weight in model.parameters()):
        return False
    return any(hasattr(module, "parameter_name") for module in _adapted_copy(model, config).modules())


def _endings(flag: str, wanted: list[str], layers: Mapping[str, object]) -> list[str]:
    """Check that each wanted name matches a layer, and expand all-linear, all-embedding and all-norm."""
    kinds = {
        "all-linear": is_linear,
        "all-embedding": lambda layer: isinstance(layer, torch.nn.Embedding),
        "all-norm": lambda layer: "norm" in type(layer).__name__.lower(),
    }
    endings = []
    for name in wanted:
        if name in kinds:
            found = [path for path, layer in layers.items() if kinds[name](layer)]
        else:
            found = [name] if any(f".{path}".endswith(f".{name}") for path in layers) else []
        if not found:
            known = sorted({path.rpartition(".")[2] for path in layers})
            raise UserError(
                f"--{flag} {name} names no layer that it can apply to.{did_you_mean(name, [*known, *kinds])} "
                f"This model has: {' '.join(known)}."
            )
        endings += found
    return endings


def freeze(options: Options, source: ModelSource, model: PreTrainedModel) -> None:
    """Apply full tuning's --freeze_* flags, then its --trainable_parameters flags, which override them."""
    parameters = dict(model.named_parameters())
    frozen = _named(parameters, "freeze_parameters", options)
    allowance = options.freeze_parameters_ratio * sum(shards.size(parameter) for parameter in parameters.values())
    for name, parameter in parameters.items():
        if allowance > 0:
            frozen.add(name)
        allowance -= shards.size(parameter)
    parts = Parts(model) if source.is_vlm else None
    language = [name for name in parameters if not parts or parts.of(name) == "llm"]
    frozen |= {name for name in parameters if parts and parts.of(name) not in options.unfrozen_parts}
    if count := options.trainable_layers:
        depth = model.config.get_text_config().num_hidden_layers
        chosen = {str(layer) for layer in (range(depth)[-count:] if count > 0 else range(depth)[:-count])}
        frozen |= {name for name in language if next(filter(str.isdecimal, name.split(".")), None) not in chosen}
    frozen -= _named(parameters, "trainable_parameters", options)
    require(len(frozen) < len(parameters), "every weight is frozen. Name those to train with --trainable_parameters.")
    for name in frozen:
        parameters[name].requires_grad_(False)


def _named(parameters: dict[str, torch.nn.Parameter], flag: str, options: Options) -> set[str]:
    patterns = {f"--{flag} {prefix}": f"^{re.escape(prefix)}" for prefix in getattr(options, flag)}
    if regex := getattr(options, f"{flag}_regex"):
        patterns[f"--{flag}_regex {regex}"] = regex
    names: set[str] = set()
    for words, pattern in patterns.items():
        found = {name for name in parameters if re.search(pattern, name)}
        require(found, f"{words} matches no weight. Their names look like {list(parameters)[1]}.")
        names |= found
    return names
