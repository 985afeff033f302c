"""Keeping tokens and keys out of error messages, notices and stored settings. Stored rows are not redacted."""

import json
import os
import re
from typing import Any

MASK = "REDACTED"  # a plain word, to a shell and to YAML
NAME = r"(?:token|api[_-]?key|access[_-]key|secret(?:[_-]key)?|password)"
IS_SECRET = re.compile(f"{NAME}$", re.IGNORECASE)
# `--hub_token X`, `api_key=X` or `"api_key": "X"`. A value in angle brackets is a special token, not a secret.
SETTING = re.compile(
    rf"""((?:--[\w-]*{NAME}\s+|{NAME}["']?[ \t]*[:=][ \t]*)["']?)(?!null\b|<)[^\s"',}}]+""", re.IGNORECASE
)
URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^/\s]+@")
SHORTEST = 8  # a shorter value may well be an ordinary word too


def redacted(text: str) -> str:
    """Mask URL passwords and the environment's secrets. Secrets from flags and config files are put there too."""
    for name, value in os.environ.items():
        if len(value) >= SHORTEST and _is_secret(name, value):
            text = text.replace(value, MASK).replace(json.dumps(value)[1:-1], MASK)
    return URL_PASSWORD.sub(rf"\1{MASK}@", text)


def redacted_settings(text: str) -> str:
    """Mask the secrets in a command line or a config file."""
    return redacted(SETTING.sub(rf"\1{MASK}", text))


def redacted_flag(name: str, value: Any) -> Any:
    """Mask secrets in a flag's JSON object or URL. Other values, such as prompts and paths, must read back intact."""
    if isinstance(value, list):
        return [redacted_flag(name, item) for item in value]
    if isinstance(value, dict) or name.endswith(("_url", "_server", "_kwargs", "deepspeed")):
        return _redacted_values(name, value)
    return value


def _redacted_values(name: str, value: object) -> object:
    if isinstance(value, dict):
        return {key: _redacted_values(str(key), item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted_values(name, item) for item in value]
    if isinstance(value, str):
        return MASK if _is_secret(name, value) else redacted_settings(value)
    return value


def _is_secret(name: str, value: str) -> bool:
    return bool(IS_SECRET.search(name)) and not value.startswith(("<", "["))
