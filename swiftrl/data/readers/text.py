"""Opening text files, and reading the JSON and plain ones."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from swiftrl.data.rows import BadRow
from swiftrl.errors import UserError

MAX_CHARACTERS = 64 * 2**20  # in one row: some 16 million tokens
MAX_DEPTH = 100
BLOCK = 2**20
TOO_LARGE = f"the row is over {MAX_CHARACTERS // 2**20} MiB"
TOO_DEEP = f"the row is nested over {MAX_DEPTH} levels deep"
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")

# A line number, with a record, a line of JSON that is yet to be parsed, or the reason why there is neither.
Entry = tuple[int, dict[str, Any] | str | BadRow]


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    from fsspec.implementations.local import LocalFileSystem

    with LocalFileSystem().open(str(path), "rb", compression="infer") as binary:
        marked = json.detect_encoding(binary.peek(4)[:4])
        # --dataset_encoding applies to all files of a run, so a file with a byte order mark overrides it.
        encoding = encoding if encoding and marked == "utf-8" else marked
        try:
            yield io.TextIOWrapper(binary, encoding=encoding)
        except UnicodeError:
            raise UserError(
                f"{path} is not {encoding} text. Name its encoding with --dataset_encoding, such as gb18030 or cp1252. "
                "The name of a compressed file must end in .gz, .bz2, .xz or .zst."
            ) from None


def lines(stream: TextIO) -> Iterator[tuple[int, str | BadRow]]:
    """Yield the non-blank lines with their numbers. A line that is too large is skipped, and never held whole."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = stream.readline(BLOCK)
            yield number, BadRow(TOO_LARGE)
        elif line.strip("\ufeff \t\n\x1a"):
            yield number, line.removesuffix("\n").removeprefix("\ufeff")  # joined files have BOMs inside


def read_txt(path: Path, encoding: str | None) -> Iterator[Entry]:
    with open_text(path, encoding) as stream:
        yield from ((number, {"text": line} if isinstance(line, str) else line) for number, line in lines(stream))


def read_json(path: Path, encoding: str | None) -> Iterator[Entry]:
    """Read JSONL, a JSON array, or objects that span lines. The content decides which, not the file's name."""
    with open_text(path, encoding) as stream:
        head = stream.read(BLOCK).lstrip()
    with open_text(path, encoding) as stream:
        yield from _values(stream, path) if _spans_lines(head) else lines(stream)


def _spans_lines(head: str) -> bool:
    # In JSONL most lines are objects, even if the first is broken.
    first, *others = [line for line in head.split("\n", 20)[:20] if line.strip()] or [""]
    if head.startswith("["):
        return not (others and first.rstrip().endswith("]") and others[0].startswith(("[", "{")))
    return head.startswith("{") and not first.rstrip().endswith("}") and bool(others) and not others[0].startswith("{")


def _values(stream: TextIO, path: Path) -> Iterator[Entry]:
    """Yield each JSON value with its line number. Values that share a line are numbered on from that line."""
    decoder = json.JSONDecoder(strict=False)
    text, position, in_array = "", 0, False
    line, number = 1, 0
    while True:
        start = BETWEEN_VALUES.match(text, position).end()  # type: ignore[union-attr]
        line, position = line + text.count("\n", position, start), start
        if text.startswith("]" if in_array else "[", position):
            in_array, position = not in_array, position + 1
            continue
        try:
            end = decoder.raw_decode(text, position)[1]
        except RecursionError:
            raise UserError(f"{path}:{line}: {TOO_DEEP}. Remove that row.") from None
        except ValueError as error:
            # The value may only be cut off by the block's end. Blocks double, so the time stays linear.
            more = stream.read(max(BLOCK, len(text) - position)) if len(text) - position <= MAX_CHARACTERS else ""
            if more:
                text, position = text[position:] + more, 0
                continue
            if position == len(text) and not in_array:
                return
            line += text.count("\n", position, getattr(error, "pos", position))
            problem = f"not valid JSON, or {TOO_LARGE}" if len(text) - position > MAX_CHARACTERS else "not valid JSON"
            raise UserError(f"{path}:{line}: {problem} ({getattr(error, 'msg', error)}). Fix the file there.") from None
        number = max(line, number + 1)
        yield number, text[position:end]
        line, position = line + text.count("\n", position, end), end


def parse_record(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text.rstrip(", \t"), strict=False)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except ValueError:
        raise BadRow("the line is not valid JSON") from None
    if len(text) > BLOCK or text.count("[") + text.count("{") > MAX_DEPTH:
        _check_depth(value)
    if not isinstance(value, dict):
        raise BadRow("the row is not a JSON object")
    return value


def check_surrogates(value: object) -> None:
    """Refuse a lone surrogate, which JSON can encode and tokenizers reject."""
    try:
        json.dumps(value, ensure_ascii=False, default=str, skipkeys=True).encode()
    except UnicodeEncodeError:
        raise BadRow("the text holds half of a \\u surrogate pair") from None


def _check_depth(value: object) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        groups = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    if level:
        raise BadRow(TOO_DEEP)
