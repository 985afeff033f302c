"""A record's columns under the names that swiftrl knows, whatever their letter case."""

import math
from collections.abc import Mapping
from typing import Any

from swiftrl.data.rows import BadRow

ALIASES = {
    "messages": ("conversations", "conversation"),
    "query": ("prompt", "input", "instruction", "question", "problem"),
    "response": (
        "answer", "output", "targets", "target", "answer_key", "answers", "solution", "text", "completion", "content",
    ),
    "system": ("system_prompt",),
    "chosen": ("response_chosen", "chosen_response", "chosen_messages"),
    "rejected_response": ("rejected", "response_rejected"),
    "label": ("kto_tag",),
    "images": ("image",),
    "videos": ("video",),
    "audios": ("audio",),
}  # fmt: skip
OTHERS = (
    "history", "rejected_messages", "rejected_images", "rejected_videos", "objects", "tools",
    "chat_template_kwargs", "context",
)  # fmt: skip
KNOWN = frozenset({*ALIASES, *OTHERS, *(alias for aliases in ALIASES.values() for alias in aliases)})


def tidied(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Strip spaces from column names, and lower-case the known ones. Others keep their case, since rewards use them."""
    columns = {}
    for key, value in record.items():
        name = str(key).strip()
        columns[name.lower() if name.lower() in KNOWN and name.lower() not in record else name] = value
    return columns


def renamed(columns: dict[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    lookup = {old.strip().lower(): new for old, new in new_names.items()}
    kept = {name: value for name, value in columns.items() if name.lower() not in lookup}
    return kept | {lookup[name.lower()]: value for name, value in columns.items() if name.lower() in lookup}


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


class Columns:
    """A record's columns, and which of them are consumed. Null columns count as absent, as does pandas' NaN."""

    def __init__(self, values: dict[str, Any], use_aliases: bool = True) -> None:
        self.values = {name: value for name, value in values.items() if not _is_null(value)}
        self.use_aliases = use_aliases
        self.taken = {name for name in values.keys() - self.values.keys() if name in KNOWN}

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def candidates(self, name: str) -> list[str]:
        if name in self.values:
            return [name]
        aliases = ALIASES.get(name, ()) if self.use_aliases or name == "messages" else ()
        found = [alias for alias in aliases if alias in self.values and alias not in self.taken]
        return [alias for alias in found if self.values[alias] != ""] or found[:1]

    def take(self, name: str) -> Any:
        found = self.candidates(name)
        if len(found) > 1 and any(self.values[other] != self.values[found[0]] for other in found):
            raise BadRow(
                f"`{'` and `'.join(found)}` could each be the {name}; "
                f"""say which with --columns '{{"{found[0]}": "{name}"}}'"""
            )
        self.taken.update(found)
        return self.values[found[0]] if found else None
