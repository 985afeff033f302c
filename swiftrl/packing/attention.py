"""Attention over a packed row: each segment attends to its ancestors, and causally to itself."""

import inspect
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import dropout, pad, scaled_dot_product_attention

from swiftrl.model.families import CAUSAL, ImageAttention
from swiftrl.packing.attention_interface import AttentionSettings
from swiftrl.packing.sinks import add_sinks, with_sink_key
from swiftrl.packing.tree import Segment, Span, path_from_root

# cuDNN is left out: it builds and keeps a graph for every new length.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
LONG = 512  # from this many queries on, the causal kernel saves time by skipping masked blocks
CPU_BLOCK = 224  # queries. On shorter rows than twice LONG, the CPU's kernel skips few masked blocks by itself
WIDEST_VARLEN_HEAD = 256
# Newer releases of torch must be told that key heads are grouped. Older ones accept them without a flag.
GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


def has_varlen(device: torch.device, dtype: torch.dtype) -> bool:
    half = dtype in (torch.bfloat16, torch.float16)
    return device.type == "cuda" and half and torch.cuda.get_device_capability(device)[0] >= 8


@dataclass(frozen=True)
class Mask:
    """Which keys a segment's queries attend to. The keys start at position 0, and the queries are the last of them."""

    queries: int
    keys: int
    window: int | None
    chunk: int | None
    images: tuple[Span, ...]  # within each, tokens attend in both directions
    images_ignore_window: bool
    has_sink_key: bool  # which comes before the others, and is not counted in `keys`

    @property
    def is_causal(self) -> bool:
        return not (self.window or self.chunk or self.images)

    def bias(self, like: Tensor) -> Tensor:
        """0 where a query attends to a key, and minus infinity elsewhere."""
        keys = torch.arange(self.keys, device=like.device)
        queries = keys[-self.queries :, None]
        same_image = torch.zeros((), dtype=torch.bool, device=like.device)
        for start, end in self.images:
            same_image = same_image | ((start <= queries) & (queries < end) & (start <= keys) & (keys < end))
        seen = (keys <= queries) | same_image
        if self.window:
            seen &= (keys > queries - self.window) | (same_image & self.images_ignore_window)
        if self.chunk:
            seen &= keys // self.chunk == queries // self.chunk
        bias = like.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)
        return pad(bias, (1, 0)) if self.has_sink_key else bias


