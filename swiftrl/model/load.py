"""The policy's weights, and its LoRA adapters."""

import copy
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel
from transformers import AutoModelForCausalLM
from trl.trainer.utils import disable_dropout_in_model

from swiftrl.errors import UserError, did_you_mean, first_line
from swiftrl.model.source import ModelSource, hub_arguments, opening
from swiftrl.options.options import Options


def lora_config(options: Options, source: ModelSource) -> Any:
    """The adapters to create; None for full tuning, and for adapters that are loaded."""
    if options.tuner_type != "lora" or options.adapters:
        return None
    everywhere = options.target_modules == ["all-linear"]
    if not everywhere:
        _check_targets(options, source)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules="all-linear" if everywhere else options.target_modules,
        revision=options.model_revision,
    )


def _check_targets(options: Options, source: ModelSource) -> None:
    """PEFT complains only if no name at all matches, and only once the weights are loaded."""
    with torch.device("meta"):
        config = copy.deepcopy(source.config)
        skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=options.trust_remote_code)
    layers = {f".{name}": m for name, m in skeleton.named_modules() if getattr(m, "weight", torch.empty(0)).ndim == 2}
    endings = sorted(
        {name.rpartition(".")[2] for name, m in layers.items() if m is not skeleton.get_output_embeddings()}
    )
    for target in options.target_modules:
        found = [module for name, module in layers.items() if name.endswith(f".{target}")]
        if not found or skeleton.get_output_embeddings() in found:
            raise UserError(
                f"--target_modules {target} names no layer that can take an adapter.{did_you_mean(target, endings)} "
                f"Use all-linear alone, or some of: {' '.join(endings)}."
            )


def load_policy(options: Options, source: ModelSource) -> Any:
    config = source.config
    if options.command == "rlhf" and hasattr(config, "attention_dropout"):
        config.attention_dropout = 0.0
    if hasattr(config, "output_router_logits"):
        config.output_router_logits = False  # no load-balancing loss, as in ms-swift
    # SDPA cannot cap attention scores: depending on the release it refuses, or silently leaves the cap out.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    with opening("--model", options.model):
        model = AutoModelForCausalLM.from_pretrained(
            options.model,
            config=config,
            dtype=options.torch_dtype,
            attn_implementation=attention,
            **hub_arguments(options),
        )
    # Saved with a full checkpoint, so that the result stops where it was taught to.
    model.generation_config.eos_token_id = source.stop_ids
    if options.command == "rlhf":
        disable_dropout_in_model(model)  # before adapters are attached: they keep --lora_dropout
    if options.tuner_type == "full" and options.torch_dtype == "float16":
        model.float()  # the loss scaler cannot unscale float16 gradients
    return _with_adapter(model, options) if options.adapters else model


def _with_adapter(model: Any, options: Options) -> Any:
    folder = options.adapters[0]
    with opening("--adapters", folder):
        config = PeftConfig.from_pretrained(folder)
        if not isinstance(config, LoraConfig):
            raise UserError(f"--adapters {folder} is not a LoRA adapter. Give one that is.")
        if options.command == "rlhf" or "lora_dropout" in options.given:
            config.lora_dropout = options.lora_dropout
        try:
            model = PeftModel.from_pretrained(model, folder, config=config, is_trainable=True)
        except RuntimeError as error:
            raise UserError(
                f"--adapters {folder} does not fit {options.model}; it was trained on "
                f"{config.base_model_name_or_path}. Leave out --model to use that.\n  {first_line(error)}"
            ) from None
    # args.json should describe the adapter that is trained.
    options.lora_rank, options.lora_alpha, options.lora_dropout = config.r, config.lora_alpha, config.lora_dropout
    targets = config.target_modules
    options.target_modules = [targets] if isinstance(targets, str) else sorted(targets or [])
    return model


def causal_lm(model: Any) -> Any:
    """The transformers model, with any adapters still in its layers."""
    return model.get_base_model() if isinstance(model, PeftModel) else model
