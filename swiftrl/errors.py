"""Mistakes that the user can fix. The command line prints them without a traceback and exits with code 2."""

import difflib
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from swiftrl.redact import redacted

OURS = os.path.dirname(__file__) + os.sep


class UserError(Exception):
    """The message names the cause, then the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the nearest known word. Empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Return an error's type and first line, redacted and short enough to quote."""
    lines = redacted(str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def located(error: BaseException) -> str:
    """Describe an error from a user's plugin, with the deepest line of their own code in its traceback."""
    libraries = (OURS, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    if not frames:
        return first_line(error)
    return f"{first_line(error)}\n  at {frames[-1].filename}:{frames[-1].lineno}: {redacted(frames[-1].line or '')}"


@contextmanager
def plugin_code(subject: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{subject} raised {located(error)}\nFix the plugin.") from None


class Stopped(Exception):
    """A run ends early but cleanly. The message says why, and how to resume.

    It may quote a completion or a command, so it is shown without redaction.
    """

    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code
