"""What a token costs in a model's layers. One layer of each kind is run without weights, forward and backward."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from swiftrl.kernels.install import apply_layer_kernels
from swiftrl.model.families import recurrent_kind
from swiftrl.model.parts import layers_in
from swiftrl.packing.attention import SegmentAttention
from swiftrl.packing.attention_interface import NAME, AttentionSettings, mixing_inputs
from swiftrl.packing.recurrent_layers import install_adapters
from swiftrl.packing.tree import Segment
from swiftrl.planning.meta_trace import DryRun, hollow_out
from swiftrl.rollout.recurrent_cache import RecordingRecurrence

TOKENS = 64


@dataclass(frozen=True)
class Stack:
    """Sums over the layers, for one token. Memory is in bytes."""

    states: float = 0  # the layers' inputs, which are all that gradient checkpointing saves
    saved: float = 0  # activations saved for the backward pass
    flops: float = 0  # of the forward pass, without attention
    trained_flops: float = 0  # the share of `flops` in trainable weights
    traffic: float = 0  # bytes read and written, without the weights
    calls: float = 0  # kernel launches in a forward pass of any length
    keys: int = 0  # elements in the KV cache
    values: int = 0
    attention: int = 0  # multiply-adds per pair of a query and a key
    attention_layers: int = 0
    recurrent_state: int = 0  # bytes for each sequence, whatever its length
    # These are the largest layer's, not sums.
    scoring_peak: float = 0
    training_peak: float = 0
    layer_saved: float = 0


def stacked(layers: Iterable[Stack]) -> Stack:
    columns = list(zip(*map(astuple, layers), strict=True))
    return Stack(*map(sum, columns[:-3]), *map(max, columns[-3:]))


def layers_of(module: nn.Module) -> Sequence[nn.Module]:
    """Return the layers that support gradient checkpointing, or else the members of the longest ModuleList."""
    if known := layers_in(module):
        return known
    return list(max((m for m in module.modules() if isinstance(m, nn.ModuleList)), key=len, default=[module]))


def traced(decoder: PreTrainedModel, compute: torch.dtype) -> tuple[Stack, Stack]:
    """Measure the stock layers, then swiftrl's kernels. `decoder` is on the meta device, and is unusable afterwards."""
    hollow_out(decoder)
    decoder.set_attn_implementation(NAME)
    install_adapters(decoder)
    # Mamba's scan pads a shorter sequence to a whole chunk, which would overstate what a token costs.
    tokens = max([TOKENS, *(module.chunk_size for module in decoder.modules() if recurrent_kind(module) == "Mamba-2")])
    attend = SegmentAttention([Segment(tokens)], varlen=False)
    recurrence = RecordingRecurrence([tokens], [])
    widths = [0, 0, 0, 0]
    kinds: dict[tuple, tuple[Stack, Stack, object]] = {}
    layers: list[tuple[Stack, Stack]] = []

    def attention(query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
        widths[:] = key[0, :, 0].numel(), value[0, :, 0].numel(), query.size(1) * (key.size(3) + value.size(3)), 1
        key, value = key[:, :, :tokens], value[:, :, :tokens]  # DeepSeek-V4 appends compressed ones
        return attend(query, key, value, AttentionSettings(settings.scale, sinks=settings.sinks))

    def run(layer: nn.Module, forward: Callable[..., Any], state: Tensor, *args: Any, **kwargs: Any) -> Any:
        kind = type(layer), *((name, p.shape, p.requires_grad) for name, p in layer.named_parameters())
        if kind not in kinds:
            widths[:] = 0, 0, 0, 0
            recurrence.states.clear()
            output = forward(state, *args, **kwargs)
            state_bytes = sum(each.nbytes for each in recurrence.states)
            measure = partial(_measured, layer, lambda x: forward(x, *args, **kwargs), state, [*widths, state_bytes])
            own = measure()
            with apply_layer_kernels(layer):
                kinds[kind] = own, measure(), output
        layers.append(kinds[kind][:2])
        return kinds[kind][2]

    for layer in layers_of(decoder):
        layer.forward = partial(run, layer, layer.forward)
    ids = torch.zeros(1, tokens, dtype=torch.long)
    autocast = torch.autocast("cpu", compute, enabled=compute != torch.float32)
    with torch.random.fork_rng([]), torch.no_grad(), autocast, DryRun():
        # Without a mask of ours the model builds its own, which an indexer reads.
        inputs = mixing_inputs(attention, recurrence, ids.device) | {"attention_mask": None}
        decoder.train()(input_ids=ids, use_cache=False, **inputs)
    return stacked(own for own, _ in layers), stacked(tuned for _, tuned in layers)


def _measured(layer: nn.Module, forward: Callable, state: Tensor, widths: list[int]) -> Stack:
    tokens = state.size(1)
    with DryRun() as scoring:
        forward(state)
    with torch.enable_grad(), DryRun() as training:
        result = tree_leaves(forward(state := state.detach().requires_grad_()))[0]
        saved = training.live
        torch.autograd.grad(result, state, torch.ones_like(result))
    flops = scoring.flops / tokens
    costs = state.nbytes / tokens, saved / tokens, flops, flops * _trained_share(layer), scoring.traffic / tokens
    peaks = ((size + state.nbytes) / tokens for size in (scoring.peak, training.peak))
    return Stack(*costs, scoring.calls, *widths, *peaks, saved / tokens)  # type: ignore[call-arg]


def guessed(module: nn.Module, compute: torch.dtype) -> Stack:
    """Estimate the costs from the linear layers' widths, for vision towers and layers that cannot be traced."""
    layers = []
    for layer in layers_of(module):
        matrices = [(name, p) for name, p in layer.named_parameters() if p.ndim == 2]
        own = [p for name, p in matrices if "lora_" not in name] or [nn.Parameter(torch.empty(0, 0))]
        width, size = max(min(p.shape) for p in own), compute.itemsize
        adapted = sum(p.size(1) for name, p in matrices if "lora_A" in name)
        saved = size * (2 * width + 1.5 * sum(len(p) for p in own) + adapted * (size < 4))
        flops = 2.0 * sum(p.numel() for _, p in matrices)
        costs = width * size, saved, flops, flops * _trained_share(layer), 4 * saved, 6 * len(matrices)
        layers.append(Stack(*costs, width, width, 2 * width, 1, 0, saved, 1.4 * saved, saved))
    return stacked(layers)


def _trained_share(layer: nn.Module) -> float:
    sizes = [(p.numel(), p.requires_grad) for p in layer.parameters()]
    return sum(size for size, trains in sizes if trains) / max(1, sum(size for size, _ in sizes))
