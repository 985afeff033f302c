"""The hooks of ms-swift's data set plugins that take a whole table, not a row."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from swiftrl.data import hub
from swiftrl.data.catalog import Preprocess
from swiftrl.data.preprocessors import RowPreprocessor, as_table
from swiftrl.data.readers.text import Entry, parse_record
from swiftrl.data.rows import BadRow
from swiftrl.data.sources import Part, Source
from swiftrl.errors import UserError, plugin_code
from swiftrl.options.options import Options


def with_table_hooks(source: Source, options: Options) -> Source:
    """Run a source's table hooks. Files that share a hook become one part, numbered as the hook returns its rows."""
    parts: list[Part] = []
    for preprocess, group in groupby(source.parts, lambda part: part.preprocess):
        own = list(group)
        if isinstance(preprocess, RowPreprocessor) and hasattr(preprocess, "batched_preprocess"):
            name = type(preprocess).__name__
            raise UserError(f"{name} has `batched_preprocess`, which is not called. Move it to `preprocess`.")
        if preprocess is not None and _takes_table(preprocess):
            settings = {"num_proc": options.dataset_num_proc, "strict": bool(options.strict)}
            hook = partial(preprocess, load_from_cache_file=False, enable_auto_mapping=True, **settings)
            own = [Part(source.name, partial(_through, hook, own), None, None)]
        elif isinstance(preprocess, RowPreprocessor) and preprocess.needs_table:
            own = [Part(source.name, partial(_through, preprocess.prepared, own), preprocess.preprocess, None)]
        parts += own
    return replace(source, parts=parts)


def _takes_table(preprocess: Preprocess) -> bool:
    """Whether it takes `num_proc` or `**kwargs`, as ms-swift's table hooks do, and no first argument named as a row."""
    if type(preprocess).__call__ is RowPreprocessor.__call__:
        return False
    first, *others = inspect.signature(preprocess).parameters.values()
    takes_settings = any(other.name == "num_proc" or other.kind is other.VAR_KEYWORD for other in others)
    return takes_settings and first.name not in ("row", "example", "record", "sample")


def _through(hook: Callable[..., Any], parts: list[Part]) -> Iterator[Entry]:
    records = [_record(part, *entry) for part in parts for entry in part.entries()]
    with plugin_code("a data set's preprocessor"):
        yield from hub.entries(hook(as_table(records)))


def _record(part: Part, line: int, entry: dict[str, Any] | str | BadRow) -> dict[str, Any]:
    try:
        if isinstance(entry, BadRow):
            raise entry
        return parse_record(entry) if isinstance(entry, str) else dict(entry)
    except BadRow as problem:
        raise UserError(f"{part.label}:{line}: {problem}. Fix it: the plugin takes the whole table.") from None
