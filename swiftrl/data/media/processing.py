"""The model's own processor, an item at a time: the text that a placeholder grows into, and the tensors."""

import hashlib
import pickle
from dataclasses import replace
from typing import Any

import numpy
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from swiftrl.data.media.inputs import Media, MediaTensors, Prompt
from swiftrl.data.media.specs import MediaSpec
from swiftrl.data.rows import BadRow
from swiftrl.errors import UserError, first_line

MOST_REMEMBERED = 4096  # shapes
TILING = ("do_image_splitting", "crop_to_patches")


class Processing:
    def __init__(self, processor: Any, placeholder_ids: list[int], resized: bool, settings: dict[str, Any]) -> None:
        """`resized` says that pictures come at their final size."""
        self.processor, self.placeholder_ids, self.resized = processor, placeholder_ids, resized
        # Some processors' own defaults beat their image processor's, unless each call repeats the setting.
        known = processor.image_processor.valid_kwargs.__annotations__ if settings else ()
        self._image_settings = {name: value for name, value in settings.items() if name in known}
        self.tokens = {"image": str(processor.image_token)}
        if getattr(processor, "video_processor", None) and getattr(processor, "video_token", None):
            self.tokens["video"] = str(processor.video_token)
        self._texts: dict[MediaSpec, str] = {}

    def slot(self, kind: str) -> str:
        """A model that takes no video is shown a clip's frames as pictures."""
        return kind if kind in self.tokens else "image"

    def marker(self, kind: str) -> str:
        """An item's placeholder, where no chat template writes it."""
        token = self.tokens[self.slot(kind)]
        return f"<|vision_start|>{token}<|vision_end|>" if token.endswith("_pad|>") else token

    def text(self, plan: MediaSpec) -> str:
        """It depends on the shape alone, so a blank of that shape stands in for the item."""
        shape = replace(plan, sources=(), original=plan.size)
        if shape not in self._texts:
            if len(self._texts) == MOST_REMEMBERED:
                self._texts.clear()
            ids = self._run(plan, [Image.new("RGB", plan.size)] * max(1, len(plan.frames)))["input_ids"][0]
            self._texts[shape] = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return self._texts[shape]

    def placeholders(self, clip: MediaSpec) -> int:
        """About how many a clip takes, from two frames: a whole long one would take gigabytes to process."""
        ids = self.processor.tokenizer.encode(self.text(replace(clip, frames=(0, 1), total=2, rate=1.0)))
        return sum(map(ids.count, self.placeholder_ids)) * (len(clip.frames) // 2)

    def item(self, plan: MediaSpec) -> MediaTensors:
        return self._item(plan, self._run(plan, plan.read()))

    def media(self, ids: list[int], items: list[MediaTensors], labels: list[str], line: int) -> Media:
        places = torch.isin(torch.tensor(ids), torch.tensor(self.placeholder_ids)).nonzero().flatten()
        if len(places) != sum(item.placeholders for item in items):
            raise BadRow("the row's placeholders do not match its media", ", ".join(labels))
        row = torch.tensor([*ids[: int(places[-1]) + 1], 0])
        token_types = {
            name: torch.zeros_like(row).index_put((places,), torch.cat([item.token_types[name] for item in items]))
            for name in items[0].token_types
        }
        return Media(items, row, token_types, labels, line)

    def probe(self, size: tuple[int, int], with_clip: bool) -> Prompt:
        """A prompt of noise for the self-checks."""
        plans = [MediaSpec((), size, size, marker=self.marker("image"))]
        plans += [MediaSpec((), size, size, (0, 1, 2, 3), 4, 2.0, marker=self.marker("video"))] * (
            with_clip and "video" in self.tokens
        )
        noise = numpy.random.default_rng(0).integers(256, size=(4, size[1], size[0], 3), dtype=numpy.uint8)
        frames, word = list(map(Image.fromarray, noise)), self.processor.tokenizer.encode("a")[-1:]
        outputs = [self._run(plan, frames[: len(plan.frames) or 1], tiled=False) for plan in plans]
        ids = word + [token for output in outputs for token in output["input_ids"][0].tolist() + word]
        return Prompt(torch.tensor(ids), self.media(ids, list(map(self._item, plans, outputs)), [], 0))

    def _item(self, plan: MediaSpec, output: dict[str, Any]) -> MediaTensors:
        ids = output.pop("input_ids")
        output.pop("attention_mask", None)
        placeholders = torch.isin(ids, torch.tensor(self.placeholder_ids))
        if "cross_attention_mask" in output or not placeholders.any():
            raise UserError(
                "this model does not put pictures in the place of tokens. Only those that do can be trained."
            )
        token_types = {name: output.pop(name)[placeholders].long() for name in list(output) if "token_type" in name}
        inputs = {name: value for name, value in output.items() if isinstance(value, torch.Tensor)}
        key = int.from_bytes(hashlib.sha256(pickle.dumps(plan)).digest()[:8])
        return MediaTensors(key, inputs, int(placeholders.sum()), token_types)

    def _run(self, plan: MediaSpec, frames: list[Image.Image], tiled: bool = True) -> dict[str, Any]:
        arguments: dict[str, Any] = {"do_resize": False} if self.resized else {}
        if plan.frames and "video" in self.tokens:
            facts = VideoMetadata(plan.total, plan.rate, *plan.size, plan.total / plan.rate, None, list(plan.frames))
            arguments |= {"text": [plan.marker], "videos": [frames], "video_metadata": [facts]}
            arguments["do_sample_frames"] = False
        else:
            arguments |= {"text": [plan.marker * len(frames)], "images": [frames], **self._image_settings}
            if plan.frames or not tiled:
                arguments |= {name: False for name in TILING if hasattr(self.processor.image_processor, name)}
        try:
            return dict(self.processor(**arguments, add_special_tokens=False, return_tensors="pt"))
        except Exception as error:  # processors raise many kinds for shapes that they cannot take
            label = plan.sources[0].label if plan.sources else None
            raise BadRow(f"the processor refuses a picture or clip ({first_line(error)})", label) from None
