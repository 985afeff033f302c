"""An MLP that takes a long row in tiles, so that its wide activations exist for only one tile at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from swiftrl.model.parts import has_dense_mlp, layers_in

TOKENS = 4096  # in a tile


def tile_mlps(decoder: nn.Module) -> None:
    """A mixture's experts are left as they are, since its router records its logits once for each call."""
    for layer in filter(has_dense_mlp, layers_in(decoder)):
        layer.mlp.forward = partial(_forward, layer, layer.mlp.forward)


def _forward(layer: GradientCheckpointingLayer, plain: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """With gradients, tiles cost one more forward pass. A run that does not checkpoint has the memory to spare."""
    if x.size(1) <= TOKENS or (torch.is_grad_enabled() and not layer.gradient_checkpointing):
        return plain(x)
    run = partial(checkpoint, plain, use_reentrant=False) if torch.is_grad_enabled() else plain
    return torch.cat([run(tile) for tile in x.split(TOKENS, dim=1)], dim=1)
