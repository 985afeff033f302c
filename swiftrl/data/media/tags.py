"""Where in a conversation its pictures and clips stand."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from swiftrl.data.rows import Message

# Unicode's non-characters, which stand for the tags that have an item until the chat template has written those.
MARKS = {"image": "\ufdd0", "video": "\ufdd1"}
KINDS = {mark: kind for kind, mark in MARKS.items()}
ANY_MARK = re.compile(f"([{''.join(KINDS)}])")


def with_marks(messages: list[Message], counts: Mapping[str, int]) -> list[Message]:
    """Tags take items in order. Missing ones go before the first message that is not the system's; spare ones stay."""
    contents = [ANY_MARK.sub("", message["content"]) for message in messages]
    first = next((place for place, message in enumerate(messages) if message["role"] != "system"), 0)
    for kind, left in counts.items():
        for place, content in enumerate(contents):
            contents[place] = content.replace(f"<{kind}>", MARKS[kind], left)
            left -= min(left, content.count(f"<{kind}>"))
        contents[first] = MARKS[kind] * left + contents[first]
    return [message | {"content": content} for message, content in zip(messages, contents, strict=True)]


def kinds_in(messages: list[Message]) -> Iterator[str]:
    return (KINDS[mark] for message in messages for mark in ANY_MARK.findall(message["content"]))


def as_blocks(content: str) -> list[dict[str, Any]]:
    """OpenAI's content blocks, with at least one of text."""
    parts = [part for part in ANY_MARK.split(content) if part]
    parts += [""] * all(part in KINDS for part in parts)
    return [{"type": KINDS[part]} if part in KINDS else {"type": "text", "text": part} for part in parts]


def text_span(content: str) -> tuple[int, int]:
    """Without the white space and the marks at either end."""
    spaced = ANY_MARK.sub(" ", content)
    start = len(spaced) - len(spaced.lstrip())
    return start, max(start, len(spaced.rstrip()))
