"""Decoded media, as the model takes it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

KEYWORD = "swiftrl_media"  # of a reward model's call: each row's Media, or None


@dataclass(eq=False)
class MediaTensors:
    """One image, video or audio clip. Rows of a step that show the same one hold the same object."""

    key: int
    inputs: dict[str, Tensor]  # the processor's: pixels, grids and so on
    placeholders: int
    token_types: dict[str, Tensor]  # what the processor says of each placeholder token, such as its modality
    feature_cache: dict[int, dict[int | str, object]] = field(default_factory=dict)  # a frozen tower's, by cache key

    def __getstate__(self) -> dict[str, object]:
        """The cached features lie on one rank's GPU, so they are not sent to another."""
        return vars(self) | {"feature_cache": {}}

    @property
    def modality(self) -> str:
        if "input_features" in self.inputs:
            return "audio"
        return "video" if "pixel_values_videos" in self.inputs else "image"


@dataclass(eq=False)
class Media:
    """A row's images, videos and clips. `ids` and `token_types` end one token of text after the last placeholder."""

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
        """Images of one size have the same token ids, so only this tells their prompts apart."""
        return hash(tuple(item.key for item in self.items))

    def state_dict(self) -> dict[str, object]:
        """Plain values and tensors, without what the model can compute again."""
        items = [
            {"key": item.key, "inputs": item.inputs, "placeholders": item.placeholders, "token_types": item.token_types}
            for item in self.items
        ]
        return {
            "items": items,
            "ids": self.ids,
            "token_types": self.token_types,
            "labels": self.labels,
            "line": self.line,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], known: dict[int, MediaTensors]) -> "Media":
        """`known` has the items that were loaded before, by key, so that rows share their images again."""
        items = [
            known.setdefault(
                item["key"], MediaTensors(item["key"], item["inputs"], item["placeholders"], item["token_types"])
            )
            for item in state["items"]
        ]
        return cls(items, state["ids"], state["token_types"], state["labels"], state["line"])


@dataclass(frozen=True)
class Prompt:
    ids: Tensor
    media: Media | None = None
