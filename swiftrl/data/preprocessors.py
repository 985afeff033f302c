"""ms-swift's row preprocessors, which data set plugins subclass.

`preprocess(row)` returns a row, several rows, or None to drop it. What it returns is then read like any record.
"""

from collections.abc import Callable, Mapping
from typing import Any

from swiftrl.data.columns import ALIASES, Columns, renamed
from swiftrl.data.formats import plain_messages
from swiftrl.data.messages import structured, to_messages
from swiftrl.data.rows import with_system

Record = dict[str, Any]


class RowPreprocessor:
    columns: Mapping[str, str] = {}
    aliased: tuple[str, ...] = ("images", "videos", "audios")  # the names that `preprocess` finds their aliases under

    def __init__(self, *, columns: Mapping[str, str] | None = None, **kwargs: Any) -> None:
        self.columns = columns or {}

    def __call__(self, row: Record) -> Any:
        row = renamed(row, self.columns)
        for name in self.aliased:
            if len(found := Columns(row).candidates(name)) == 1:
                row[name] = row[found[0]]
        return self.preprocess(row)

    def preprocess(self, row: Record) -> Any:
        return row


class AutoPreprocessor(RowPreprocessor):
    """It only renames: the format is recognised afterwards in any case."""


class ResponsePreprocessor(RowPreprocessor):
    aliased = (*RowPreprocessor.aliased, "system", "query", "response")

    def preprocess(self, row: Record) -> Any:
        messages = plain_messages(row.pop("history", None), row.pop("query", None), row.pop("response", None), {})
        row["messages"] = messages and with_system(messages, row.pop("system", None) or None)
        return row


class AlpacaPreprocessor(ResponsePreprocessor):
    @classmethod
    def concat_inst_input(cls, instruction: str | None, input_: str | None) -> str:
        return "\n".join(filter(None, [instruction, input_]))

    def preprocess(self, row: Record) -> Any:
        if "instruction" in row or "input" in row:
            row["query"] = self.concat_inst_input(row.pop("instruction", None), row.pop("input", None))
        if row.get("output") is not None:
            row["response"] = row.pop("output")
        return super().preprocess(row)


class MessagesPreprocessor(RowPreprocessor):
    aliased = (*RowPreprocessor.aliased, "system", "messages")

    def __init__(
        self,
        *,
        role_key: str | None = None,
        content_key: str | None = None,
        inner_key: str | None = None,
        repair_messages: Callable[[Any], Any] = structured,
        **kwargs: Any,
    ) -> None:
        """`user_role="asker"` and the like give the data's own names for the roles."""
        super().__init__(**kwargs)
        self.keys = {old: new for old, new in ((role_key, "role"), (content_key, "content")) if old}
        self.roles = {name: key.removesuffix("_role") for key, name in kwargs.items() if key.endswith("_role") and name}
        self.inner_key, self.repair_messages = inner_key, repair_messages

    def preprocess(self, row: Record) -> Any:
        turns = self.repair_messages(row["messages"][self.inner_key] if self.inner_key else row["messages"])
        if not turns:
            return None
        media: dict[str, list[Any]] = {}
        messages = to_messages([self.retagged(turn) for turn in turns], "messages", media)
        row = {name: value for name, value in row.items() if name not in ALIASES["messages"]}
        return row | media | {"messages": with_system(messages, row.pop("system", None) or None)}

    def retagged(self, turn: Any) -> Any:
        if not isinstance(turn, dict):
            return turn
        turn = renamed(turn, self.keys | self.roles)  # a round has its roles as keys
        return turn | {key: self.roles.get(str(turn[key]), turn[key]) for key in ("role", "from") if key in turn}
