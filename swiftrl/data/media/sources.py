"""Where an image or a video is: in a file, behind a URL, or in the row itself."""

import base64
import io
import os
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

from swiftrl.data.media import downloads
from swiftrl.data.rows import MEDIA, BadRow, Row

CHECKED = 2**16  # bytes at each end of a file
URL = re.compile(r"https?://", re.IGNORECASE)
BASE64 = re.compile(r"data:[^,]*;base64,(.*)|([A-Za-z0-9+/\r\n]{48,}={0,2}\s*)", re.DOTALL)


@dataclass(frozen=True)
class Source:
    label: str  # for messages
    content: bytes | None = None  # None for a file, whose path is the label

    def open(self) -> BinaryIO:
        if self.content is not None:
            return io.BytesIO(self.content)
        if not os.path.isfile(self.label):
            raise BadRow("a media file is missing (ROOT_IMAGE_DIR says where relative paths start)", self.label)
        return open(self.label, "rb")

    def checksum(self) -> int:
        """Checksum the size and the first and last bytes only, since a whole video may take long to read."""
        with self.open() as stream:
            start, size = stream.read(CHECKED), stream.seek(0, os.SEEK_END)
            stream.seek(max(0, size - CHECKED))
            return zlib.crc32(start + stream.read(), size % 2**32)


def with_found_paths(row: Row) -> Row:
    """Resolve relative media paths: in the working folder, then in ROOT_IMAGE_DIR, then beside the data file."""
    folders = ["", os.environ.get("ROOT_IMAGE_DIR", ""), os.path.dirname(row.file)]

    def found(value: object) -> object:
        if isinstance(value, list):
            return [found(item) for item in value]
        if isinstance(value, dict) and not value.get("bytes"):
            return found(value.get("path") or value.get("url") or "")
        if not isinstance(value, str) or len(value) > 4096:
            return value
        name = unquote(value.removeprefix("file://")) if value.startswith("file://") else value
        names = [os.path.expanduser(each) for each in (name, name.strip().replace("\\", "/"))]
        paths = (os.path.join(folder, each) for each in names for folder in folders)
        return next((os.path.abspath(path) for path in paths if os.path.isfile(path)), value)

    media = {name: found(row.fields[name]) for name in MEDIA if name in row.fields}
    return replace(row, fields=row.fields | media) if media else row


def versions(value: object) -> object:
    """Return the path, size and modification time of each of these files, for a cache key."""
    if isinstance(value, list):
        return [versions(item) for item in value]
    status = os.stat(value) if isinstance(value, str) and os.path.isfile(value) else None
    return status and (value, status.st_size, status.st_mtime_ns)


def source_of(value: Any) -> Source:
    """Convert a path, URL, base64, bytes or PIL image. A URL is fetched now, so that training depends on no server."""
    if isinstance(value, dict):
        label = str(value.get("path") or "(bytes in the row)").partition("?")[0]
        return replace(source_of(value.get("bytes")), label=label)
    if isinstance(value, bytes):
        return Source("(bytes in the row)", value)
    if hasattr(value, "getexif"):  # a PIL image, from a preprocessor
        from swiftrl.data.media.images import as_shown

        as_shown(value).save(stream := io.BytesIO(), "PNG")
        return Source("(an image in the row)", stream.getvalue())
    if not isinstance(value, str) or not value.strip():
        raise BadRow("an image or video is not a path, a URL, base64 or bytes")
    if URL.match(value.strip()):
        return Source(downloads.label(value.strip()), downloads.fetch(value.strip()))
    if (encoded := BASE64.fullmatch(value)) and not os.path.isfile(value):
        try:
            return Source(value[:60] + "...", base64.b64decode((encoded[1] or encoded[2] or "") + "=="))
        except ValueError:
            raise BadRow("an image or video is neither a file nor whole base64", value[:200]) from None
    return Source(value[:4096])


def with_local_copies(row: Row, folder: Path) -> Row:
    """Copy media whose URL has a password or a signature into `folder`, so that the row can be stored without them."""

    def copied(url: str) -> str:
        file = folder / downloads.file_name(url)
        if downloads.label(url) != url and not file.exists():
            with suppress(BadRow):
                content = downloads.fetch(url)
                folder.mkdir(exist_ok=True)
                file.write_bytes(content)
        return str(file) if file.exists() else downloads.label(url)

    return _with_urls(row, copied)


def without_url_secrets(row: Row) -> Row:
    return _with_urls(row, downloads.label)


def _with_urls(row: Row, changed: Callable[[str], str]) -> Row:
    def visited(value: object) -> object:
        if isinstance(value, list):
            return [visited(item) for item in value]
        if isinstance(value, dict):
            return {key: visited(item) for key, item in value.items()}
        return changed(value.strip()) if isinstance(value, str) and URL.match(value.strip()) else value

    return replace(row, fields=row.fields | {name: visited(row.fields[name]) for name in MEDIA if name in row.fields})
