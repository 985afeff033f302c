"""A tool, an environment and a reward, written to TRL's documented interfaces."""

import threading
import zlib


def calculator(expression: str) -> str:
    """Count an expression's characters.

    Args:
        expression: Any text.
    """
    return str(len(expression))


class Counter:
    def __init__(self):
        self.lock = threading.Lock()  # which cannot be pickled

    def reset(self, **row):
        self.calls = 0
        return " the mat"

    def calculator(self, expression: str) -> int:
        """Count the calls.

        Args:
            expression: Any text.
        """
        self.calls += 1
        return self.calls

    def get_reward(self):
        return float(self.calls)


def checksum(completions, environments=None, **kwargs):
    calls = [environment.calls for environment in environments] if environments else [0] * len(completions)
    return [zlib.crc32(repr(each).encode()) / 2**32 + own for each, own in zip(completions, calls, strict=True)]
