"""How a flag is declared, and how its text becomes a value."""

import copy
import dataclasses
import json
import math
import os
import re
import types
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swiftrl.console import notice
from swiftrl.errors import UserError, did_you_mean, first_line, require

# The default of a flag whose value follows from other flags; `resolve.py` replaces it.
DERIVED: Any = object()
Group = typing.TypeVar("Group")

BOOLEANS = dict.fromkeys(["true", "yes", "on", "t", "y", "1"], True)
BOOLEANS |= dict.fromkeys(["false", "no", "off", "f", "n", "0"], False)


@dataclass(frozen=True)
class Spec:
    help: str
    choices: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    synonyms: dict[str, str] = dataclasses.field(default_factory=dict)  # other spellings of values
    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None


def flag(default: Any, help: str, **limits: Any) -> Any:
    metadata = {"spec": Spec(help, **limits)}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@typing.dataclass_transform(frozen_default=True)
def flag_group(group: type[Group]) -> type[Group]:
    """Declare a dataclass of flags. Only Options is instantiated, and generating methods would slow --help."""
    return dataclass(init=False, repr=False, eq=False, frozen=True)(group)


def subset(title: str, groups: tuple[type, ...], only: str = "", without: str = "") -> type:
    """Make a flag group from some of the flags of other groups."""
    fields = {field.name: field for group in groups for field in dataclasses.fields(group)}
    names = [name for name in only.split() or fields if name not in without.split()]
    members = {name: copy.copy(fields[name]) for name in names}
    kinds = {name: fields[name].type for name in names}
    return flag_group(type("Subset", (), {"__doc__": title, "__annotations__": kinds, "is_subset": True, **members}))


@dataclass(frozen=True)
class Flag:
    name: str
    kind: type  # of the value, or of each item of a list
    is_list: bool
    optional: bool
    default: Any
    spec: Spec

    def convert(self, text: str) -> Any:
        if self.kind is bool:
            if text.lower() not in BOOLEANS:
                raise UserError(f"--{self.name} takes true or false, not {text!r}.")
            return BOOLEANS[text.lower()]
        if self.kind in (int, float):
            return self._number(text)
        if self.kind is dict:
            return json_object(self.name, text)
        text, choices = self.spec.synonyms.get(text.lower(), text), self.spec.choices
        if choices and text not in choices:
            raise UserError(
                f"--{self.name} {text} is not supported.{did_you_mean(text, choices)} "
                f"Choose from: {', '.join(choices)}."
            )
        return text

    def read(self, texts: str | list[str]) -> Any:
        if isinstance(texts, list):
            return [self.convert(text) for text in texts]
        return None if self.optional and texts in ("None", "null") else self.convert(texts)

    def _number(self, text: str) -> float:
        try:
            value = self.kind(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UserError(f"--{self.name} takes a {'whole number' if self.kind is int else 'number'}, not {text!r}.")
        spec = self.spec
        for words, broken in (
            (f"at least {spec.least}", spec.least is not None and value < spec.least),
            (f"above {spec.above}", spec.above is not None and value <= spec.above),
            (f"at most {spec.most}", spec.most is not None and value > spec.most),
            (f"below {spec.below}", spec.below is not None and value >= spec.below),
        ):
            if broken:
                raise UserError(f"--{self.name} must be {words}, not {text}.")
        return int(value) if self.kind is float and text.isdecimal() else value


def json_object(name: str, text: str) -> dict[str, Any]:
    """Parse `text` as inline JSON, or as the path of a JSON file."""
    is_file = os.path.isfile(text)
    try:
        text = Path(text).read_text(encoding="utf-8-sig") if is_file else text
        value = json.loads(text)
    except (OSError, UnicodeError, RecursionError) as error:
        raise UserError(f"--{name} cannot be read ({first_line(error)}). Give a JSON object.") from None
    except ValueError as error:
        require(not is_file, f"--{name}'s file is not valid JSON ({error}). Fix it there.")
        value = _repaired(text)
        if isinstance(value, dict):
            notice(f"--{name} is not valid JSON; read as {json.dumps(value, ensure_ascii=False, default=str)}.")
    if not isinstance(value, dict):
        raise UserError(f"""--{name} takes a JSON object such as '{{"a": "b"}}', or a JSON file, not {text[:80]!r}.""")
    return value


def _repaired(text: str) -> object:
    """Repair JSON whose quotes are missing or single. Return None if the repair loses a word or adds a brace."""
    from json_repair import loads

    value = loads(text)
    written = json.dumps(value, ensure_ascii=False).lower().replace("none", "null")
    words = re.findall(r"\b[^\W\d]+\b", text.lower().replace("none", "null"))
    return value if all(word in written for word in words) and text.count("}") == written.count("}") else None


def flags_of(group: type) -> list[Flag]:
    flags = []
    for field in dataclasses.fields(group):
        kind: Any = field.type
        if optional := isinstance(kind, types.UnionType):
            kind = typing.get_args(kind)[0]
        is_list = typing.get_origin(kind) is list
        kind = typing.get_args(kind)[0] if is_list else typing.get_origin(kind) or kind
        default = field.default_factory() if callable(field.default_factory) else field.default
        flags.append(Flag(field.name, kind, is_list, optional, default, field.metadata["spec"]))
    return flags
