"""Decoded media, as the model takes it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

KEYWORD = "swiftrl_media"  # of a model's call: each row's Media, or None


@dataclass(eq=False)
class MediaTensors:
    """One picture or clip. Rows of a batch that show the same one hold the same object."""

    key: int
    inputs: dict[str, Tensor]  # the processor's: pixels, grids and so on
    placeholders: int
    token_types: dict[str, Tensor]  # what the processor says of each placeholder token, such as its modality
    kept: dict[Any, Any] = field(default_factory=dict)  # what a frozen tower made of it

    def __getstate__(self) -> dict[str, Any]:
        """What was kept lies on one rank's device, and does not travel to another."""
        return vars(self) | {"kept": {}}

    @property
    def modality(self) -> str:
        return "video" if "pixel_values_videos" in self.inputs else "image"


@dataclass(eq=False)
class Media:
    """A row's items. `ids` and `token_types` run through the last placeholder, and one token of text beyond it."""

    items: list[MediaTensors]
    ids: Tensor
    token_types: dict[str, Tensor]
    labels: list[str]
    line: int
    positions: Tensor | None = None  # on each of M-RoPE's axes, once the model has been asked

    @property
    def end(self) -> int:
        return len(self.ids) - 1

    @property
    def key(self) -> int:
        """Pictures of one size have the same token ids, so only this tells their prompts apart."""
        return hash(tuple(item.key for item in self.items))


@dataclass(frozen=True)
class Prompt:
    ids: Tensor
    media: Media | None = None
