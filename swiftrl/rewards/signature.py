"""Reading what a reward asks for from its signature. A trial call could have side effects, or cost money."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def accepted(function: Callable[..., Any], keywords: dict[str, Any], positional: int) -> dict[str, Any]:
    """Return the keywords that `function` can take after its first `positional` arguments."""
    parameters = list(inspect.signature(function).parameters.values())
    filled = {parameter.name for parameter in parameters[:positional]}
    names = {parameter.name for parameter in parameters if parameter.kind in NAMED}
    takes_all = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
    return {name: value for name, value in keywords.items() if name not in filled and (takes_all or name in names)}


def required(function: Callable[..., Any], positional: int) -> list[str]:
    """Return the named parameters that have no default, after the first `positional`."""
    rest = list(inspect.signature(function).parameters.values())[positional:]
    return [parameter.name for parameter in rest if parameter.kind in NAMED and parameter.default is Parameter.empty]
