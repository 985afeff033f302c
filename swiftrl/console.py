"""What swiftrl prints. Only the first rank speaks, and lines go above the progress bar."""

import os
import sys
from typing import TextIO


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str, stream: TextIO | None = None) -> None:
    from tqdm import tqdm  # slow to import, and --help never needs it

    if is_first_rank():
        stream = stream or sys.stdout
        tqdm.write(text, file=stream)
        stream.flush()


def notice(text: str) -> None:
    say(f"note: {text}", sys.stderr)


def quoted(text: str, limit: int = 100) -> str:
    """Text from data or a model as one line, with its control characters escaped."""
    return repr(text if len(text) <= limit else text[:limit] + "...")
