"""Records for a classifier, an embedding or a reranker: a text with its label, or a query with its documents."""

import re
import unicodedata
from dataclasses import replace
from typing import Any

from swiftrl.data.cells import structured
from swiftrl.data.columns import Columns
from swiftrl.data.formats import to_row
from swiftrl.data.messages import text_of, to_messages
from swiftrl.data.rows import MEDIA, BadRow, ClassLabel, Message, Row, is_document, with_system

POSITIVES, NEGATIVES = "positive_messages", "negative_messages"
# Each field's columns: ms-swift's, then those of sentence-transformers, FlagEmbedding and ms-swift 3.
SPELLINGS = {
    "query": ("anchor", "sentence", "sentence1"),
    POSITIVES: (POSITIVES, "positive", "positives", "pos", "sentence2", "document"),
    NEGATIVES: (NEGATIVES, "negative", "negatives", "neg", "rejected_response"),
    "label": ("label", "labels", "score"),
}
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
BOOLEAN_NAMES = {"true": 1, "false": 0}

Label = float | str | list[float | str]  # a class's number or name, a value, or several


def task_row(file: str, line: int, record: dict[str, Any], task: str, use_aliases: bool) -> Row:
    """The label and the documents are optional here, since `infer` needs neither."""
    present = Columns(record).values
    found = {name: next((each for each in names if each in present), None) for name, names in SPELLINGS.items()}
    if task == "seq_cls":
        found[NEGATIVES] = None
        found[POSITIVES] = "sentence2" if "sentence2" in present else None
    taken = {name: present[column] for name, column in found.items() if column}
    numbered = sorted(name for name in present if name.startswith("negative_") and name[9:].isdecimal())
    used = {*filter(None, found.values()), *numbered}
    rest = {name: value for name, value in record.items() if name not in used}
    row = to_row(file, line, rest | ({"query": taken["query"]} if "query" in taken else {}), use_aliases=use_aliases)

    # A reranker reads a document as the reply to its query, and an embedding as a text of its own.
    role, messages = "user" if task == "embedding" else "assistant", row.messages
    positives = _documents(taken.get(POSITIVES), found[POSITIVES], role)
    negatives = _documents(taken.get(NEGATIVES), found[NEGATIVES], role)
    negatives += [each for name in numbered for each in _documents(present[name], name, role)]
    if is_document(messages):
        messages = [messages[0] | {"role": "user"}]
    if task == "seq_cls":
        messages, positives = [*messages, *(message for each in positives for message in each)], []
    elif not positives and messages[-1]["role"] == "assistant":
        messages, positives = messages[:-1], [[messages[-1] | {"role": role}]]
    if _is_empty(messages) and not row.fields.keys() & MEDIA:
        raise BadRow("the text is empty")
    fields = {name: value for name, value in row.fields.items() if name != "label"}
    fields |= {name: value for name, value in ((POSITIVES, positives), (NEGATIVES, negatives)) if value}
    if "label" in taken and (label := _label(taken["label"])) is not None:
        fields["label"] = label
    columns = {name: value for name, value in record.items() if name != "messages"}
    return replace(row, columns=columns, messages=messages, fields=fields, consumed=(*row.consumed, *sorted(used)))


def typed_row(record: dict[str, Any], task: str, system: str | None) -> Row:
    """A row from a request or the keyboard."""
    row = task_row("the input", 1, record, task, use_aliases=False)
    return replace(row, messages=with_system(row.messages, system))


def _documents(value: object, column: str | None, role: str) -> list[list[Message]]:
    """From a text, a conversation, or a list of either."""
    parsed = structured(value)
    is_list = isinstance(parsed, list) and all(isinstance(item, str | list | dict) for item in parsed)
    items = parsed if is_list else [] if value in (None, "") else [value]
    if items and isinstance(items[0], dict):
        items = [items]
    return [
        to_messages(item, str(column), {})
        if isinstance(item, list)
        else [{"role": role, "content": text_of(item, f"`{column}`")}]
        for item in items
    ]


def _is_empty(messages: list[Message]) -> bool:
    return not "".join(message["content"] for message in messages if message["role"] != "system").strip()


def with_document(row: Row, side: str, index: int, after_query: bool) -> Row:
    """One document as a row of its own, with its media. With `after_query`, it follows the query and its media."""
    messages, prefix = row.fields[side][index], side.removesuffix("messages")
    fields = {name: value for name, value in row.fields.items() if name == "chat_template_kwargs"}
    for kind in ("images", "videos"):
        own = row.fields.get(prefix + kind, [])[index : index + 1]
        items = [item for each in own for item in (each if isinstance(each, list) else [each])]
        if items := (row.fields.get(kind, []) if after_query else []) + items:
            fields[kind] = items
    if after_query and "audios" in row.fields:
        fields["audios"] = row.fields["audios"]
    if _is_empty(messages) and not row.fields.keys() & {f"{prefix}images", f"{prefix}videos"}:
        raise BadRow("a document is empty")
    return replace(row, messages=[*row.messages, *messages] if after_query else messages, fields=fields)


def _label(value: object) -> Label | None:
    """A spreadsheet saves every label as text, so a text that spells a number is that number."""
    value = structured(value)
    if isinstance(value, list):
        return [label for item in value if (label := _single(item)) is not None]
    return _single(value)


def _single(value: object) -> float | str | None:
    if isinstance(value, ClassLabel):
        return value
    if isinstance(value, str):
        text = unicodedata.normalize("NFKC", value).strip()
        if not NUMBER.fullmatch(text) and text.lower() not in BOOLEAN_NAMES:
            return None if text in ("", "NaN", "nan") else text
        value = float(BOOLEAN_NAMES.get(text.lower(), text))
    if not isinstance(value, int | float) or not abs(value) < 1e30:
        raise BadRow("the label is not a name, a finite number or a list of those")
    return float(value)