class SegmentAttention:
    def __init__(
        self,
        segments: list[Segment],
        varlen: bool,
        output_index: list[int] | None = None,
        image_attention: ImageAttention = CAUSAL,
    ) -> None:
        """`output_index` lists the tokens whose last hidden states are read, sorted and distinct. None means all."""
        self.segments = segments
        self.varlen = varlen
        self.output_index = output_index
        self.image_attention = image_attention
        self._biases: dict[Mask, Tensor] = {}  # shared by all layers
        self._varlen_layout: tuple[Tensor, Tensor, Tensor] | None = None

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings, last_layer: bool = False
    ) -> Tensor:
        if settings.temperature:
            query = settings.temperature.corrected(query, self._positions.to(query.device, non_blocking=True))
        if self._suits_varlen(query, value, settings):
            return self._in_one_call(query, key, value, settings)
        if query.is_cuda or settings.softcap:
            # CUDA's memory-efficient kernel has no grouped heads, and the fallback stores every score.
            key, value = (x.repeat_interleave(query.size(1) // x.size(1), dim=1) for x in (key, value))
        # `split` has one backward step. With a slice for each segment, each would fill a gradient of the whole row.
        lengths = [segment.queries for segment in self.segments]
        queries = query.split(lengths, dim=2)
        keys, values = (x.split([segment.length for segment in self.segments], dim=2) for x in (key, value))
        unread = self._unread(lengths) if last_layer else [0] * len(lengths)
        outputs = []
        with sdpa_kernel(BACKENDS):
            for index, (q, skipped) in enumerate(zip(queries, unread, strict=True)):
                if not lengths[index]:  # a prefix from an earlier pass
                    continue
                seen = path_from_root(self.segments, index)
                k, v = (_joined([parts[i] for i in seen], dim=2) for parts in (keys, values))
                images = self.segments[index].images if self._attends_both_ways(settings) else ()
                blocks = _blocks(q[:, :, skipped:] if skipped else q, k, v, may_split=not images)
                output = _joined([self._attend(*block, settings, images) for block in blocks], dim=1)
                outputs.append(pad(output, (0, 0, 0, 0, skipped, 0)) if skipped else output)
        return _joined(outputs, dim=1)

    @cached_property
    def _key_counts(self) -> list[int]:
        """For each segment, the length of its sequences up to its end."""
        counts: list[int] = []
        for segment in self.segments:
            counts.append(segment.length + (0 if segment.parent is None else counts[segment.parent]))
        return counts

    @cached_property
    def _positions(self) -> Tensor:
        ends = zip(self.segments, self._key_counts, strict=True)
        return torch.cat([torch.arange(end - segment.queries, end) for segment, end in ends])[None]

    def _attends_both_ways(self, settings: AttentionSettings) -> bool:
        return self.image_attention.in_sliding_layers if settings.window else self.image_attention.in_full_layers

    def _suits_varlen(self, query: Tensor, value: Tensor, settings: AttentionSettings) -> bool:
        if not self.varlen or settings.dropout or settings.softcap:
            return False
        if settings.chunk and max(self._key_counts) > settings.chunk:
            return False
        if self._attends_both_ways(settings) and any(segment.images for segment in self.segments):
            return False
        return query.size(3) == value.size(3) <= WIDEST_VARLEN_HEAD

    def _unread(self, lengths: list[int]) -> list[int]:
        """For each segment, how many queries precede its first output, and so can be skipped. One always remains."""
        if self.output_index is None:
            return [0] * len(lengths)
        read = [*self.output_index, sum(lengths)]
        spans = pairwise(accumulate(lengths, initial=0))
        return [min(read[bisect_left(read, start)], end - 1) - start for start, end in spans]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings, images: tuple[Span, ...]) -> Tensor:
        queries, keys, size = q.size(2), k.size(2), v.size(3)
        window, chunk = (limit if limit and limit < keys else None for limit in (settings.window, settings.chunk))
        mask = Mask(queries, keys, window, chunk, images, self.image_attention.beyond_window, has_sink_key=False)
        if settings.softcap:
            return _capped_attention(q, k, v, self._bias(mask, q), settings).transpose(1, 2)
        if settings.sinks is not None:
            q, k, v = with_sink_key(q, k, v, settings.sinks, settings.scale)
            mask = replace(mask, has_sink_key=True)
        # SDPA's `is_causal` aligns at the first key, so it suits square blocks. After a short prompt, padding the
        # queries to a square is faster than a mask.
        is_square = mask.is_causal and (queries == keys or queries >= max(LONG, 2 * (keys - queries)))
        padding = k.size(2) - queries if is_square else 0
        output = scaled_dot_product_attention(
            pad(q, (0, 0, padding, 0)) if padding else q, k, v, None if is_square else self._bias(mask, q),
            settings.dropout, is_causal=is_square, scale=settings.scale, enable_gqa=q.size(1) != k.size(1),
        )  # fmt: skip
        output = output[:, :, padding:] if padding else output
        return (output[..., :size] if mask.has_sink_key else output).transpose(1, 2)

    def _bias(self, mask: Mask, like: Tensor) -> Tensor:
        if mask not in self._biases:
            self._biases[mask] = mask.bias(like)
        return self._biases[mask]

    def _in_one_call(self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
        self._varlen_layout = self._varlen_layout or self._lay_out_keys(query.device)
        key_index, query_edges, key_edges = self._varlen_layout
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
        if len(key_index) > len(k):  # otherwise no keys are shared, and indexing would only cost a slow backward pass
            k, v = k[key_index], v[key_index]
        wanted = None if settings.sinks is None else AuxRequest(lse=True)
        results = varlen_attn(
            q.contiguous(), k.contiguous(), v.contiguous(), query_edges, key_edges,
            max(segment.queries for segment in self.segments), max(self._key_counts), return_aux=wanted,
            scale=settings.scale, window_size=(settings.window - 1 if settings.window else -1, 0), **GROUPED_HEADS,
        )  # fmt: skip
        if settings.sinks is None:
            return cast(Tensor, results)[None]
        output, log_sum_exp = results
        return add_sinks(output, log_sum_exp, settings.sinks)[None]

    def _lay_out_keys(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The kernel wants each segment's keys side by side, so a prompt's are gathered once for each completion."""
        computed = [index for index, segment in enumerate(self.segments) if segment.queries]
        query_counts = [self.segments[index].queries for index in computed]
        key_counts = [self._key_counts[index] for index in computed]
        lengths = [segment.length for segment in self.segments]
        own = torch.arange(sum(lengths)).split(lengths)
        key_index = torch.cat([own[i] for index in computed for i in path_from_root(self.segments, index)])
        query_edges, key_edges = (
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32).to(device, non_blocking=True)
            for counts in (query_counts, key_counts)
        )
        return key_index.to(device, non_blocking=True), query_edges, key_edges


def soft_capped(scores: Tensor, softcap: float) -> Tensor:
    return softcap * torch.tanh(scores / softcap)


def _capped_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, settings: AttentionSettings) -> Tensor:
    """No fused kernel of torch's caps the scores, so they are all stored."""
    assert settings.softcap and settings.sinks is None
    scores = soft_capped(q @ k.mT * settings.scale, settings.softcap) + bias
    return dropout(scores.softmax(dim=3, dtype=torch.float32).to(v.dtype), settings.dropout) @ v


def _blocks(q: Tensor, k: Tensor, v: Tensor, may_split: bool) -> list[tuple[Tensor, Tensor, Tensor]]:
    """A segment's queries in blocks, each with the keys up to its end. Only a CPU gains from more than one."""
    queries, keys = q.size(2), k.size(2)
    if not (may_split and q.is_cpu and CPU_BLOCK < queries < 2 * LONG and keys < 2 * queries):
        return [(q, k, v)]
    parts = q.chunk(-(-queries // CPU_BLOCK), dim=2)
    ends = list(accumulate((part.size(2) for part in parts), initial=keys - queries))[1:]
    return [(part, k[:, :, :end], v[:, :, :end]) for part, end in zip(parts, ends, strict=True)]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
