"""Parsing lists and objects that are stored as text, as in a CSV cell."""

import ast
import json
import re
from typing import Any

LONGEST_PRINTED = 2**20  # characters; Python's parser takes hundreds of bytes of memory for each
# A string or a closing bracket, with any gap before the next item; or what NumPy writes around an inner list.
PRINTED = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[}\])])(\s+(?=['"{\[]|array))?|array(?=\()|,\s+dtype=[^)]+"""
)


def structured(value: object) -> Any:
    """Parse a list or object written as JSON, or as Python or NumPy prints it. Return anything else unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _printed):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _printed(text: str) -> object:
    """Parse a printed value. NumPy prints no commas between items, and that is how `Dataset.to_csv` writes a list."""
    if len(text) > LONGEST_PRINTED:
        raise ValueError
    return ast.literal_eval(PRINTED.sub(lambda found: f"{found[1]}, " if found[2] else found[1] or "", text))
