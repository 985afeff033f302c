"""Measures a model's sizes and costs by building it on the meta device."""

import copy
import math
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import PeftConfig, get_peft_model
from torch import nn
from transformers import AutoModelForSequenceClassification, PretrainedConfig, PreTrainedModel

from swiftrl.model.divisors import Divisors
from swiftrl.model.families import needs_eager_attention, packing_obstacle
from swiftrl.model.load import causal_lm
from swiftrl.model.merged import is_plain_lora
from swiftrl.model.parts import Parts, backbone_end, decoder_of, has_dense_mlp
from swiftrl.model.source import ModelSource
from swiftrl.model.tuner import freeze, new_adapter_config
from swiftrl.options.options import Options
from swiftrl.planning.layers import Stack, guessed, layers_of, stacked, traced

BLOCK = 64  # 4-bit weights per quantisation scale


@dataclass(frozen=True)
class Sizes:
    parameters: int
    trained: int
    weight_bytes: int
    trained_bytes: int
    trained_bfloat16: tuple[int, int]  # parameters that train in bfloat16, and the most in one tensor
    casts: int  # bytes of the copies that mixed precision makes
    rebuilt: int  # bytes of the experts' weights, which PEFT rebuilds with their adapters in every forward pass
    adapted: int  # parameters of the weights that have adapters
    linear: int  # parameters of the language model's linear layers
    largest_layer: int
    in_layers: int  # parameters of the decoder layers
    in_experts: int  # of those, the routed experts'
    experts_a_token: int
    mlp_width: int  # of a dense MLP; 0 in a mixture
    divisors: Divisors
    tensors: int
    layers: int
    vocabulary: int
    hidden: int
    heads: int
    key_heads: int  # the fewest that a layer has
    context: int
    head_trains: bool
    tied: bool
    packs: bool  # whether its rows can be packed
    caps_attention: bool  # attention soft-capping, which materialises every score
    eager_attention: bool  # whether padded batches do so too
    caps_logits: bool
    language: Stack
    tuned: Stack  # the costs of `language` with swiftrl's kernels, which need unsharded weights
    tower: Stack  # for one patch
    tower_trains: bool
    patches: float  # image patches per language model token
    patch_pixels: int


def compute_dtype(options: Options) -> torch.dtype:
    if options.bf16:
        return torch.bfloat16
    return torch.float16 if options.fp16 else getattr(torch, str(options.torch_dtype))


def measure(options: Options, source: ModelSource, trains: bool = True, scores: bool = False) -> Sizes:
    """Measure the model as `options` load and tune it. With `scores`, a score head replaces the LM head."""
    model, compute = _weightless(options, source, trains, scores), compute_dtype(options)
    text, vision = source.config.get_text_config(), getattr(source.config, "vision_config", None)
    weights = list(model.parameters())
    trained = [weight for weight in weights if weight.requires_grad]
    narrow = [weight.numel() for weight in trained if weight.dtype == torch.bfloat16]
    parts = Parts(model) if source.is_vlm else None
    decoder, head = decoder_of(model) if parts else backbone_end(model), model.get_output_embeddings()
    linear = [m for m in (*decoder.modules(), head) if isinstance(m, nn.Linear)]
    quantised = _quantised(decoder) if options.quant_method and trains else set()
    layer_configs = list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]
    heads = max(getattr(layer, "num_attention_heads", 1) for layer in layer_configs)
    return Sizes(
        parameters=sum(weight.numel() for weight in weights),
        trained=sum(weight.numel() for weight in trained),
        weight_bytes=sum(_quantised_bytes(w, options) if w in quantised else w.nbytes for w in weights),
        trained_bytes=sum(weight.nbytes for weight in trained),
        trained_bfloat16=(sum(narrow), max(narrow, default=0)),
        casts=sum(m.weight.numel() * compute.itemsize for m in linear[:-1] if m.weight.dtype != compute),
        rebuilt=sum(m.get_param().nbytes for m in model.modules() if hasattr(m, "parameter_name")),
        adapted=sum(m.base_layer.weight.numel() for m in model.modules() if is_plain_lora(m)),
        linear=sum(m.weight.numel() for m in linear),
        largest_layer=max(sum(p.numel() for p in layer.parameters()) for layer in layers_of(decoder)),
        in_layers=sum(p.numel() for layer in layers_of(decoder) for p in layer.parameters()),
        in_experts=sum(p.numel() for name, p in decoder.named_parameters() if "experts" in name and p.ndim == 3),
        experts_a_token=getattr(text, "num_experts_per_tok", None) or 0,
        mlp_width=min(map(_mlp_width, layers_of(decoder))),
        divisors=Divisors.of(options if trains else replace(options, tuner_type="lora"), source, model),
        tensors=len(weights),
        layers=len(layers_of(decoder)),
        vocabulary=0 if scores else len(head.weight),
        hidden=model.get_input_embeddings().weight.size(1),
        heads=heads,
        key_heads=min(getattr(layer, "num_key_value_heads", None) or heads for layer in layer_configs),
        context=source.context_size,
        head_trains=not scores and any(weight.requires_grad for weight in head.parameters()),
        tied=head is not None and head.weight is model.get_input_embeddings().weight,
        packs=not packing_obstacle(decoder, text),
        caps_attention=bool(getattr(text, "attn_logit_softcapping", None)),
        eager_attention=options.attn_impl == "eager" or needs_eager_attention(text) or not decoder._supports_sdpa,
        caps_logits=bool(getattr(text, "final_logit_softcapping", None)),
        tower=guessed(parts.tower, compute) if parts and parts.tower else stacked([Stack()]),
        tower_trains=bool(parts and "vit" in parts.training()),
        patches=_patches(source.config),
        patch_pixels=size**2 if isinstance(size := getattr(vision, "patch_size", 0), int) else 14**2,
        **_language(decoder, compute, options.tuned_layers and not quantised),  # last, since it takes the model apart
    )


