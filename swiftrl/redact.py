"""Keeping tokens and keys out of what is printed and written. They are known by their names."""

import json
import os
import re
from typing import Any

MASK = "REDACTED"  # a plain word, to a shell and to YAML
NAME = r"(?:token|api[_-]?key|access[_-]key|secret(?:[_-]key)?|password)"
IS_SECRET = re.compile(f"{NAME}$", re.IGNORECASE)
# `--hub_token X`, `api_key=X` or `"api_key": "X"`. A value in angle brackets is a tokenizer's.
SETTING = re.compile(
    rf"""((?:--[\w-]*{NAME}\s+|{NAME}["']?[ \t]*[:=][ \t]*)["']?)(?!null\b|<)[^\s"',}}]+""", re.IGNORECASE
)
SHORTEST = 8  # a shorter value may well be an ordinary word too


def redacted(text: str) -> str:
    """Without the values of the environment's secrets, where those of flags and config files are put too."""
    for name, value in os.environ.items():
        if len(value) >= SHORTEST and _is_secret(name, value):
            text = text.replace(value, MASK).replace(json.dumps(value)[1:-1], MASK)
    return text


def redacted_settings(text: str) -> str:
    """For a command line or a config file."""
    return redacted(SETTING.sub(rf"\1{MASK}", text))


def redacted_values(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: redacted_values(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted_values(item, name) for item in value]
    if isinstance(value, str):
        return MASK if _is_secret(name, value) else redacted(value)
    return value


def _is_secret(name: str, value: str) -> bool:
    return bool(IS_SECRET.search(name)) and not value.startswith(("<", "["))
