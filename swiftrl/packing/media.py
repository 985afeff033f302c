"""What a batch needs beside its token ids when some rows have media: positions, token types and the pixels."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from swiftrl.data.media.inputs import Media, MediaTensors
from swiftrl.model import tower
from swiftrl.model.families import CAUSAL, image_attention
from swiftrl.model.parts import audio_token_id, placeholder_ids
from swiftrl.packing.attention import SegmentAttention
from swiftrl.packing.tree import Segment, Span

RowMedia = Sequence[Media | None]  # one entry for each row


def items_of(media: RowMedia) -> list[MediaTensors]:
    return [item for own in media if own for item in own.items]


def segment_attention(
    model: PreTrainedModel,
    segments: list[Segment],
    media: RowMedia,
    varlen: bool,
    output_index: list[int] | None = None,
) -> SegmentAttention:
    """Attention over these segments, each of which holds all of its entry in `media`."""
    rule = image_attention(model.config) or CAUSAL
    if rule != CAUSAL:
        placeholders = [token for token in placeholder_ids(model.config) if token != audio_token_id(model.config)]
        segments = [
            replace(segment, images=_image_spans(own, placeholders)) if own else segment
            for segment, own in zip(segments, media, strict=True)
        ]
    return SegmentAttention(segments, varlen, output_index, rule)


def _image_spans(media: Media, placeholders: list[int]) -> tuple[Span, ...]:
    """The runs of placeholders. Each is an image, or a frame of a video."""
    spans, start = [], 0
    for is_image, run in groupby(media.ids.tolist(), placeholders.__contains__):
        end = start + len(list(run))
        if is_image:
            spans.append((start, end))
        start = end
    return tuple(spans)


def token_indices(mask: Tensor) -> Tensor:
    """Each token's index in its own row, not counting padding."""
    return (mask.cumsum(dim=1) - 1).clamp(min=0)


def positions(model: PreTrainedModel, media: RowMedia, indices: Tensor) -> Tensor:
    """The position ids of the tokens at `indices`, which is [rows, tokens].

    Those are the indices themselves, except under M-RoPE: there they are [axes, rows, tokens], and an image takes
    fewer positions than tokens.
    """
    if not any(media) or not hasattr(model.base_model, "get_rope_index"):
        return indices
    tables = {row: _rope_table(model, own).to(indices.device) for row, own in enumerate(media) if own}
    axes = indices.repeat(len(next(iter(tables.values()))), 1, 1)
    for row, table in tables.items():
        within = indices[row].clamp(max=table.size(1) - 1)  # the text after the table counts on from its end
        axes[:, row] = table[:, within] + indices[row] - within
    return axes


def media_inputs(model: PreTrainedModel, media: RowMedia, mask: Tensor, features: bool) -> dict[str, object]:
    """The token types and pixels of a padded batch. With `features`, the model's Tower encodes the media."""
    if not any(media):
        return {}
    inputs: dict[str, object] = {}
    for name in token_types(model, media):
        inputs[name] = types = torch.zeros_like(mask, dtype=torch.long)
        for row, (own, indices) in enumerate(zip(media, token_indices(mask), strict=True)):
            if own:
                types[row] = own.token_types[name].to(mask.device)[indices.clamp(max=own.end)] * mask[row]
    items = items_of(media)
    return inputs | ({tower.KEYWORD: items} if features else tower.pixel_inputs(items, model))


def padded_inputs(model: PreTrainedModel, media: RowMedia, mask: Tensor, features: bool) -> dict[str, object]:
    """`media_inputs`, and the position ids."""
    return media_inputs(model, media, mask, features) | {"position_ids": positions(model, media, token_indices(mask))}


def token_types(model: PreTrainedModel, media: RowMedia) -> set[str]:
    """The kinds of token type ids that the processor gives and the model reads."""
    given = {name for own in media if own for name in own.token_types}
    return given & inspect.signature(model.base_model.forward).parameters.keys()


def _for_omni(inputs: dict[str, Any], media: Media) -> dict[str, Any]:
    """The arguments of `get_rope_index` in Qwen's Omni models, which differ from those of their `forward`."""
    frames = [item.inputs["feature_attention_mask"].sum() for item in media.items if item.modality == "audio"]
    return {name: value for name, value in inputs.items() if name.endswith("_thw")} | {
        "attention_mask": torch.ones_like(media.ids)[None],
        "audio_seqlens": torch.tensor(frames),
        "second_per_grids": inputs.get("video_second_per_grid"),
    }


def _rope_table(model: PreTrainedModel, media: Media) -> Tensor:
    if media.positions is None:
        names = {name for item in media.items for name in item.inputs if "grid" in name}
        inputs = {name: torch.cat([item.inputs[name] for item in media.items if name in item.inputs]) for name in names}
        inputs |= {name: values[None] for name, values in media.token_types.items()}
        if audio_token_id(model.config):
            inputs = _for_omni(inputs, media)
        media.positions = model.base_model.get_rope_index(input_ids=media.ids[None], **inputs)[0][:, 0]
    return media.positions