def _mlp_width(layer: Any) -> int:
    return int(layer.mlp.down_proj.in_features) if has_dense_mlp(layer) else 0


def _weightless(options: Options, source: ModelSource, trains: bool, scores: bool) -> PreTrainedModel:
    config, dtype = copy.deepcopy(source.config), getattr(torch, str(options.torch_dtype))
    for name in ("attn_logit_softcapping", "output_router_logits"):
        if getattr(config.get_text_config(), name, None):
            setattr(config.get_text_config(), name, None)
    settings = {"dtype": dtype, "experts_implementation": "eager", "trust_remote_code": options.trust_remote_code}
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        if scores and not trains and not source.is_vlm:
            config.num_labels = 1
            return AutoModelForSequenceClassification.from_config(config, **settings).requires_grad_(False)
        model = source.auto_class.from_config(config, **settings)
        adapters = new_adapter_config(options, source, model, scores) if trains else None
        if scores:
            model.get_output_embeddings().weight = model.get_input_embeddings().weight
            model.score = nn.Linear(model.get_input_embeddings().weight.size(1), 1, bias=False, dtype=dtype)
        if options.adapters:
            adapters = PeftConfig.from_pretrained(options.adapters[0])
            adapters.inference_mode, adapters.task_type = False, "CAUSAL_LM"
        if adapters:
            adapters.init_lora_weights = True  # the other initialisations would read the weights
            model = causal_lm(get_peft_model(model, adapters))
        elif trains:
            freeze(options, source, model)
    if not trains:
        return model.requires_grad_(False)
    for weight in model.parameters():
        if weight.requires_grad and weight.dtype == torch.float16:
            weight.data = weight.data.float()
        elif weight.requires_grad and options.quant_method and options.bf16:  # as TRL does
            weight.data = weight.data.bfloat16()
    return model


def _language(decoder: PreTrainedModel, compute: torch.dtype, tunes: bool) -> dict[str, Stack]:
    own = tuned = guessed(decoder, compute)
    with suppress(Exception):  # a layer may need its real weights, or a kernel that is not here
        own, tuned = traced(decoder, compute)
    return {"language": own, "tuned": tuned if tunes else own}


def _quantised(decoder: nn.Module) -> set[torch.Tensor]:
    layers = [m for n, m in decoder.named_modules() if isinstance(m, nn.Linear) and "lora_" not in n]
    return {layer.weight for layer in layers if not layer.weight.requires_grad}


def _quantised_bytes(weight: torch.Tensor, options: Options) -> int:
    """The weight's size in bitsandbytes' format, including its scales."""
    if options.quant_bits == 8:
        return int(weight.numel() + 4 * len(weight))
    blocks = math.ceil(weight.numel() / BLOCK)
    scales = blocks + 4 * math.ceil(blocks / 256) if options.bnb_4bit_use_double_quant else 4 * blocks
    return math.ceil(weight.numel() / 2) + scales


def _patches(config: PretrainedConfig) -> float:
    vision = getattr(config, "vision_config", None)
    if tokens := getattr(config, "mm_tokens_per_image", None):
        return float((config.vision_config.image_size / config.vision_config.patch_size) ** 2 / tokens)
    side = getattr(vision, "spatial_merge_size", None) or getattr(config, "scale_factor", None)
    return float(side or 1 / getattr(config, "downsample_ratio", 1)) ** 2
