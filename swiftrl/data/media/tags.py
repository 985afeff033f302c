"""Marking where images, videos and audio go in a conversation."""

import re
from collections.abc import Iterator, Mapping

from swiftrl.data.rows import Message

# Unicode non-characters. One replaces each tag that has a media item, until the placeholders are written.
MARKS = {"image": "\ufdd0", "video": "\ufdd1", "audio": "\ufdd2"}
KINDS = {mark: kind for kind, mark in MARKS.items()}
ANY_MARK = re.compile(f"([{''.join(KINDS)}])")


def with_marks(messages: list[Message], counts: Mapping[str, int]) -> list[Message]:
    """Replace the first `counts` tags with marks. Items without a tag go first in the first non-system message."""
    contents = [ANY_MARK.sub("", message["content"]) for message in messages]
    first = next((index for index, message in enumerate(messages) if message["role"] != "system"), 0)
    for kind, left in counts.items():
        for index, content in enumerate(contents):
            contents[index] = content.replace(f"<{kind}>", MARKS[kind], left)
            left -= min(left, content.count(f"<{kind}>"))
        contents[first] = MARKS[kind] * left + contents[first]
    return [message | {"content": content} for message, content in zip(messages, contents, strict=True)]


def kinds_in(messages: list[Message]) -> Iterator[str]:
    return (KINDS[mark] for message in messages for mark in ANY_MARK.findall(message["content"]))


def as_blocks(content: str) -> list[dict[str, str]]:
    """Split marked text into OpenAI's content blocks, of which at least one is a text block."""
    parts = [part for part in ANY_MARK.split(content) if part]
    if all(part in KINDS for part in parts):
        parts.append("")
    return [_block(KINDS[part]) if part in KINDS else {"type": "text", "text": part} for part in parts]


def _block(kind: str) -> dict[str, str]:
    """Qwen2-Audio's template knows a clip by its key, and not by its type."""
    return {"type": kind, "audio": ""} if kind == "audio" else {"type": kind}


def text_span(content: str) -> tuple[int, int]:
    """Return the start and end of the text, without the white space and the marks at either end."""
    spaced = ANY_MARK.sub(" ", content)
    start = len(spaced) - len(spaced.lstrip())
    return start, max(start, len(spaced.rstrip()))
