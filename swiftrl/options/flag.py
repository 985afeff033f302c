"""How a flag is declared, and how its text becomes a value."""

import dataclasses
import math
import types
import typing
from dataclasses import dataclass
from typing import Any

from swiftrl.errors import UserError, did_you_mean

# The default of a flag whose value follows from other flags; `resolve.py` replaces it.
DERIVED: Any = object()

BOOLEANS = dict.fromkeys(["true", "yes", "t", "y", "1"], True) | dict.fromkeys(["false", "no", "f", "n", "0"], False)


@dataclass(frozen=True)
class Spec:
    help: str
    choices: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None


def flag(default: Any, help: str, **limits: Any) -> Any:
    metadata = {"spec": Spec(help, **limits)}
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Flag:
    name: str
    kind: type  # of the value, or of each item of a list
    is_list: bool
    default: Any
    spec: Spec

    def convert(self, text: str) -> Any:
        if self.kind is bool:
            if text.lower() not in BOOLEANS:
                raise UserError(f"--{self.name} takes true or false, not {text!r}.")
            return BOOLEANS[text.lower()]
        if self.kind in (int, float):
            return self._number(text)
        choices = self.spec.choices
        if choices and text not in choices:
            raise UserError(
                f"--{self.name} {text} is not supported.{did_you_mean(text, choices)} "
                f"Choose from: {', '.join(choices)}."
            )
        return text

    def _number(self, text: str) -> float:
        try:
            value = self.kind(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UserError(f"--{self.name} takes a {'whole ' * (self.kind is int)}number, not {text!r}.")
        spec = self.spec
        for words, broken in (
            (f"at least {spec.least}", spec.least is not None and value < spec.least),
            (f"above {spec.above}", spec.above is not None and value <= spec.above),
            (f"at most {spec.most}", spec.most is not None and value > spec.most),
            (f"below {spec.below}", spec.below is not None and value >= spec.below),
        ):
            if broken:
                raise UserError(f"--{self.name} must be {words}, not {text}.")
        return value


def flags_of(topic: type) -> list[Flag]:
    flags = []
    for field in dataclasses.fields(topic):
        kind: Any = field.type
        if isinstance(kind, types.UnionType):
            kind = typing.get_args(kind)[0]
        is_list = typing.get_origin(kind) is list
        default = field.default_factory() if callable(field.default_factory) else field.default
        flags.append(
            Flag(field.name, typing.get_args(kind)[0] if is_list else kind, is_list, default, field.metadata["spec"])
        )
    return flags
