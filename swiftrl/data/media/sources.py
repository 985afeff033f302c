"""Where a picture or a clip is: in a file, behind a URL, or in the row itself."""

import base64
import io
import os
import re
import threading
from dataclasses import dataclass, replace
from typing import Any, BinaryIO
from urllib.parse import unquote

from swiftrl.data.rows import MEDIA, BadRow, Row
from swiftrl.errors import first_line
from swiftrl.options.environment import media_numbers

MOST_DOWNLOAD = 256 * 2**20  # bytes
DOWNLOAD_SECONDS = 20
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


def with_found_paths(row: Row) -> Row:
    """Relative paths are tried in the working folder, then in ROOT_IMAGE_DIR, then beside the data file."""
    folders = ["", os.environ.get("ROOT_IMAGE_DIR", ""), os.path.dirname(row.file)]

    def found(value: Any) -> Any:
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


def versions(value: Any) -> Any:
    """What changes when one of these files does."""
    if isinstance(value, list):
        return [versions(item) for item in value]
    status = os.stat(value) if isinstance(value, str) and os.path.isfile(value) else None
    return status and (value, status.st_size, status.st_mtime_ns)


def source_of(value: Any) -> Source:
    """A URL is fetched here, once: training then depends on no server."""
    if isinstance(value, dict):
        return replace(source_of(value.get("bytes")), label=str(value.get("path") or "(bytes in the row)"))
    if isinstance(value, bytes):
        return Source("(bytes in the row)", value)
    if hasattr(value, "getexif"):  # a PIL image, from a preprocessor
        from swiftrl.data.media.pictures import as_shown

        as_shown(value).save(stream := io.BytesIO(), "PNG")
        return Source("(a picture in the row)", stream.getvalue())
    if not isinstance(value, str) or not value.strip():
        raise BadRow("a picture or clip is not a path, a URL, base64 or bytes")
    if URL.match(value.strip()):
        return _download(value.strip())
    if (encoded := BASE64.fullmatch(value)) and not os.path.isfile(value):
        try:
            return Source(value[:60] + "...", base64.b64decode((encoded[1] or encoded[2] or "") + "=="))
        except ValueError:
            raise BadRow("a picture or clip is neither a file nor whole base64", value[:200]) from None
    return Source(value[:4096])


def _download(url: str) -> Source:
    """In a thread, since a socket's timeout starts anew with every byte that a slow server sends."""
    import requests

    seconds = media_numbers().get("SWIFT_TIMEOUT", DOWNLOAD_SECONDS)
    label = re.sub(r"//[^/]*@", "//", url).partition("?")[0]  # passwords and signatures stay out of the logs
    content, problems, abandoned = bytearray(), [], threading.Event()

    def fetch() -> None:
        try:
            with requests.get(url, stream=True, timeout=2 * seconds) as response:
                if not response.ok:
                    problems.append(f"a download failed with HTTP {response.status_code}")
                    return
                for block in response.iter_content(2**16):
                    content.extend(block)
                    if len(content) > MOST_DOWNLOAD or abandoned.is_set():
                        problems.append(f"a download is over {MOST_DOWNLOAD // 2**20} MiB")
                        return
        except Exception as error:  # requests lets several of urllib3's kinds through
            problems.append(f"a download failed with {first_line(error).partition(':')[0]}")

    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(seconds)
    if thread.is_alive():
        abandoned.set()
        raise BadRow(f"a download took over {seconds:g} s (SWIFT_TIMEOUT)", label)
    if problems:
        raise BadRow(problems[0], label)
    return Source(label, bytes(content))
