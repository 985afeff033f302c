"""A source's records as rows: renamed, preprocessed, recognised and checked, then kept in a file."""

import pickle
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from swiftrl.console import printable
from swiftrl.data.cache import digest, file_digest, stored
from swiftrl.data.columns import ALIASES, renamed, tidied
from swiftrl.data.formats import response_of, to_row
from swiftrl.data.readers.text import Entry, check_surrogates, parse_record
from swiftrl.data.rows import MEDIA, BadRow, Message, Row, for_method, is_document, with_system
from swiftrl.data.skipped import Skip, Skipped
from swiftrl.data.sources import Part, Source, metric_safe
from swiftrl.data.task_rows import task_row
from swiftrl.data.work import in_chunks, length_of
from swiftrl.errors import located
from swiftrl.options.options import Options

# The flags that affect how a record is converted, and so are part of the cache key.
SETTINGS = """
    data_method columns disable_auto_column_mapping dataset_encoding system model_name model_author
    predict_with_generate orm_model
"""
# In ms-swift's spelling and LLaMA-Factory's, with the flag that fills each.
PLACEHOLDERS = {
    "{{NAME}}": "model_name", "{{name}}": "model_name", "{{AUTHOR}}": "model_author", "{{author}}": "model_author",
}  # fmt: skip
SURROGATE = re.compile(r"\\u[dD]")
SEVERAL_ANSWERS = "several answers"


@dataclass
class RowStats:
    """Statistics of the rows that were read, so that the rows need not stay in memory."""

    kept: int = 0
    read: Counter[str] = field(default_factory=Counter)  # records, by file
    formats: Counter[str] = field(default_factory=Counter)
    columns: set[str] = field(default_factory=set)  # what rewards can ask for
    unused: set[str] = field(default_factory=set)  # the columns that no message was made from
    traits: dict[str, str] = field(default_factory=dict)  # where each trait ("chat", "images" ...) first occurs
    skips: list[Skip] = field(default_factory=list)

    def first_with(self, *traits: str) -> str | None:
        return next((self.traits[trait] for trait in traits if trait in self.traits), None)

    def add(self, other: "RowStats") -> None:
        self.kept += other.kept
        self.read += other.read
        self.formats += other.formats
        self.columns |= other.columns
        self.unused |= other.unused
        self.traits = other.traits | self.traits
        self.skips += other.skips


@dataclass(frozen=True)
class RowFile:
    source: Source
    path: Path
    stats: RowStats
    digest: str  # of the rows, if they are cached

    def __iter__(self) -> Iterator[Row]:
        with self.path.open("rb") as stream:
            while stream.peek(1):
                yield from pickle.load(stream)


def read_source(source: Source, options: Options, skipped: Skipped, limit: int | None) -> RowFile:
    """Read at most `limit` records."""

    def write(stream: BinaryIO) -> RowStats:
        total = RowStats()
        for part in source.parts:
            entries = islice(part.entries(), limit and limit - total.read.total())
            job = partial(_pickled, source, part, options)
            title = printable(f"Reading {Path(part.label).name}")
            for data, stats in in_chunks(job, entries, length_of, options.dataset_num_proc, title):
                skipped.add(stats.skips)  # so that --strict true stops at once
                stream.write(data)
                total.add(stats)
        return total

    definitions = [*options.custom_dataset_info, f"{options.dataset_dir}/dataset_info.json"]
    key = (
        source.spec.rpartition("#")[0] or source.spec, limit, [(part.label, part.version) for part in source.parts],
        [getattr(options, name) for name in SETTINGS.split()], digest(Path(file).expanduser() for file in definitions),
    )  # fmt: skip
    # A plugin's rows may depend on any module or file that it reads, so they are always made anew.
    if source.is_from_plugin:
        file = stored(None, write, reuse=False)
        file = replace(file, digest=file_digest(file.path)) if options.load_from_cache_file else file
    else:
        file = stored(key, write, options.load_from_cache_file)
    stats = file.summary
    skipped.add(stats.skips)
    skipped.rows_read |= stats.read
    return RowFile(source, file.path, stats, file.digest)


def stream_source(source: Source, options: Options, skipped: Skipped) -> Iterator[Row]:
    entries = ((part, entry) for part in source.parts for entry in part.entries())
    for part, entry in islice(entries, options.max_samples):
        rows, stats = _convert(source, part, options, [entry])
        skipped.add(stats.skips)
        yield from rows


