"""Putting the tuned code into one model, and taking it out again. No class is changed, and no weight."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from swiftrl.kernels import gated, head, lora
from swiftrl.kernels.last_layer import LastLayer
from swiftrl.model.head import Head
from swiftrl.model.parts import layers_in, text_part
from swiftrl.packing import reader


def apply_kernels(model: Any, temperature: float) -> ExitStack:
    """For a causal language model that has its Packer. Closing the result undoes it."""
    undo = apply_layer_kernels(model)
    parts = dict(layers[-1].named_children()) if (layers := layers_in(text_part(model))) else {}
    if "self_attn" in parts and "mlp" in parts:
        for hook in LastLayer(parts["self_attn"], parts["mlp"]).hooks:
            undo.enter_context(hook)
    undo.enter_context(model.register_forward_pre_hook(partial(_choose_head, temperature), with_kwargs=True))
    return undo


def apply_layer_kernels(model: Any) -> ExitStack:
    undo = ExitStack()

    def replace(module: Any, forward: Callable[..., Any]) -> None:
        module.forward = forward
        undo.callback(delattr, module, "forward")

    for layer in filter(gated.suits, layers_in(model)):
        replace(layer.mlp, partial(gated.forward, layer))
    for module in filter(lora.suits, model.modules()):
        if "forward" not in vars(module):
            replace(module, partial(lora.forward, module))
    return undo


def _choose_head(temperature: float, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    packed = kwargs.get("fused_lm_head") and "shift_labels" in kwargs
    routed = kwargs.get("output_router_logits", getattr(model.config.get_text_config(), "output_router_logits", False))
    if not packed or routed or reader.KEYWORD in kwargs or not kwargs["input_ids"].is_cpu:
        return None
    if not head.suits(own := Head.of(model)):
        return None
    count = kwargs.pop("num_items_in_batch", None)
    return args, kwargs | reader.reading(partial(head.scores, own, temperature, count))
