"""A gated MLP that keeps two of its four wide activations for the backward pass, and computes the others again."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.llama.modeling_llama import LlamaMLP

from swiftrl.kernels import lora
from swiftrl.kernels.code import is_written_like


def suits(layer: GradientCheckpointingLayer) -> bool:
    """Whether the layer's MLP has the code of Llama's, as most families' have under a name of their own."""
    mlp = getattr(layer, "mlp", None)
    if mlp is None or not is_written_like(mlp, LlamaMLP):
        return False
    return lora.suits(mlp.down_proj) or lora.is_whole_linear(mlp.down_proj)


def forward(layer: GradientCheckpointingLayer, x: Tensor) -> Tensor:
    mlp = layer.mlp

    def rest(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    wide = mlp.gate_proj(x), mlp.up_proj(x)
    if layer.gradient_checkpointing or not torch.is_grad_enabled():
        return rest(*wide)
    return checkpoint(rest, *wide, use_reentrant=False)
