"""Faults to plant in the packed path and the sampler. Each takes pytest's monkeypatch."""

from dataclasses import replace

import torch

from swiftrl.packing import attention, batch, recurrent_layers
from swiftrl.packing.attention import Mask, SegmentAttention
from swiftrl.packing.attention_interface import KEYWORD
from swiftrl.packing.recurrence import SegmentRecurrence
from swiftrl.packing.tree import Segment
from swiftrl.rollout.shared_decoder import SharedDecoder


def in_attention(change):
    """`change` maps the arguments of a packed attention call to wrong ones."""

    def plant(monkeypatch):
        call = SegmentAttention.__call__

        def faulty(self, query, key, value, settings, **others):
            *states, scale, window = change(query, key, value, settings.scale, settings.window)
            return call(self, *states, replace(settings, scale=scale, window=window), **others)

        monkeypatch.setattr(SegmentAttention, "__call__", faulty)

    return plant


def in_packed_row(change):
    """`change` maps the row's attention and position ids to wrong ones."""

    def plant(monkeypatch):
        lay_out = batch._packed_row

        def faulty(*args):
            inputs, *others = lay_out(*args)
            inputs[KEYWORD], inputs["position_ids"] = change(inputs[KEYWORD], inputs["position_ids"])
            return inputs, *others

        monkeypatch.setattr(batch, "_packed_row", faulty)

    return plant


def mask_aligned_at_the_first_key(monkeypatch):
    monkeypatch.setattr(Mask, "bias", lambda mask, like: like.new_full((mask.queries, mask.keys), -torch.inf).triu(1))


def tiled(query, states):
    return states.repeat(1, query.size(1) // states.size(1), 1, 1)


def a_completion_sees_its_sibling(monkeypatch):
    path_from_root = attention.path_from_root

    def with_siblings(segments, index):
        parent = segments[index].parent
        siblings = [i for i in range(index) if parent is not None and segments[i].parent == parent]
        return sorted({*path_from_root(segments, index), *siblings})

    monkeypatch.setattr(attention, "path_from_root", with_siblings)


def completion_positions_off_by_one(row, positions):
    parents = {segment.parent for segment in row.segments}
    shifts = [
        torch.full((segment.length,), int(segment.parent is not None and index not in parents))
        for index, segment in enumerate(row.segments)
    ]
    return row, positions + torch.cat(shifts)


def halved_gradient(states):
    return states / 2 + states.detach() / 2


PACKING = {
    "mask aligned at the first key": mask_aligned_at_the_first_key,
    "key heads tiled": in_attention(lambda q, k, v, scale, window: (q, tiled(q, k), tiled(q, v), scale, window)),
    "segments ignored": in_packed_row(lambda row, ids: (SegmentAttention([Segment(ids.size(1))], False), ids)),
    "a completion sees its sibling": a_completion_sees_its_sibling,
    "positions ignored": in_packed_row(lambda row, ids: (row, torch.arange(ids.size(1))[None])),
    "completion positions off by one": in_packed_row(completion_positions_off_by_one),
    "scale x 1.1": in_attention(lambda q, k, v, scale, window: (q, k, v, 1.1 * scale, window)),
    "a false window of 32": in_attention(lambda q, k, v, scale, window: (q, k, v, scale, 32)),
    "half the keys' gradient": in_attention(lambda q, k, v, scale, window: (q, halved_gradient(k), v, scale, window)),
}


def no_handling(monkeypatch):
    """The layer's own forward runs along the packed row."""
    monkeypatch.setattr(recurrent_layers, "KEYWORD", "another")


def no_convolution_state(monkeypatch):
    monkeypatch.setattr(SegmentRecurrence, "_tokens_before", lambda self, index, count: [self._padding] * count)


def detached_state(monkeypatch):
    first_states = SegmentRecurrence._first_states

    def detached(*args):
        states = first_states(*args)
        return None if states is None else states.detach()

    monkeypatch.setattr(SegmentRecurrence, "_first_states", detached)


RECURRENCE = {fault.__name__: fault for fault in (no_handling, no_convolution_state, detached_state)}


def naive_sinks(output, log_sum_exp, sinks):
    return (output * torch.sigmoid(log_sum_exp - sinks[:, None]).T[..., None]).to(output.dtype)


def after_prefill(change):
    def plant(monkeypatch):
        start = SharedDecoder.start

        def faulty(decoder, *arguments):
            logits = start(decoder, *arguments)
            for row in decoder.cache.rows:
                change(row, decoder.cache)
            return logits

        monkeypatch.setattr(SharedDecoder, "start", faulty)

    return plant


SAMPLER = {
    "positions off by one": after_prefill(lambda row, cache: setattr(row, "next_position", row.next_position + 1)),
    "padding not masked": after_prefill(lambda row, cache: setattr(row, "shared", cache.longest_prompt)),
}
