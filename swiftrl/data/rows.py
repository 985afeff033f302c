"""A row of training data, and the checks that make one out of a JSON object."""

from dataclasses import dataclass
from typing import Any

from swiftrl.errors import UserError

Message = dict[str, Any]

ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
UNSUPPORTED_COLUMNS = ("images", "image", "videos", "video", "audios", "audio", "rejected_images", "tools")


class BadRow(Exception):
    """A row that cannot be trained on. The message is the reason that it is counted under."""


class Unfit(BadRow):
    """A well-formed row that the length limit rules out."""


@dataclass(frozen=True)
class Row:
    file: str
    line: int
    written: dict[str, Any]  # the object exactly as the file has it
    messages: list[Message]  # for GRPO, the prompt alone
    rejected: list[Message] | None = None  # for DPO, the whole rejected conversation

    @property
    def columns(self) -> dict[str, Any]:
        return {name: value for name, value in self.written.items() if name != "messages"}


def to_row(file: str, line: int, written: Any, method: str, system: str | None) -> Row:
    if not isinstance(written, dict):
        raise BadRow("the line is not a JSON object")
    # Training on the text alone would look fine and learn the wrong thing.
    if column := next((name for name in UNSUPPORTED_COLUMNS if written.get(name)), None):
        raise UserError(f"{file}:{line} has `{column}`, and only plain text is supported. Remove that column.")
    if "messages" not in written:
        if method == "sft" and isinstance(written.get("text"), str):
            return Row(file, line, written, [{"role": "assistant", "content": written["text"]}])
        raise BadRow("there is no `messages` field")
    system = written["system"] if isinstance(written.get("system"), str) else system
    messages = _with_system(_messages(written["messages"], "messages"), system)
    if method == "grpo":
        return Row(file, line, written, _prompt(messages))
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow("`messages` has no assistant message")
    return Row(file, line, written, messages, _rejected(written, messages) if method == "dpo" else None)


def _messages(value: Any, field: str) -> list[Message]:
    if not isinstance(value, list) or not value:
        raise BadRow(f"`{field}` is empty or not a list")
    messages: list[Message] = []
    for item in value:
        if not isinstance(item, dict) or not isinstance(item.get("role"), str):
            raise BadRow(f"an item of `{field}` has no `role`")
        role = ROLES.get(item["role"].strip().lower())
        if role is None:
            raise BadRow(f"the role {item['role'][:30]!r} is not system, user or assistant")
        if item.get("tool_calls"):
            raise BadRow("a message has `tool_calls`, which are not supported")
        if not isinstance(item.get("content"), str):
            raise BadRow(f"the `content` of a message in `{field}` is not text")
        if role == "assistant" and messages and messages[-1]["role"] == "assistant":
            raise BadRow("two assistant messages follow each other")
        if item.get("loss") not in (None, True, False) or item.get("loss_scale") not in (None, 1):
            raise BadRow("a message has a loss weight; only `loss` true or false is supported")
        kept = {key: item[key] for key in ("loss", "reasoning_content") if item.get(key) is not None}
        messages.append({"role": role, "content": item["content"], **kept})
    return messages


def _with_system(messages: list[Message], system: str | None) -> list[Message]:
    if not system or messages[0]["role"] == "system" or is_document(messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


def is_document(messages: list[Message]) -> bool:
    """A lone assistant message is pre-training text, not a conversation."""
    return len(messages) == 1 and messages[0]["role"] == "assistant"


def _prompt(messages: list[Message]) -> list[Message]:
    prompt = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    if not prompt or prompt[-1]["role"] != "user":
        raise BadRow("the prompt does not end with a user message")
    return prompt


def _rejected(written: dict[str, Any], chosen: list[Message]) -> list[Message]:
    if chosen[-1]["role"] != "assistant":
        raise BadRow("`messages` does not end with the chosen assistant reply")
    if any(message.get("loss") for message in chosen[:-1]):
        raise BadRow("an earlier message has `loss` true, and DPO compares the last replies alone")
    reply = written.get("rejected_response")
    if reply is None:
        raise BadRow("there is no `rejected_response`")
    replies = _messages(
        [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply, "rejected_response"
    )
    if not is_document(replies):
        raise BadRow("`rejected_response` is neither text nor one assistant message")
    if replies == chosen[-1:]:
        raise BadRow("`rejected_response` equals the chosen reply")
    return _prompt(chosen) + replies
