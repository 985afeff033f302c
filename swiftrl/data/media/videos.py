"""Video files, through PyAV. Only the chosen frames are kept, each at its final size.

FFmpeg gets one thread throughout: loader workers are forked, and would deadlock on the parent's threads.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from PIL import Image

from swiftrl.data.media.images import PIXEL_LIMIT, TOO_LARGE, Size
from swiftrl.data.media.sources import Source
from swiftrl.data.rows import BadRow

if TYPE_CHECKING:
    import av

DAMAGED = "a video is damaged, unreadable, or of an unknown kind"
MAX_MISSING = 0.05  # containers often count a few frames that are never shown


def measure_video(source: Source) -> tuple[Size, int, float]:
    """Return a video's size after rotation, its number of frames, and its frame rate."""
    with _opened(source) as (container, stream):
        size = _upright(next(container.decode(stream))).size
        total, rate = stream.frames, float(stream.average_rate or stream.guessed_rate)
    if not total:
        with _opened(source) as (container, stream):
            total = sum(packet.size > 0 for packet in container.demux(stream))
    return size, total, rate


def read_video(source: Source, indices: Sequence[int], size: Size) -> list[Image.Image]:
    wanted, frames = set(indices), {}
    with _opened(source) as (container, stream):
        for index, frame in enumerate(container.decode(stream)):
            if index in wanted:
                frames[index] = _upright(frame).resize(size)
            if index == indices[-1]:
                break
        if indices[-1] - index > max(2, MAX_MISSING * indices[-1]):
            raise BadRow(DAMAGED, source.label)
        return [frames.get(index) or _upright(frame).resize(size) for index in indices]


def _upright(frame: "av.VideoFrame") -> Image.Image:
    """Apply the frame's rotation, which phones store as metadata."""
    return frame.to_image(threads=1).rotate(frame.rotation, expand=True)


@contextmanager
def _opened(source: Source) -> Iterator[tuple["av.container.InputContainer", "av.VideoStream"]]:
    import av

    try:
        # With no protocol allowed, a playlist cannot make FFmpeg open other files or URLs.
        with source.open() as file, av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container:
            stream = container.streams.video[0]
            stream.thread_count = 1
            if stream.width * stream.height > PIXEL_LIMIT:
                raise BadRow(TOO_LARGE, source.label)
            yield container, stream
    except BadRow:
        raise
    except Exception:  # FFmpeg's errors, or no stream, frame or rate
        raise BadRow(DAMAGED, source.label) from None
