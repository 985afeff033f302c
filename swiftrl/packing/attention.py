"""Attention over a packed row, plugged in through transformers' AttentionInterface.

A call opts in with the keyword `swiftrl_attention`, which gradient checkpointing also passes to its second forward
pass. Any other call gets plain SDPA.
"""

import inspect
from bisect import bisect_left
from itertools import accumulate, pairwise
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from swiftrl.packing.tree import Segment, path_from_root

NAME = "swiftrl"  # transformers treats names that contain "flash" or "sdpa" specially
KEYWORD = "swiftrl_attention"
# cuDNN is left out: it builds and keeps a graph for every new length.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
LONG = 512  # from this many queries on, the causal kernel saves time by skipping masked blocks
# Newer releases of torch must be told that key heads are grouped. Older ones accept them without a flag.
GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


class Attention(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, dropout: float, /
    ) -> Tensor:
        """From [batch, heads, tokens, size] to [batch, tokens, heads, size]."""


def attention_inputs(attention: Attention, device: torch.device) -> dict[str, object]:
    """Keywords that make a model use `attention`. Given a 4D mask, transformers builds no dense one of its own."""
    return {KEYWORD: attention, "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)}


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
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
    """Each segment attends to its ancestors, and causally to itself."""

    def __init__(self, segments: list[Segment], varlen: bool, output_index: list[int] | None = None) -> None:
        """`output_index` lists the tokens whose last hidden states are read, sorted and distinct. None means all."""
        self.segments = segments
        self.varlen = varlen
        self.output_index = output_index
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}  # shared by all layers
        self._varlen_layout: tuple[Tensor, Tensor, Tensor, int, int] | None = None

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, dropout: float,
        last_layer: bool = False,
    ) -> Tensor:  # fmt: skip
        if self.varlen and not dropout:
            return self._in_one_call(query, key, value, scale, window)
        if query.is_cuda:
            # CUDA's memory-efficient kernel has no grouped heads, and the fallback stores every score.
            key, value = (x.repeat_interleave(query.size(1) // x.size(1), dim=1) for x in (key, value))
        # `split` has one backward step. With a slice for each segment, each would fill a gradient of the whole row.
        lengths = [segment.length for segment in self.segments]
        queries, keys, values = (x.split(lengths, dim=2) for x in (query, key, value))
        unread = self._unread(lengths) if last_layer else [0] * len(lengths)
        outputs = []
        with sdpa_kernel(BACKENDS):
            for index, (q, skipped) in enumerate(zip(queries, unread, strict=True)):
                seen = path_from_root(self.segments, index)
                k, v = (_joined([parts[i] for i in seen], dim=2) for parts in (keys, values))
                output = self._attend(q[:, :, skipped:] if skipped else q, k, v, scale, window, dropout)
                outputs.append(pad(output, (0, 0, 0, 0, skipped, 0)) if skipped else output)
        return _joined(outputs, dim=1)

    def _unread(self, lengths: list[int]) -> list[int]:
        """For each segment, how many queries precede its first output, and so can be skipped. One always remains."""
        if self.output_index is None:
            return [0] * len(lengths)
        read = [*self.output_index, sum(lengths)]
        spans = pairwise(accumulate(lengths, initial=0))
        return [min(read[bisect_left(read, start)], end - 1) - start for start, end in spans]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, dropout: float) -> Tensor:
        earlier = k.size(2) - q.size(2)
        # After a short prompt, padding the queries to a square block is faster than a mask.
        padding = earlier if q.size(2) >= max(LONG, 2 * earlier) else 0
        q = pad(q, (0, 0, padding, 0)) if padding else q
        mask = self._mask(q, k.size(2), window)
        output = scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=q.size(1) != k.size(1)
        )
        return (output[:, :, padding:] if padding else output).transpose(1, 2)

    def _mask(self, query: Tensor, keys: int, window: int | None) -> Tensor | None:
        """A causal mask aligned at the last key. SDPA's `is_causal` aligns at the first, so it suits square blocks."""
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
        key_index, query_edges, key_edges, most_queries, most_keys = self._varlen_layout
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        if len(key_index) > len(k):  # otherwise no keys are shared, and indexing would only cost a slow backward pass
            k, v = k[key_index], v[key_index]
        output = varlen_attn(
            q.contiguous(), k.contiguous(), v.contiguous(), query_edges, key_edges, most_queries, most_keys,
            scale=scale, window_size=(window - 1 if window else -1, 0), **GROUPED_HEADS,
        )  # fmt: skip
        return cast(Tensor, output)[None]

    def _lay_out_keys(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor, int, int]:
        """The kernel wants each segment's keys side by side, so a prompt's are gathered once for each completion."""
        query_counts = [segment.length for segment in self.segments]
        own = torch.arange(sum(query_counts)).split(query_counts)
        seen = [torch.cat([own[i] for i in path_from_root(self.segments, index)]) for index in range(len(own))]
        key_counts = [len(keys) for keys in seen]
        query_edges, key_edges = (
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32).to(device, non_blocking=True)
            for counts in (query_counts, key_counts)
        )
        key_index = torch.cat(seen).to(device, non_blocking=True)
        return key_index, query_edges, key_edges, max(query_counts), max(key_counts)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
