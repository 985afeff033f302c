"""A gated MLP that keeps two of its four wide activations for the backward pass, and computes the others again."""

from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaMLP

from swiftrl.kernels import lora


def suits(layer: Any) -> bool:
    """Most families repeat Llama's MLP word for word, under a name of their own."""
    mlp = getattr(layer, "mlp", None)
    if mlp is None or "forward" in vars(mlp) or _steps(type(mlp).forward) != _steps(LlamaMLP.forward):
        return False
    return lora.suits(mlp.down_proj) or lora.is_whole_linear(mlp.down_proj)


def forward(layer: Any, x: Tensor) -> Tensor:
    mlp = layer.mlp

    def rest(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    wide = mlp.gate_proj(x), mlp.up_proj(x)
    if layer.gradient_checkpointing or not torch.is_grad_enabled():
        return rest(*wide)
    return checkpoint(rest, *wide, use_reentrant=False)


def _steps(function: Any) -> tuple[Any, ...] | None:
    code = getattr(function, "__code__", None)
    return (code.co_code, code.co_names, code.co_argcount) if isinstance(code, CodeType) else None
