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

MOST_CHARACTERS = 64 * 2**20  # in one row: some 16 million tokens
MOST_DEPTH = 100
BLOCK = 2**20
TOO_LARGE = f"the row is over {MOST_CHARACTERS // 2**20} MiB"
TOO_DEEP = f"the row is nested over {MOST_DEPTH} levels deep"
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")

# A line number, with a record, a line of JSON that is yet to be parsed, or the reason why there is neither.
Entry = tuple[int, dict[str, Any] | str | BadRow]


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    from fsspec.implementations.local import LocalFileSystem

    with LocalFileSystem().open(str(path), "rb", compression="infer") as binary:
        marked = json.detect_encoding(binary.peek(4)[:4])
        # --dataset_encoding is for all files of a run, so one that marks its own keeps it.
        encoding = encoding if encoding and marked == "utf-8" else marked
        try:
            yield io.TextIOWrapper(binary, encoding=encoding)
        except UnicodeError:
            raise UserError(
                f"{path} is not {encoding} text. Name its encoding with --dataset_encoding, such as gb18030 or cp1252. "
                "The name of a compressed file must end in .gz, .bz2, .xz or .zst."
            ) from None


def lines(stream: TextIO) -> Iterator[tuple[int, str | BadRow]]:
    """The lines that are not blank. One that is too large is passed over without being held."""
    for number, line in enumerate(iter(lambda: stream.readline(MOST_CHARACTERS + 1), ""), 1):
        if len(line) > MOST_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = stream.readline(BLOCK)
            yield number, BadRow(TOO_LARGE)
        elif line.strip("\ufeff \t\n\x1a"):
            yield number, line.removesuffix("\n").removeprefix("\ufeff")  # joined files have marks inside


def read_txt(path: Path, encoding: str | None) -> Iterator[Entry]:
    with open_text(path, encoding) as stream:
        yield from ((number, {"text": line} if isinstance(line, str) else line) for number, line in lines(stream))


def read_json(path: Path, encoding: str | None) -> Iterator[Entry]:
    """JSONL, a JSON array, or objects that span lines: the content decides, not the name."""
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
    """Rows that share a line are numbered on from it, so in a file of one line each has its index."""
    decoder, text, place, line, in_array, number = json.JSONDecoder(strict=False), "", 0, 1, False, 0
    while True:
        start = BETWEEN_VALUES.match(text, place).end()  # type: ignore[union-attr]
        line, place = line + text.count("\n", place, start), start
        if text.startswith("]" if in_array else "[", place):
            in_array, place = not in_array, place + 1
            continue
        try:
            end = decoder.raw_decode(text, place)[1]
        except RecursionError:
            raise UserError(f"{path}:{line}: {TOO_DEEP}. Remove that row.") from None
        except ValueError as error:
            # The value may only be cut off by the block's end. Blocks double, so the time stays linear.
            more = stream.read(max(BLOCK, len(text) - place)) if len(text) - place <= MOST_CHARACTERS else ""
            if more:
                text, place = text[place:] + more, 0
                continue
            if place == len(text) and not in_array:
                return
            line += text.count("\n", place, getattr(error, "pos", place))
            problem = f"not valid JSON, or {TOO_LARGE}" if len(text) - place > MOST_CHARACTERS else "not valid JSON"
            raise UserError(
                f"{path}:{line}: {problem} ({getattr(error, 'msg', error)}). Mend the file there."
            ) from None
        number = max(line, number + 1)
        yield number, text[place:end]
        line, place = line + text.count("\n", place, end), end


def parse_record(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text.rstrip(", \t"), strict=False)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except ValueError:
        raise BadRow("the line is not valid JSON") from None
    if len(text) > BLOCK or text.count("[") + text.count("{") > MOST_DEPTH:
        _check_depth(value)
    if not isinstance(value, dict):
        raise BadRow("the row is not a JSON object")
    return value


def check_surrogates(value: Any) -> None:
    """JSON can spell half of a character, which tokenizers refuse."""
    try:
        json.dumps(value, ensure_ascii=False, default=str, skipkeys=True).encode()
    except UnicodeEncodeError:
        raise BadRow("the text holds half of a \\u surrogate pair") from None


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MOST_DEPTH):
        groups = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    if level:
        raise BadRow(TOO_DEEP)
