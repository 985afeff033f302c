"""What a batch of rows needs beside its ids when some have media: positions, token types, and the media themselves."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from swiftrl.data.media.inputs import Media, MediaTensors
from swiftrl.model import tower

Shown = Sequence[Media | None]  # for each row


def items_of(shown: Shown) -> list[MediaTensors]:
    return [item for media in shown if media for item in media.items]


def places(mask: Tensor) -> Tensor:
    """Each token's place in its own row."""
    return (mask.cumsum(dim=1) - 1).clamp(min=0)


def positions(model: Any, shown: Shown, places: Tensor) -> Tensor:
    """`places` itself, or [axes, rows, tokens] under M-RoPE, where a picture takes fewer positions than tokens."""
    if not any(shown) or not hasattr(model.base_model, "get_rope_index"):
        return places
    tables = {row: _rope_table(model, media).to(places.device) for row, media in enumerate(shown) if media}
    axes = places.repeat(len(next(iter(tables.values()))), 1, 1)
    for row, table in tables.items():
        within = places[row].clamp(max=table.size(1) - 1)
        axes[:, row] = table[:, within] + places[row] - within
    return axes


def plain_inputs(model: Any, shown: Shown, mask: Tensor, features: bool) -> dict[str, Any]:
    """For a padded batch, but for its positions. With `features` the model's Tower encodes the media."""
    if not any(shown):
        return {}
    inputs: dict[str, Any] = {}
    for name in token_types(model, shown):
        inputs[name] = torch.zeros_like(mask, dtype=torch.long)
        for row, (media, place) in enumerate(zip(shown, places(mask), strict=True)):
            if media:
                inputs[name][row] = media.token_types[name].to(mask.device)[place.clamp(max=media.end)] * mask[row]
    items = items_of(shown)
    return inputs | ({tower.KEYWORD: items} if features else tower.pixel_inputs(items, model))


def padded_inputs(model: Any, shown: Shown, mask: Tensor, features: bool) -> dict[str, Any]:
    return plain_inputs(model, shown, mask, features) | {"position_ids": positions(model, shown, places(mask))}


def token_types(model: Any, shown: Shown) -> set[str]:
    """Those that the processor gives and the model reads."""
    given = {name for media in shown if media for name in media.token_types}
    return given & inspect.signature(model.base_model.forward).parameters.keys()


def _rope_table(model: Any, media: Media) -> Tensor:
    if media.positions is None:
        names = {name for item in media.items for name in item.inputs if not name.startswith("pixel_values")}
        grids = {name: torch.cat([item.inputs[name] for item in media.items if name in item.inputs]) for name in names}
        types = {name: values[None] for name, values in media.token_types.items()}
        media.positions = model.base_model.get_rope_index(input_ids=media.ids[None], **types, **grids)[0][:, 0]
    return media.positions
