"""Downloading images and videos from URLs."""

import hashlib
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from swiftrl.data.rows import BadRow
from swiftrl.options.environment import RELAUNCHED, media_numbers
from swiftrl.scratch import own_folder

MAX_BYTES = 256 * 2**20
SECONDS = 20  # for a URL, with its retries
RETRIES = 3
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)

_is_keeping = False


def label(url: str) -> str:
    """Return the URL without its credentials and its query, which may hold a signature."""
    return re.sub(r"//[^/]*@", "//", url, count=1).partition("?")[0]


@contextmanager
def keeping() -> Iterator[None]:
    """Keep this context's downloads until the run ends. A stream's are not kept, since they could fill the disk."""
    global _is_keeping
    _file("").parent.mkdir(exist_ok=True)
    _is_keeping = True
    try:
        yield
    finally:
        _is_keeping = False


def file_name(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()[:32]


def _file(url: str) -> Path:
    """Return the path of a URL's download, in a folder that the ranks of a node share."""
    return Path(os.environ.get(RELAUNCHED) or own_folder(), "downloads", file_name(url))


def fetch(url: str) -> bytes:
    from filelock import FileLock

    file = _file(url)
    if _is_keeping:
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                file.with_suffix(".draft").write_bytes(_download(url))
                file.with_suffix(".draft").rename(file)
    return file.read_bytes() if file.exists() else _download(url)


def _download(url: str) -> bytes:
    """Download in a thread, to limit the total time: a socket's timeout restarts with each byte from a slow server."""
    import requests
    from requests.adapters import HTTPAdapter, Retry

    seconds = media_numbers().get("SWIFT_TIMEOUT", SECONDS)
    retry = Retry(RETRIES, status_forcelist=TRANSIENT_STATUSES, backoff_factor=0.5, raise_on_status=False)
    content, problems, abandoned = bytearray(), [], threading.Event()

    def read() -> None:
        try:
            with requests.Session() as session:
                for scheme in ("http://", "https://"):
                    session.mount(scheme, HTTPAdapter(max_retries=retry))
                response = session.get(url, stream=True, timeout=2 * seconds)
                if not response.ok:
                    problems.append(f"a download failed with HTTP {response.status_code}")
                    return
                for block in response.iter_content(2**16):
                    content.extend(block)
                    if len(content) > MAX_BYTES or abandoned.is_set():
                        problems.append(f"a download is over {MAX_BYTES // 2**20} MiB")
                        return
        except Exception as error:  # requests lets several of urllib3's kinds through
            problems.append(f"a download failed with {type(error).__name__}")

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    thread.join(seconds)
    if thread.is_alive():
        abandoned.set()
        raise BadRow(f"a download took over {seconds:g} s (SWIFT_TIMEOUT)", label(url))
    if problems:
        raise BadRow(problems[0], label(url))
    return bytes(content)
