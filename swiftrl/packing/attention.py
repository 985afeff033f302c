"""Attention over a packed row, plugged in through transformers' AttentionInterface.

A call opts in with the keyword `swiftrl_attention`, which checkpointing hands to the replay too. Any other call
gets plain SDPA.
"""

from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from swiftrl.packing.layout import Segment

NAME = "swiftrl"  # transformers treats names that contain "flash" or "sdpa" specially
KEYWORD = "swiftrl_attention"
# cuDNN is left out: it builds and keeps a graph for every new length.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Attention(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, dropout: float, /
    ) -> Tensor:
        """From [batch, heads, tokens, size] to [batch, tokens, heads, size]."""


def attention_inputs(attention: Attention, device: torch.device) -> dict[str, Any]:
    """Keywords that make a model use `attention`. Given a 4D mask, transformers builds no dense one of its own."""
    return {KEYWORD: attention, "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)}


def _dispatch(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    attention = kwargs.pop(KEYWORD, None)
    if attention is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    for feature in ("softcap", "s_aux", "position_bias"):
        if kwargs.get(feature) is not None:
            raise NotImplementedError(f"packed attention has no {feature}")
    scale = kwargs.get("scaling") or query.size(-1) ** -0.5
    # Under autocast the rotary embedding leaves queries and keys in float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    return attention(query, key, value, scale, kwargs.get("sliding_window"), kwargs.get("dropout", 0.0)), None


AttentionInterface.register(NAME, _dispatch)
AttentionMaskInterface.register(NAME, sdpa_mask)


def has_varlen(device: torch.device, dtype: torch.dtype) -> bool:
    half = dtype in (torch.bfloat16, torch.float16)
    return device.type == "cuda" and half and torch.cuda.get_device_capability(device)[0] >= 8


class SegmentAttention:
    """Each segment attends causally to its prompt's segment and to itself."""

    def __init__(self, segments: list[Segment], varlen: bool) -> None:
        self.segments = segments
        self.varlen = varlen
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}  # shared by all layers
        self._varlen_layout: tuple[Tensor, Tensor, Tensor, int, int] | None = None

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, dropout: float
    ) -> Tensor:
        if self.varlen and not dropout:
            return self._in_one_call(query, key, value, scale, window)
        with sdpa_kernel(BACKENDS):
            return self._by_segment(query, key, value, scale, window, dropout)

    def _by_segment(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, dropout: float
    ) -> Tensor:
        if query.is_cuda:
            # CUDA's memory-efficient kernel has no grouped heads, and the fallback stores every score.
            key, value = (x.repeat_interleave(query.size(1) // x.size(1), dim=1) for x in (key, value))
        # One split has one backward; a slice a segment would each fill a gradient as long as the row.
        lengths = [segment.length for segment in self.segments]
        queries, keys, values = (x.split(lengths, dim=2) for x in (query, key, value))
        outputs = []
        for segment, q, k, v in zip(self.segments, queries, keys, values, strict=True):
            if segment.prompt is not None:
                k, v = torch.cat([keys[segment.prompt], k], dim=2), torch.cat([values[segment.prompt], v], dim=2)
            mask = self._mask(q, k.size(2), window)
            output = scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=q.size(1) != k.size(1)
            )
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, dim=1)

    def _mask(self, query: Tensor, keys: int, window: int | None) -> Tensor | None:
        """Causal, aligned at the last key; `is_causal` aligns at the first, so it serves square blocks alone."""
        queries = query.size(2)
        window = window if window and window < keys else None
        if queries == keys and window is None:
            return None
        if (queries, keys, window) not in self._masks:
            seen = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
            if window:
                seen = seen.triu(keys - queries - window + 1)
            self._masks[queries, keys, window] = query.new_zeros(queries, keys).masked_fill_(~seen, -torch.inf)
        return self._masks[queries, keys, window]

    def _in_one_call(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        self._varlen_layout = self._varlen_layout or self._lay_out_keys(query.device)
        key_places, query_edges, key_edges, most_queries, most_keys = self._varlen_layout
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        output: Any = varlen_attn(
            q.contiguous(), k[key_places], v[key_places], query_edges, key_edges, most_queries, most_keys,
            scale=scale, window_size=(window - 1 if window else -1, 0), enable_gqa=q.size(1) != k.size(1),
        )  # fmt: skip
        return output[None]

    def _lay_out_keys(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor, int, int]:
        """The kernel wants each segment's keys side by side, so a prompt's are gathered once for each reply."""
        query_counts = [segment.length for segment in self.segments]
        own = torch.arange(sum(query_counts)).split(query_counts)
        seen = [own[i] if s.prompt is None else torch.cat([own[s.prompt], own[i]]) for i, s in enumerate(self.segments)]
        key_counts = [len(places) for places in seen]
        query_edges, key_edges = (
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)
            for counts in (query_counts, key_counts)
        )
        return torch.cat(seen).to(device), query_edges, key_edges, max(query_counts), max(key_counts)
