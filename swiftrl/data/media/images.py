"""Decoding images as an image viewer shows them."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy
from PIL import ExifTags, Image, ImageOps

from swiftrl.data.media.sources import Source
from swiftrl.data.rows import BadRow

Size = tuple[int, int]  # width, height

PIXEL_LIMIT = 80_000_000
TOO_LARGE = f"an image or frame has over {PIXEL_LIMIT // 10**6} million pixels"
# Pillow knows more formats, but runs external programs for some of them.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")


def measure_image(source: Source) -> Size:
    """Return an image's size after rotation. It is decoded to detect damage (a JPEG at 1/8 size, which is quick)."""
    with _opened(source) as image:
        if image.format not in ("JPEG", "MPO"):
            return ImageOps.exif_transpose(image).size
        size = image.size[::-1] if image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else image.size
        image.draft(None, (1, 1))
        image.load()
        return size


def read_image(source: Source) -> Image.Image:
    with _opened(source) as image:
        return as_shown(image)


def as_shown(image: Image.Image) -> Image.Image:
    """Apply the EXIF rotation, convert to 8-bit RGB, and put any transparency on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clamp these at 255
        values = numpy.nan_to_num(numpy.asarray(image, dtype=numpy.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(numpy.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = _through_profile(image, profile)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _through_profile(image: Image.Image, profile: bytes) -> Image.Image:
    from PIL import ImageCms

    try:
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    except ImageCms.PyCMSError:  # viewers also ignore a broken profile
        return image


@contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    Image.init()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            source.open() as stream,
            Image.open(stream, formats=[name for name in FORMATS if name in Image.OPEN]) as image,
        ):
            if image.width * image.height > PIXEL_LIMIT:
                raise BadRow(TOO_LARGE, source.label)
            yield image
    except BadRow:
        raise
    except Image.DecompressionBombError:
        raise BadRow(TOO_LARGE, source.label) from None
    except Exception:  # Pillow's decoders raise many kinds
        raise BadRow("an image is damaged, unreadable, or of an unknown kind", source.label) from None
