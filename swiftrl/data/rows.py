"""A row of training data, in ms-swift's `messages` form, and what each method needs of it."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from swiftrl.options.method_table import METHOD_TABLE

Message = dict[str, Any]  # a role (system, user, assistant, tool_call or tool_response) and text content

RESPONSE_ROLES = ("assistant", "tool_call")
SEEN = ("images", "videos", "audios")
MEDIA = (
    "images", "videos", "audios", "rejected_images", "rejected_videos", "positive_images", "negative_images",
    "positive_videos", "negative_videos",
)  # fmt: skip


class BadRow(Exception):
    """A row that cannot be trained on. Skipped rows are counted by this message."""

    def __init__(self, reason: str, path: str | None = None) -> None:
        super().__init__(reason)
        self.path = path  # of the image or video that is at fault


class Unfit(BadRow):
    """A well-formed row that is too long, or that has no token to train on."""


class ClassLabel(int):
    """A class of a `datasets` table: its number for rewards and KTO, and its name as text."""

    name: str

    def __new__(cls, number: int, name: str = "") -> "ClassLabel":
        label = super().__new__(cls, number)
        label.name = name
        return label


@dataclass(frozen=True, slots=True)
class Row:
    file: str
    line: int
    # The record's columns other than `messages`, after renaming and preprocessing. Only a prompt keeps the `consumed`.
    columns: dict[str, Any]
    messages: list[Message]  # for GRPO, the prompt alone
    rejected: list[Message] | None = None  # the whole rejected conversation
    fields: dict[str, Any] = field(default_factory=dict)  # tools, media, objects, label, margin, chat_template_kwargs
    consumed: tuple[str, ...] = ()  # the columns that the three above were made from
    format: str = "messages"
    dataset: str = ""
    channel: str = ""  # its name in --enable_channel_loss: its `channel`, its `data_source` or its data set's label

    def as_record(self) -> dict[str, Any]:
        """Return the row as a line of ms-swift's `messages` JSONL."""
        record: dict[str, Any] = {"messages": self.messages}
        if self.rejected:
            prompt = prompt_of(self.messages)
            response = self.rejected[len(prompt) :]
            if prompt_of(self.rejected) != prompt:
                record["rejected_messages"] = self.rejected
            else:
                plain = response == [{"role": "assistant", "content": response[0]["content"]}]
                record["rejected_response"] = response[0]["content"] if plain else response
        extra = {name: value for name, value in self.columns.items() if name not in self.consumed}
        return record | extra | self.fields


def is_document(messages: list[Message]) -> bool:
    """A lone assistant message is pre-training text, not a conversation."""
    return len(messages) == 1 and messages[0]["role"] == "assistant"


def prompt_of(messages: list[Message]) -> list[Message]:
    """Return the messages up to and including the last user turn."""
    return messages[: max((index + 1 for index, m in enumerate(messages) if m["role"] == "user"), default=0)]


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Add a system message, unless there is one. An empty one is added too, since it means "no system turn"."""
    if system is None or messages[0]["role"] == "system" or is_document(messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


def for_method(row: Row, method: str) -> Row:
    """Check that the row suits `method`, and return it in the form that the method takes."""
    spec, messages = METHOD_TABLE[method], row.messages
    asked = [message["content"] for message in messages if message["role"] not in RESPONSE_ROLES]
    if asked and not "".join(asked).strip() and not row.fields.keys() & MEDIA:
        raise BadRow("the prompt is empty")
    if spec.rows == "prompts":
        while messages and messages[-1]["role"] in RESPONSE_ROLES:
            messages = messages[:-1]
        if not prompt_of(messages):
            raise BadRow("there is no user message to answer")
        return replace(row, messages=messages, rejected=None)
    if not any(message["role"] in RESPONSE_ROLES for message in messages):
        users = "--lmbda 1" if spec.has_teacher else "--rlhf_type grpo"
        raise BadRow(f"there is no assistant message (rows of prompts alone are for {users})")
    if spec.rows == "labelled" and not isinstance(row.fields.get("label"), bool):
        hint = " (pairs are for --rlhf_type dpo)" if row.rejected else ""
        raise BadRow(f"there is no true or false `label`{hint}")
    if spec.rows == "pairs":
        _check_pair(row)
    if _has_empty_response(messages) and not (spec.rows == "labelled" and row.fields["label"] is False):
        raise Unfit("the answer is empty")
    return _with_margin(row) if spec.has_score_head else row


def _has_empty_response(messages: list[Message]) -> bool:
    """Whether a response is empty. Text beside a tool call may be, and so may a response that has no loss."""
    roles = [None, *(message["role"] for message in messages), None]
    return any(
        message["role"] == "assistant"
        and not (message["content"].strip() or message.get("reasoning_content"))
        and message.get("loss", True)
        and "tool_call" not in (roles[index], roles[index + 2])
        for index, message in enumerate(messages)
    )


def _with_margin(row: Row) -> Row:
    name = next((name for name in row.columns if name.lower() == "margin"), None)
    if name is None:
        return row
    try:
        margin = float(row.columns[name] or 0)
    except (TypeError, ValueError):
        margin = math.nan
    if not abs(margin) < 1e30:
        raise BadRow("`margin` is not a number such as 0.5")
    return replace(row, fields=row.fields | {"margin": margin}, consumed=(*row.consumed, name))


def _check_pair(row: Row) -> None:
    other_media = any(row.fields.get(f"rejected_{name}", row.fields.get(name)) != row.fields.get(name) for name in SEEN)
    if row.rejected is None and not other_media:
        hint = " (labelled rows are for --rlhf_type kto)" if "label" in row.fields else ""
        raise BadRow(f"there is no `rejected_response` or `rejected`{hint}")
    if row.rejected == row.messages and not other_media:
        raise BadRow("the rejected response equals the chosen one")
    for messages in (row.messages, row.rejected or row.messages):
        if messages[-1]["role"] not in RESPONSE_ROLES or not prompt_of(messages):
            raise BadRow("a preference row needs a user message, and must end with the assistant's response")
