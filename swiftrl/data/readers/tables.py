"""CSV, TSV, Parquet and Arrow files."""

import csv
import io
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from swiftrl.data.readers.text import BLOCK, MAX_CHARACTERS, TOO_LARGE, Entry, open_text
from swiftrl.data.rows import BadRow, ClassLabel
from swiftrl.errors import UserError

if TYPE_CHECKING:
    import pyarrow

HEADER_SEARCH = 30  # rows
BATCH, BATCH_BYTES = 256, 2**23


def read_csv(path: Path, encoding: str | None, known: Collection[str]) -> Iterator[Entry]:
    """`known` are the column names, in lower case, by which the header and the delimiter are recognised."""
    csv.field_size_limit(MAX_CHARACTERS)
    with open_text(path, encoding) as stream:
        head = stream.read(BLOCK)
    delimiter, skip = _find_header(head, "\t,;|" if ".tsv" in path.name.lower() else ",;\t|", known)
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    # If the header has a space after each delimiter, such spaces are not part of the rows' text either.
    later_names = "".join(islice(io.StringIO(head), skip, skip + 1)).split(delimiter)[1:]
    dialect["skipinitialspace"] = bool(later_names) and all(name.startswith(" ") for name in later_names)
    if delimiter == "\t" and not _has_sound_quoting(path, encoding, dialect):
        dialect["quoting"] = csv.QUOTE_NONE  # most TSV is written without quoting, so its quotes are text
    with open_text(path, encoding) as stream:
        reader = csv.reader(islice(_lines(stream), skip, None), **dialect)
        line = skip + 1
        try:
            header = [name.strip().strip('"') for name in next(reader, [])]
            if twice := [name for name, count in Counter(map(str.lower, header)).items() if name and count > 1]:
                raise UserError(f"{path}:{line}: the header has the column `{twice[0]}` twice. Rename one.")
            line = skip + reader.line_num + 1
            for cells in reader:
                if any(cell.strip("\x1a \t") for cell in cells) and [cell.strip("\ufeff ") for cell in cells] != header:
                    yield line, _record(header, cells)
                line = skip + reader.line_num + 1
        except csv.Error as error:
            cause = TOO_LARGE if "field limit" in str(error) else f"a quote is not closed, or not doubled ({error})"
            raise UserError(f"{path}:{line}: {cause}. Fix that row.") from None


def _lines(stream: TextIO) -> Iterator[str]:
    for line in iter(lambda: stream.readline(MAX_CHARACTERS + 1), ""):
        if len(line) > MAX_CHARACTERS:
            raise csv.Error("over the field limit")
        yield line


def _find_header(head: str, delimiters: str, known: Collection[str]) -> tuple[str, int]:
    """Return the delimiter and the number of lines above the header: the first row with the most known names."""
    candidates = []
    for rank, delimiter in enumerate(delimiters):
        reader, above = csv.reader(io.StringIO(head), delimiter=delimiter), 0
        for cells in islice(reader, HEADER_SEARCH):
            names = {cell.strip().strip('"').lower() for cell in cells} - {""}
            # With no known name, a title is told from the header by having one cell.
            score = (len(names & {*known}), min(len(names), 2), -above, len(names), -rank)
            candidates.append((score, delimiter, above))
            above = reader.line_num
    return max(candidates)[1:] if candidates else (",", 0)


def _has_sound_quoting(path: Path, encoding: str | None, dialect: dict[str, Any]) -> bool:
    with open_text(path, encoding) as stream:
        try:
            for _ in csv.reader(_lines(stream), **dialect):
                pass
        except csv.Error:
            return False
    return True


def _record(header: list[str], cells: list[str]) -> dict[str, Any] | BadRow:
    width = max(index + 1 for index, name in enumerate(header) if name) if any(header) else 0
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        return BadRow("the row has more or fewer cells than the header; quote cells that hold the delimiter")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def read_parquet(path: Path) -> Iterator[Entry]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=BLOCK) as file:
        yield from numbered(_rows(_parquet_batches(file)), class_names(file.schema_arrow))


def _parquet_batches(file: "pyarrow.parquet.ParquetFile") -> Iterator["pyarrow.RecordBatch"]:
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        size = min(BATCH, 1 + BATCH_BYTES * group.num_rows // (1 + group.total_byte_size))
        yield from file.iter_batches(size, [index])


def read_arrow(path: Path) -> Iterator[Entry]:
    """Arrow's stream format, which `datasets` writes, or its file format, which is Feather."""
    import pyarrow

    with pyarrow.memory_map(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(file)
        yield from numbered(_rows(batches), class_names(reader.schema))


def _rows(batches: Iterable["pyarrow.RecordBatch"]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        size = min(BATCH, 1 + BATCH_BYTES * len(batch) // (1 + batch.nbytes))
        for start in range(0, len(batch), size):
            yield from batch.slice(start, size).to_pylist(maps_as_pydicts="lossy")


def class_names(schema: "pyarrow.Schema") -> dict[str, list[str]]:
    """Return the class names of each column that `datasets` stored as a ClassLabel."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    return {column: kind["names"] for column, kind in features.items() if "names" in kind and "_type" in kind}


def numbered(rows: Iterable[dict[str, Any]], classes: dict[str, list[str]]) -> Iterator[Entry]:
    for number, row in enumerate(map(_without_nulls, rows), 1):
        for column in classes.keys() & row.keys():
            names = classes[column]
            row[column] = ClassLabel(row[column], names[row[column]] if 0 <= row[column] < len(names) else "")
        yield number, row


def _without_nulls(value: Any) -> Any:
    """Drop null values at any depth. Arrow fills in the keys that an object lacks with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
