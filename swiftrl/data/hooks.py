"""The hooks of ms-swift's data set plugins that take a whole table, not a row."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from swiftrl.data import hub
from swiftrl.data.preprocessors import RowPreprocessor, as_table
from swiftrl.data.readers.text import Entry, parse_record
from swiftrl.data.rows import BadRow
from swiftrl.data.sources import Part, Source
from swiftrl.errors import UserError, plugin_code, require
from swiftrl.options.options import Options


def with_table_hooks(source: Source, options: Options) -> Source:
    """The files that share such a hook become one part, whose rows are numbered as the hook returns them."""
    parts: list[Part] = []
    for preprocess, group in groupby(source.parts, lambda part: part.preprocess):
        own = list(group)
        if isinstance(preprocess, RowPreprocessor):
            require(
                not hasattr(preprocess, "batched_preprocess"),
                f"{type(preprocess).__name__} has `batched_preprocess`, which is not called. Move it to `preprocess`.",
            )
        if _takes_table(preprocess):
            settings = {"num_proc": options.dataset_num_proc, "strict": bool(options.strict)}
            hook = partial(preprocess, load_from_cache_file=False, enable_auto_mapping=True, **settings)
            own = [Part(source.name, partial(_through, hook, own), None, None)]
        elif isinstance(preprocess, RowPreprocessor) and preprocess.needs_table:
            own = [Part(source.name, partial(_through, preprocess.prepared, own), preprocess.preprocess, None)]
        parts += own
    return replace(source, parts=parts)


def _takes_table(preprocess: Any) -> bool:
    """ms-swift passes a table and settings such as `num_proc`, so a function of one parameter is for rows."""
    if preprocess is None or type(preprocess).__call__ is RowPreprocessor.__call__:
        return False
    first, *others = inspect.signature(preprocess).parameters.values()
    return first.name not in ("row", "example", "record", "sample") and any(
        other.name == "num_proc" or other.kind is other.VAR_KEYWORD for other in others
    )


def _through(hook: Any, parts: list[Part]) -> Iterator[Entry]:
    records = [_record(part, *entry) for part in parts for entry in part.entries()]
    with plugin_code("a data set's preprocessor"):
        yield from hub.entries(hook(as_table(records)))


def _record(part: Part, line: int, entry: Any) -> dict[str, Any]:
    try:
        if isinstance(entry, BadRow):
            raise entry
        return parse_record(entry) if isinstance(entry, str) else dict(entry)
    except BadRow as problem:
        raise UserError(f"{part.label}:{line}: {problem}. Mend it: the plugin takes the whole table.") from None
