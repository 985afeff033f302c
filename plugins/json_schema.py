"""`json_schema`: 1 for JSON that its schema accepts, 0.2 for other JSON, and 0 for anything else.

The schema is the row's `schema` column, or else the file that JSON_SCHEMA names. The JSON is the whole completion after
any `</think>`, bare or in one fenced block. It needs the package jsonschema.
"""

import json
import os
import re
from pathlib import Path
from typing import NoReturn

from jsonschema import Draft202012Validator, validators
from jsonschema.protocols import Validator
from referencing import Registry

from swiftrl.rewards import ORM, orms

FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
WELL_FORMED = 0.2  # so that there is something to learn from before any completion is valid


class JsonSchema(ORM):
    def __init__(self) -> None:
        file = os.environ.get("JSON_SCHEMA")
        self.common = validator(json.loads(Path(file).read_bytes())) if file else None

    def __call__(self, completions: list[str], schema: list[object] | None = None) -> list[float | None]:
        if not (schema or self.common):
            raise ValueError("there is no schema: add a `schema` column, or set JSON_SCHEMA to a file")
        checks = [self.common if own is None else validator(own) for own in schema or [None] * len(completions)]
        return [score(text, check) if check else None for text, check in zip(completions, checks, strict=True)]


def validator(schema: object) -> Validator:
    parsed = json.loads(schema) if isinstance(schema, str) else schema
    kind = validators.validator_for(parsed, default=Draft202012Validator)
    kind.check_schema(parsed)
    return kind(parsed, registry=Registry())  # an empty registry, so that no `$ref` is fetched


def score(completion: str, check: Validator) -> float:
    def refuse(word: str) -> NoReturn:
        raise ValueError(f"{word} is not JSON")

    text = completion.rpartition("</think>")[2].strip()
    try:
        value = json.loads(fenced[1] if (fenced := FENCED.fullmatch(text)) else text, parse_constant=refuse)
        return 1.0 if check.is_valid(value) else WELL_FORMED
    except (ValueError, RecursionError, OverflowError):
        return 0.0


orms["json_schema"] = JsonSchema
