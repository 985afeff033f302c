"""Putting the kernels into one model, and taking them out again. No class and no weight is changed."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from torch import nn
from transformers import PreTrainedModel

from swiftrl.kernels import gated, head, lora, norm, rotary
from swiftrl.kernels.last_layer import LastLayer
from swiftrl.model.families import recurrent_kind
from swiftrl.model.head import LmHead, LogProbHead
from swiftrl.model.parts import layers_in, text_part
from swiftrl.packing import attention_interface, forward


def apply_kernels(model: PreTrainedModel) -> ExitStack:
    """For a causal language model. Closing the result takes them out."""
    undo = apply_layer_kernels(model)
    parts = dict(layers[-1].named_children()) if (layers := layers_in(text_part(model))) else {}
    if "self_attn" in parts and "mlp" in parts:
        for hook in LastLayer(parts["self_attn"], parts["mlp"]).hooks:
            undo.enter_context(hook)
    undo.enter_context(model.register_forward_pre_hook(_use_tiled_head, with_kwargs=True))
    return undo


def apply_layer_kernels(model: nn.Module) -> ExitStack:
    undo = ExitStack()

    def set_forward(module: nn.Module, function: Callable[..., object]) -> None:
        if "forward" not in vars(module):
            undo.callback(delattr, module, "forward")
        module.forward = function

    layers = layers_in(model)
    blocks = [block for layer in layers for block in layer.children() if "forward" not in vars(block)]
    for layer in filter(gated.suits, layers):
        set_forward(layer.mlp, partial(gated.forward, layer))
    for block in filter(rotary.suits, blocks):
        set_forward(block, partial(rotary.forward, block))
    for block in blocks:
        # A recurrent layer's adapter takes the place of its `forward`.
        if not recurrent_kind(block) and (adapted := set(filter(lora.suits, block.children()))):
            set_forward(block, partial(lora.block_forward, block, adapted, block.forward))
    for module in model.modules():
        if lora.suits(module) and "forward" not in vars(module):
            set_forward(module, partial(lora.forward, module))
        elif norm.is_llamas(module):
            set_forward(module, partial(norm.llama_forward, module))
        elif norm.is_gemmas(module):
            set_forward(module, partial(norm.gemma_forward, module))
    return undo


def _use_tiled_head(model: PreTrainedModel, args: object, keywords: dict[str, object]) -> tuple[object, object] | None:
    request = keywords.get(forward.KEYWORD)
    if not (isinstance(request, forward.HeadRequest) and isinstance(request.head, LogProbHead)):
        return None
    lm_head, temperature = LmHead.of(model), request.head.temperature
    if not (attention_interface.KEYWORD in keywords and request.targets.is_cpu and head.suits(lm_head)):
        return None
    tiled = replace(request, head=lambda _, states, targets: head.log_probs(lm_head, temperature, states, targets))
    return args, keywords | {forward.KEYWORD: tiled}