def _pickled(source: Source, part: Part, options: Options, entries: list[Entry]) -> tuple[bytes, RowStats]:
    rows, stats = _convert(source, part, options, entries)
    return pickle.dumps(rows), stats


def _convert(source: Source, part: Part, options: Options, entries: list[Entry]) -> tuple[list[Row], RowStats]:
    rows, stats = [], RowStats(read=Counter({part.label: len(entries)}))
    for line, entry in entries:
        try:
            rows += [_postprocess(row, source, options, stats) for row in _rows(part, line, entry, options)]
        except BadRow as problem:
            stats.skips.append(Skip.of(part.label, line, problem))
    stats.kept = len(rows)
    return rows, stats


def _rows(part: Part, line: int, entry: dict[str, Any] | str | BadRow, options: Options) -> list[Row]:
    if isinstance(entry, BadRow):
        raise entry
    written = tidied(parse_record(entry) if isinstance(entry, str) else entry)
    records = [renamed(written, options.columns) if options.columns else written]
    if part.preprocess:
        try:
            result = part.preprocess(dict(records[0]))
            records = [] if result is None else [tidied(r) for r in (result if isinstance(result, list) else [result])]
        except BadRow:
            raise
        except Exception as error:
            raise BadRow(f"its preprocessor raised {' '.join(located(error).split())}") from None
    method, use_aliases = options.data_method, not options.disable_auto_column_mapping
    rows = []
    for record in records:
        if options.has_task:
            row = task_row(part.label, line, record, method, use_aliases)
        else:
            row = for_method(to_row(part.label, line, record, options.row_kind == "prompts", use_aliases), method)
        if method == "infer":
            row = replace(row, columns={"labels": response_of(record, use_aliases)} | row.columns)
            if options.orm_model:  # ms-swift gives it the data's response as the ground truth
                row = replace(row, columns={"solution": row.columns["labels"]} | row.columns)
        # A column that was renamed still reaches the rewards under its old name.
        old = {name: value for name, value in written.items() if name not in record and name != "messages"}
        rows.append(replace(row, columns=old | row.columns, consumed=(*row.consumed, *old)) if old else row)
    texts = [entry] if isinstance(entry, str) else [value for value in entry.values() if isinstance(value, str)]
    if any(SURROGATE.search(text) for text in texts):
        check_surrogates([(row.messages, row.rejected, row.fields, row.columns) for row in rows])
    return rows


def _postprocess(row: Row, source: Source, options: Options, stats: RowStats) -> Row:
    def filled_in(messages: list[Message]) -> list[Message]:
        for mark, flag in PLACEHOLDERS.items():
            if any(mark in message["content"] for message in messages):
                traits.append(mark)
                names = getattr(options, flag)
                name = names[0 if row.columns.get("tag") == "zh" else -1] if names else mark
                messages = [message | {"content": message["content"].replace(mark, name)} for message in messages]
        return with_system(messages, options.system)

    traits = [] if is_document(row.messages) else ["chat"]
    traits += [name for name in MEDIA if name in row.fields]
    tagged = [message["content"] for message in row.messages if "<" in message["content"]]
    for name, tag in (("images", "<image>"), ("videos", "<video>"), ("audios", "<audio>")):
        if sum(text.count(tag) for text in tagged) > len(row.fields.get(name, ())):
            traits.append(tag)
    answers = (row.columns.get(name) for name in ("response", *ALIASES["response"]))
    if any(isinstance(given, list) and given[1:] and str(given[0]) == row.messages[-1]["content"] for given in answers):
        traits.append(SEVERAL_ANSWERS)
    messages, rejected = filled_in(row.messages), row.rejected and filled_in(row.rejected)
    for trait in traits:
        stats.traits.setdefault(trait, f"{row.file}:{row.line}")
    stats.formats[row.format] += 1
    stats.columns.update(row.columns, row.fields)
    unused = {name: value for name, value in row.columns.items() if name not in row.consumed}
    stats.unused.update(unused)
    row = replace(row, messages=messages, rejected=rejected, dataset=source.name, channel=_channel(row, source))
    if options.row_kind == "prompts" or options.predict_with_generate:
        return row
    return replace(row, columns=unused, consumed=())  # no reward will ask for the rest


def _channel(row: Row, source: Source) -> str:
    named = (row.columns.get(name) for name in ("channel", "data_source"))
    return next((metric_safe(str(value)) for value in named if value not in (None, "")), "") or source.label
