"""Where a model hands its attention over to us: a function that is registered with transformers' AttentionInterface.

A call opts in with the keyword `swiftrl_attention`, which gradient checkpointing also passes to its second forward
pass. Any other call gets plain SDPA, or under `EAGER_NAME` the model's own eager attention.
"""

import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from swiftrl.model.families import QueryTemperature, attention_chunk
from swiftrl.packing import prefix_cache, row_shard
from swiftrl.packing import recurrence as recurrence_module
from swiftrl.packing.recurrence import Recurrence

NAME, EAGER_NAME = "swiftrl", "swiftrl_eager"  # transformers treats names that contain "flash" or "sdpa" specially
KEYWORD = "swiftrl_attention"


@dataclass(frozen=True)
class AttentionSettings:
    """What one layer asks of attention."""

    scale: float
    window: int | None = None  # a token attends to this many tokens, itself included
    chunk: int | None = None  # a token attends only within its own chunk of this many positions
    dropout: float = 0.0
    softcap: float | None = None  # a score becomes softcap * tanh(score / softcap)
    sinks: Tensor | None = None  # [heads]: one more logit in each softmax, whose value is zero
    temperature: QueryTemperature | None = None


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings, /) -> Tensor:
        """From [batch, heads, tokens, size] to [batch, tokens, heads, size]."""


def mixing_inputs(attention: Attention, recurrence: Recurrence, device: torch.device) -> dict[str, object]:
    """Keywords that make a model's attention and its recurrent layers use these two.

    Given a 4D mask, transformers builds no dense one of its own.
    """
    mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
    return {KEYWORD: attention, recurrence_module.KEYWORD: recurrence, "attention_mask": mask}


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *, eager: bool,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    attention = kwargs.pop(KEYWORD, None)
    if attention is None and eager:
        plain = sys.modules[type(module).__module__].eager_attention_forward
        return plain(module, query, key, value, attention_mask, **kwargs)
    if attention is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    if kwargs.get("position_bias") is not None:
        raise NotImplementedError("packed attention has no position_bias")
    settings = AttentionSettings(
        scale=kwargs.get("scaling") or query.size(-1) ** -0.5,
        window=kwargs.get("sliding_window"),
        chunk=attention_chunk(module),
        dropout=kwargs.get("dropout", 0.0),
        softcap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux"),
        temperature=QueryTemperature.of(module),
    )
    # Under autocast the rotary embedding leaves queries and keys in float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    if shard := kwargs.get(row_shard.KEYWORD):
        query, key, value, settings = _by_heads(shard, query, key, value, settings)
    if cache := kwargs.get(prefix_cache.KEYWORD):
        key, value = cache.extended((module, "keys"), key), cache.extended((module, "values"), value)
    output = attention(query, key, value, settings)
    return shard.by_tokens(output) if shard else output, None


def _by_heads(
    shard: row_shard.RowShard, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings
) -> tuple[Tensor, Tensor, Tensor, AttentionSettings]:
    """From this rank's tokens with all heads, to all tokens with this rank's heads."""
    if settings.temperature:  # the layer has counted the tokens from the start of the shard
        indices = torch.arange(shard.start, shard.start + shard.width, device=query.device)
        query = settings.temperature.corrected(query, indices[None])
    if settings.sinks is not None:
        settings = replace(settings, sinks=settings.sinks[shard.own_heads(query.size(1))])
    query, key, value = (shard.by_heads(each.transpose(1, 2)).transpose(1, 2) for each in (query, key, value))
    return query, key, value, settings


def _explicit_mask(**settings: Any) -> Tensor | None:
    """Gemma 4 drops queries before its last layers, which is right without a mask only under the name `sdpa`."""
    return sdpa_mask(**settings | {"allow_is_causal_skip": False})


AttentionInterface.register(NAME, partial(_dispatch, eager=False))
AttentionMaskInterface.register(NAME, _explicit_mask)
AttentionInterface.register(EAGER_NAME, partial(_dispatch, eager=True))
AttentionMaskInterface.register(EAGER_NAME, eager_mask)
