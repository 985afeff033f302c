"""Running the model's processor on one image, video or clip, for its expanded placeholder text and its tensors."""

import hashlib
import pickle
from dataclasses import replace
from typing import Any

import numpy
import torch
from PIL import Image
from transformers import ProcessorMixin
from transformers.video_utils import VideoMetadata

from swiftrl.data.media.inputs import Media, MediaTensors, Prompt
from swiftrl.data.media.specs import MediaSpec
from swiftrl.data.rows import BadRow
from swiftrl.errors import UserError, first_line

MAX_REMEMBERED = 4096  # expanded placeholder texts, one for each shape
GEMMA_SECONDS = 30  # of one clip
TILING = ("do_image_splitting", "crop_to_patches")


class Processing:
    def __init__(
        self, processor: ProcessorMixin, placeholder_ids: list[int], resized: bool, settings: dict[str, Any]
    ) -> None:
        """With `resized`, images arrive at their final size, and the processor must not resize them."""
        self.processor, self.placeholder_ids, self.resized = processor, placeholder_ids, resized
        # Some processors' defaults override their image processor's settings, unless each call repeats them.
        known = processor.image_processor.valid_kwargs.__annotations__ if settings else ()
        self._image_settings = {name: value for name, value in settings.items() if name in known}
        self.tokens = {"image": str(processor.image_token)} if hasattr(processor, "image_processor") else {}
        if getattr(processor, "audio_token", None) and processor.audio_token_id in placeholder_ids:
            self.tokens["audio"] = str(processor.audio_token)
        # What Qwen's templates write around a placeholder.
        self.brackets = {"vision": ("<|vision_start|>", "<|vision_end|>")} | {
            name: (getattr(processor, f"{name}_bos_token"), getattr(processor, f"{name}_eos_token"))
            for name in ("vision", "audio")
            if hasattr(processor, f"{name}_bos_token")
        }
        if getattr(processor, "video_processor", None) and getattr(processor, "video_token", None):
            self.tokens["video"] = str(processor.video_token)
        self._texts: dict[MediaSpec, str] = {}

    def slot(self, kind: str) -> str:
        """Return the placeholder kind for a media kind. A model without video input gets the frames as images."""
        return kind if kind in self.tokens else "image"

    def marker(self, kind: str) -> str:
        """Return the unexpanded placeholder for a kind of media, for text in which no chat template writes it."""
        token = self.tokens[self.slot(kind)]
        name = "audio" if kind == "audio" else "vision"
        has_brackets = token.endswith("_pad|>") or hasattr(self.processor, f"{name}_bos_token")
        return token.join(self.brackets[name]) if has_brackets else token

    def audio_limits(self) -> tuple[int, int]:
        """The samples a second that the processor takes, and how many of a clip's it keeps."""
        if "audio" not in self.tokens:
            return 0, 0
        extractor = self.processor.feature_extractor
        return extractor.sampling_rate, getattr(extractor, "n_samples", GEMMA_SECONDS * extractor.sampling_rate)

    def text(self, spec: MediaSpec) -> str:
        """Return the expanded placeholder. It depends only on the shape, so a blank image is processed for it."""
        shape = replace(spec, sources=(), original=spec.size)
        if shape not in self._texts:
            if len(self._texts) == MAX_REMEMBERED:
                self._texts.clear()
            blank = numpy.zeros(spec.samples, numpy.float32) if spec.samples else Image.new("RGB", spec.size)
            ids = self._run(spec, [blank] * max(1, len(spec.frames)))["input_ids"][0]
            self._texts[shape] = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return self._texts[shape]

    def placeholders(self, video: MediaSpec) -> int:
        """Estimate a video's placeholder tokens from two frames. Processing a long video would take gigabytes."""
        ids = self.processor.tokenizer.encode(self.text(replace(video, frames=(0, 1), total=2, rate=1.0)))
        return sum(map(ids.count, self.placeholder_ids)) * (len(video.frames) // 2)

    def item(self, spec: MediaSpec) -> MediaTensors:
        return self._item(spec, self._run(spec, spec.read()))

    def media(self, ids: list[int], items: list[MediaTensors], labels: list[str], line: int) -> Media:
        positions = torch.isin(torch.tensor(ids), torch.tensor(self.placeholder_ids)).nonzero().flatten()
        if len(positions) != sum(item.placeholders for item in items):
            raise BadRow("the row's placeholders do not match its media", ", ".join(labels))
        row = torch.tensor([*ids[: int(positions[-1]) + 1], 0])
        token_types = {
            name: torch.zeros_like(row).index_put((positions,), torch.cat([item.token_types[name] for item in items]))
            for name in items[0].token_types
        }
        return Media(items, row, token_types, labels, line)

    def probe(self, size: tuple[int, int], kinds: set[str]) -> Prompt:
        specs, kinds, rng = [], kinds & self.tokens.keys(), numpy.random.default_rng(0)
        if "image" in kinds:
            specs.append(MediaSpec((), size, size, marker=self.marker("image")))
        if "video" in kinds:
            specs.append(MediaSpec((), size, size, (0, 1, 2, 3), 4, 2.0, marker=self.marker("video")))
        noise = rng.integers(256, size=(4, size[1], size[0], 3), dtype=numpy.uint8)
        frames = list(map(Image.fromarray, noise))
        word = self.processor.tokenizer.encode("a")[-1:]
        outputs = [self._run(spec, frames[: len(spec.frames) or 1], tiled=False) for spec in specs]
        if "audio" in kinds:
            rate, _ = self.audio_limits()
            specs.append(MediaSpec((), (0, 0), (0, 0), rate=rate, marker=self.marker("audio"), samples=rate // 2))
            outputs.append(self._run(specs[-1], [rng.uniform(-0.5, 0.5, rate // 2).astype(numpy.float32)]))
        ids = word + [token for output in outputs for token in output["input_ids"][0].tolist() + word]
        return Prompt(torch.tensor(ids), self.media(ids, list(map(self._item, specs, outputs)), [], 0))

    def _item(self, spec: MediaSpec, output: dict[str, Any]) -> MediaTensors:
        ids = output.pop("input_ids")
        output.pop("attention_mask", None)
        placeholders = torch.isin(ids, torch.tensor(self.placeholder_ids))
        if "cross_attention_mask" in output or not placeholders.any():
            raise UserError("this model does not put images in place of tokens. Only those that do can be trained.")
        token_types = {name: output.pop(name)[placeholders].long() for name in list(output) if "token_type" in name}
        inputs = {name: value for name, value in output.items() if isinstance(value, torch.Tensor)}
        if "feature_attention_mask" in inputs and "image" in self.tokens:  # Omni pads to 300 s, and reads no padding
            frames = int(inputs["feature_attention_mask"].sum())
            inputs = {name: value[..., :frames].clone() for name, value in inputs.items()}
        key = int.from_bytes(hashlib.sha256(pickle.dumps(spec)).digest()[:8])
        return MediaTensors(key, inputs, int(placeholders.sum()), token_types)

    def _run(self, spec: MediaSpec, frames: list[Any], tiled: bool = True) -> dict[str, Any]:
        arguments: dict[str, Any] = {"do_resize": False} if self.resized else {}
        if spec.samples:
            arguments = {"text": [spec.marker], "audio": frames, "sampling_rate": int(spec.rate)}
        elif spec.frames and "video" in self.tokens:
            facts = VideoMetadata(spec.total, spec.rate, *spec.size, spec.total / spec.rate, None, list(spec.frames))
            arguments |= {"text": [spec.marker], "videos": [frames], "video_metadata": [facts]}
            arguments["do_sample_frames"] = False
        else:
            arguments |= {"text": [spec.marker * len(frames)], "images": [frames], **self._image_settings}
            if spec.frames or not tiled:
                arguments |= {name: False for name in TILING if hasattr(self.processor.image_processor, name)}
        try:
            return dict(self.processor(**arguments, add_special_tokens=False, return_tensors="pt"))
        except Exception as error:  # processors raise many kinds for shapes that they cannot take
            label = spec.sources[0].label if spec.sources else None
            raise BadRow(
                f"the processor refuses {'a clip' if spec.samples else 'an image or video'} ({first_line(error)})",
                label,
            ) from None
