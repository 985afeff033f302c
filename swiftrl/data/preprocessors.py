"""ms-swift's row preprocessors, which data set plugins subclass.

`preprocess(row)` returns a row, several rows, or None to drop it. What it returns is then read like any record.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from swiftrl.data.cells import structured
from swiftrl.data.columns import ALIASES, Columns, renamed
from swiftrl.data.formats import plain_messages
from swiftrl.data.messages import to_messages
from swiftrl.data.rows import with_system

if TYPE_CHECKING:
    from datasets import Dataset


Record = dict[str, Any]
Preprocessed = Record | list[Record] | None


def as_table(rows: Iterable[Record]) -> "Dataset":
    """Build a table that has every column of any of the rows."""
    import datasets

    datasets.disable_progress_bars()
    records = list(rows)
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: [record.get(name) for record in records] for name in names}
    return datasets.Dataset.from_dict(columns, on_mixed_types="use_json")


class RowPreprocessor:
    columns: Mapping[str, str] = {}
    aliased: tuple[str, ...] = ("images", "videos", "audios")  # columns that are filled in from their aliases
    dataset_sample: int | None = None
    random_state: int | None = 42

    def __init__(
        self,
        *,
        columns: Mapping[str, str] | None = None,
        dataset_sample: int | None = None,
        random_state: int | None = 42,
        **kwargs: object,
    ) -> None:
        self.columns, self.dataset_sample, self.random_state = dict(columns or {}), dataset_sample, random_state

    def __call__(self, dataset: "Record | Dataset", **kwargs: object) -> "Preprocessed | Dataset":
        """Preprocess one row, as swiftrl asks, or a whole table, as a plugin's own code may ask."""
        if isinstance(dataset, dict):
            return self.preprocess(self.with_names(dataset))
        table = self.prepared(dataset)
        results = (self.preprocess(dict(row)) or [] for row in table)
        return as_table(row for result in results for row in (result if isinstance(result, list) else [result]))

    @property
    def needs_table(self) -> bool:
        return bool(self.dataset_sample) or type(self).prepare_dataset is not RowPreprocessor.prepare_dataset

    def prepared(self, dataset: "Dataset") -> "Dataset":
        """Run the steps before `preprocess`: sampling, renaming and `prepare_dataset`."""
        if self.dataset_sample:
            import numpy

            order = numpy.random.default_rng(self.random_state).permutation(len(dataset))
            dataset = dataset.select(numpy.resize(order, self.dataset_sample))
        return self.prepare_dataset(as_table(map(self.with_names, dataset)))

    def with_names(self, row: Record) -> Record:
        row = renamed(row, self.columns)
        for name in self.aliased:
            if len(found := Columns(row).candidates(name)) == 1:
                row[name] = row[found[0]]
        return row

    def prepare_dataset(self, dataset: "Dataset") -> "Dataset":
        return dataset

    def preprocess(self, row: Record) -> Preprocessed:
        return row


class AutoPreprocessor(RowPreprocessor):
    """Only renames columns, since the format is detected afterwards in any case."""


class ResponsePreprocessor(RowPreprocessor):
    aliased = (*RowPreprocessor.aliased, "system", "query", "response")

    def preprocess(self, row: Record) -> Preprocessed:
        messages = plain_messages(row.pop("history", None), row.pop("query", None), row.pop("response", None), {})
        row["messages"] = messages and with_system(messages, row.pop("system", None) or None)
        return row


class AlpacaPreprocessor(ResponsePreprocessor):
    @classmethod
    def concat_inst_input(cls, instruction: str | None, input_: str | None) -> str:
        return "\n".join(filter(None, [instruction, input_]))

    def preprocess(self, row: Record) -> Preprocessed:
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

    def preprocess(self, row: Record) -> Preprocessed:
        turns = self.repair_messages(row["messages"][self.inner_key] if self.inner_key else row["messages"])
        if not turns:
            return None
        media: dict[str, list[Any]] = {}
        messages = to_messages([self.retagged(turn) for turn in turns], "messages", media)
        row = {name: value for name, value in row.items() if name not in ALIASES["messages"]}
        return row | media | {"messages": with_system(messages, row.pop("system", None) or None)}

    def retagged(self, turn: object) -> object:
        if not isinstance(turn, dict):
            return turn
        turn = renamed(turn, self.keys | self.roles)  # a round has its roles as keys
        return turn | {key: self.roles.get(str(turn[key]), turn[key]) for key in ("role", "from") if key in turn}
