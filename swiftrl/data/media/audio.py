"""Audio clips, through PyAV: mixed down to one channel, at the rate that the model's processor takes."""

from itertools import chain

import numpy

from swiftrl.data.media.sources import Source
from swiftrl.data.rows import BadRow

SHORTEST = 0.1  # seconds
SILENCE = 1e-4  # of full scale, which is three steps of 16-bit audio


def read_audio(source: Source, rate: int, most_samples: int) -> numpy.ndarray:
    """A longer clip is refused, since the processor would drop its end and the text would no longer match it."""
    import av

    parts, count = [], 0
    resampler = av.AudioResampler(format="fltp", rate=rate)
    try:
        # With no protocol allowed, a playlist cannot make FFmpeg open other files or addresses.
        with source.open() as file, av.open(file, options={"protocol_whitelist": "none"}) as container:
            stream = container.streams.audio[0]
            stream.thread_count = 1  # loader workers are forked, and would deadlock on the parent's threads
            for frame in chain(container.decode(stream), [None]):
                parts += [each.to_ndarray().mean(axis=0) for each in resampler.resample(frame)]
                if (count := count + (frame.samples * rate / frame.sample_rate if frame else 0)) > most_samples + 1:
                    raise BadRow(f"a clip is longer than the model's {most_samples / rate:g} seconds", source.label)
    except (av.FFmpegError, IndexError, ValueError, OSError):
        raise BadRow("a clip is damaged, has no audio, or is of an unknown kind", source.label) from None
    samples = numpy.concatenate(parts)[:most_samples] if parts else numpy.zeros(0)
    if len(samples) < SHORTEST * rate:
        raise BadRow(f"a clip is shorter than {SHORTEST} seconds", source.label)
    if not SILENCE < numpy.abs(samples).max() < numpy.inf:
        raise BadRow("a clip is silent", source.label)
    return samples
