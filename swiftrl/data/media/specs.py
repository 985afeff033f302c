"""The size that an image or video is resized to, and the frames that are sampled. The rules are qwen-vl-utils'."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy
from qwen_vl_utils import vision_process as qwen

from swiftrl.data.media.audio import read_audio
from swiftrl.data.media.images import Size, measure_image, read_image
from swiftrl.data.media.sources import Source, source_of
from swiftrl.data.media.videos import measure_video, read_video
from swiftrl.data.rows import BadRow

MAX_FRAME_PIXELS = 768 * 28 * 28  # for families other than Qwen; it bounds a decoded video's memory
# The keys of a row's chat_template_kwargs, and the environment variables that each one overrides.
ROW_SETTINGS = {
    "max_pixels": ("MAX_PIXELS", "VIDEO_MAX_PIXELS", "IMAGE_MAX_TOKEN_NUM", "VIDEO_MAX_TOKEN_NUM"),
    "min_pixels": ("MIN_PIXELS", "VIDEO_MIN_PIXELS", "IMAGE_MIN_TOKEN_NUM", "VIDEO_MIN_TOKEN_NUM"),
    "fps": ("FPS",),
}


@dataclass(frozen=True)
class MediaSpec:
    sources: tuple[Source, ...]  # one source, or one for each frame of a video
    original: Size
    size: Size
    frames: tuple[int, ...] = ()  # the indices of the sampled frames; empty for an image
    total: int = 0  # frames in the whole video
    rate: float = 0.0
    is_video_file: bool = False
    marker: str = ""  # the placeholder that the chat template wrote for it
    samples: int = 0  # of an audio clip, whose `rate` is in samples a second

    @property
    def kind(self) -> str:
        return "audio" if self.samples else "video" if self.frames else "image"

    def read(self) -> list[Any]:
        """The frames, or the clip's samples as the only item."""
        if self.samples:
            return [read_audio(self.sources[0], int(self.rate), self.samples + int(self.rate))]
        if self.is_video_file:
            return read_video(self.sources[0], self.frames, self.size)
        return [read_image(self.sources[index]).resize(self.size) for index in self.frames or [0]]


RowSpecs = dict[str, list[MediaSpec]]  # a row's media by column, such as "images" or "rejected_videos"


@dataclass(frozen=True)
class MediaMeasurer:
    variables: dict[str, float]
    max_pixels: int | None  # --max_pixels
    side: int | None  # the width in pixels of one of Qwen's tokens; None if the processor does the resizing
    audio_rate: int = 0  # samples a second
    most_samples: int = 0  # in one clip

    def for_row(self, settings: dict[str, Any]) -> "MediaMeasurer":
        variables = dict(self.variables)
        for key in ROW_SETTINGS.keys() & settings.keys():
            if not isinstance(value := settings[key], int | float) or not 0 < value < math.inf:
                raise BadRow(f"`{key}` in `chat_template_kwargs` is not a number above 0")
            variables = {name: old for name, old in variables.items() if name not in ROW_SETTINGS[key]}
            variables |= {name: value for name in ROW_SETTINGS[key] if "TOKEN" not in name}
        return replace(self, variables=variables)

    def image(self, value: object) -> MediaSpec:
        source = source_of(value)
        original = measure_image(source)
        bounds = self._bound("IMAGE", "MIN"), self._bound("IMAGE", "MAX")
        return MediaSpec((source,), original, self._size(_within(original, self.max_pixels), *bounds, source))

    def audio(self, value: object) -> MediaSpec:
        source = source_of(value)
        samples = len(read_audio(source, self.audio_rate, self.most_samples))
        return MediaSpec((source,), (0, 0), (0, 0), rate=self.audio_rate, samples=samples)

    def image_bounds(self) -> tuple[int, int]:
        """Return the fewest and the most pixels that an image is resized to for Qwen."""
        most = min(self._bound("IMAGE", "MAX"), self.max_pixels or math.inf)
        return int(min(self._bound("IMAGE", "MIN"), most)), int(most)

    def video(self, value: object) -> MediaSpec:
        rate = self._number("FPS")
        if isinstance(value, list) and value:
            sources = tuple(map(source_of, value))
            original, *_ = [measure_image(source) for source in sources]
            frames = self._frames(len(sources), len(sources))
            total = max(len(sources), len(frames))
        else:
            sources = (source_of(value),)
            original, total, rate = measure_video(sources[0])
            frames = self._frames(total, self._frame_count(total, rate))
        most = self._bound("VIDEO", "MAX")
        whole = self.variables.get("VIDEO_TOTAL_PIXELS", 0.9 * qwen.MODEL_SEQ_LEN * (self.side or math.inf) ** 2)
        size = self._size(original, self._bound("VIDEO", "MIN"), min(most, whole * 2 / len(frames)), sources[0])
        return MediaSpec(sources, original, size, frames, total, rate, not isinstance(value, list))

    def _frame_count(self, total: int, rate: float) -> int:
        most = max(2, min(total, self._number("FPS_MAX_FRAMES")))
        wanted = {"fps": min(rate, self._number("FPS")), "min_frames": self._number("FPS_MIN_FRAMES")}
        count, factor = qwen.smart_nframes(wanted | {"max_frames": most}, max(2, total), rate), self._factor
        return max(factor, count // factor * factor)

    def _frames(self, total: int, count: int) -> tuple[int, ...]:
        """Choose evenly spaced frames, and repeat the last one up to a multiple of FRAME_FACTOR."""
        count = min(count, total, max(self._factor, int(self._number("FPS_MAX_FRAMES")) // self._factor * self._factor))
        frames = numpy.linspace(0, total - 1, count).round().astype(int).tolist()
        return (*frames, *frames[-1:] * (-count % self._factor))

    def _size(self, size: Size, least: float, most: float, source: Source) -> Size:
        if not self.side:
            return _within(size, most)
        if max(size) / min(size) > (ratio := self._number("MAX_RATIO")):
            raise BadRow(f"an image or video is over {ratio:g} times as long as it is wide", source.label)
        height, width = qwen.smart_resize(size[1], size[0], self.side, min(least, most), most)
        return max(width, self.side), max(height, self.side)

    def _bound(self, kind: str, end: str) -> float:
        """Return the MIN or MAX size of an IMAGE or VIDEO in pixels. A variable in tokens overrides one in pixels."""
        tokens, pixels = f"{kind}_{end}_TOKEN_NUM", self.variables.get(f"{kind}_{end}_PIXELS".removeprefix("IMAGE_"))
        if not self.side:
            return pixels or (MAX_FRAME_PIXELS if kind == "VIDEO" else math.inf)
        count = pixels // self.side**2 if pixels and tokens not in self.variables else self._number(tokens)
        return max(1, count) * self.side**2

    def _number(self, name: str) -> float:
        return self.variables.get(name) or getattr(qwen, name)

    @property
    def _factor(self) -> int:
        return max(1, int(self._number("FRAME_FACTOR")))


def _within(size: Size, area: float | None) -> Size:
    scale = min(1.0, math.sqrt((area or math.inf) / (size[0] * size[1])))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))
