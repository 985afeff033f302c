"""An agent's messages as the chat template takes them: short text with image tags, and without control tokens."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from swiftrl.data.chat import ChatTemplate
from swiftrl.data.rows import BadRow, Message

# A Unicode non-character. Text is tokenised apart on its two sides, so a control token with it inside stays text.
BREAK = "\ufdd2"
IMAGE = "<image>"
TEXT_TAG = f"<{BREAK}image>"  # the same characters, where they stand for no image
TOOL_ROLES = ("tool", "tool_response")
MOST_CHARACTERS_A_TOKEN = 16


class ControlTokens:
    def __init__(self, template: ChatTemplate) -> None:
        added = template.tokenizer.added_tokens_decoder.values()
        tokens = [token for token in added if len(token.content) > 1 and token.content.strip("\u2581 \t\n")]
        special = [token.content for token in tokens if token.special or template.stop_pattern.fullmatch(token.content)]
        # An environment's instructions may name the reasoning tags. A tool's result may name nothing.
        self._special = _any_of([token for token in special if "think" not in token])
        self._all = _any_of([*special, *(token.content for token in tokens if token.content in template.source)])

    def escaped(self, text: str, role: str, allowed: Collection[str] = ()) -> str:
        pattern = self._all if role in TOOL_ROLES else self._special
        return pattern.sub(
            lambda found: found[0] if found[0] in allowed or found[0] == IMAGE else _broken(found[0]), text
        )

    def escaped_values(self, value: Any) -> Any:
        """For the arguments of a tool call."""
        if isinstance(value, dict):
            return {self.escaped_values(key): self.escaped_values(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escaped_values(item) for item in value]
        return self.escaped(value, "assistant") if isinstance(value, str) else value


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _broken(token: str) -> str:
    return token[0] + BREAK + token[1:]


def shortened(text: str, tokenizer: Any, limit: int) -> str:
    """At most about `limit` tokens: the start and the end of the text, and a note on what was left out."""
    if len(text.encode(errors="replace")) <= limit:
        return text
    half, reach = limit // 2, limit * MOST_CHARACTERS_A_TOKEN

    def offsets(part: str) -> list[tuple[int, int]]:
        encoded = tokenizer(part, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return list(encoded["offset_mapping"])

    head, tail = offsets(text[:reach]), offsets(text[-reach:])
    if len(text) <= reach and len(head) <= limit:
        return text
    end, start = head[:half][-1][1], max(0, len(text) - reach) + tail[-half:][0][0]
    return f"{text[:end]}\n[{start - end:,} characters left out]\n{text[start:]}" if start > end else text


def as_blocks(message: Message) -> list[dict[str, Any]]:
    content = message.get("content")
    if not isinstance(content, list):
        content = [{"type": "text", "text": "" if content is None else str(content)}]
    for block in content:
        if not isinstance(block, dict) or block.get("type") not in ("text", "image"):
            raise BadRow(f"a message's content has a part that is neither text nor an image: {block!r:.80}")
    return content


def with_image_tags(
    messages: Sequence[Message], images: Sequence[object], with_tags: int
) -> tuple[list[Message], list[object]]:
    """Each content as text, and the image of each tag in it.

    Only the first `with_tags` messages can have tags for `images`. Any other tag stays text, as does the model's own.
    """
    blocks = [as_blocks(message) for message in messages]
    is_tagged = [message["role"] != "assistant" and index < with_tags for index, message in enumerate(messages)]
    texts = [b["text"] for own, tagged in zip(blocks, is_tagged, strict=True) for b in own if tagged and "text" in b]
    untagged = len(images) - sum(text.count(IMAGE) for text in texts)
    first = next((index for index, message in enumerate(messages) if message["role"] != "system"), 0)
    blocks[first] = [{"type": "text", "text": IMAGE * untagged}, *blocks[first]]
    waiting, ordered, result = list(images), [], []
    for message, own, tagged in zip(messages, blocks, is_tagged, strict=True):
        content = ""
        for block in own:
            if block["type"] == "image":
                ordered.append(block.get("image") or block.get("path") or block.get("url"))
                content += IMAGE
                continue
            text, *rest = block["text"].split(IMAGE)
            for part in rest:
                has_image = tagged and bool(waiting)
                ordered += [waiting.pop(0)] if has_image else []
                text += (IMAGE if has_image else TEXT_TAG) + part
            content += text
        result.append(message | {"content": content})
    return result, ordered


def with_images_apart(messages: list[Message]) -> list[Message]:
    """For a template that drops the images of tool results: they follow in a user message."""
    result: list[Message] = []
    count = 0
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message["role"] in TOOL_ROLES:
            count += message["content"].count(IMAGE)
            message = message | {"content": message["content"].replace(IMAGE, "")}
        result.append(message)
        if count and (following is None or following["role"] not in TOOL_ROLES):
            result.append({"role": "user", "content": IMAGE * count})
            count = 0
    return result
