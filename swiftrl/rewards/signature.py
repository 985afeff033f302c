"""What a reward asks for, read from its signature and source. A trial call could have side effects, or cost money."""

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any

NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
CONDITIONAL = (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.Match, ast.While, ast.Lambda, ast.FunctionDef)


def accepted(function: Callable[..., Any], keywords: dict[str, Any], positional: int) -> dict[str, Any]:
    """The keywords that `function` can take after its first `positional` arguments."""
    parameters = list(inspect.signature(function).parameters.values())
    filled = {parameter.name for parameter in parameters[:positional]}
    names = {parameter.name for parameter in parameters if parameter.kind in NAMED}
    takes_all = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
    return {name: value for name, value in keywords.items() if name not in filled and (takes_all or name in names)}


def required(function: Callable[..., Any], positional: int) -> list[str]:
    """Named parameters with no default, and keys that are always read as `kwargs["key"]`."""
    rest = list(inspect.signature(function).parameters.values())[positional:]
    names = [parameter.name for parameter in rest if parameter.kind in NAMED and parameter.default is Parameter.empty]
    for parameter in rest:
        if parameter.kind is Parameter.VAR_KEYWORD:
            names += _keys_read(function, parameter.name)
    return names


def _keys_read(function: Callable[..., Any], mapping: str) -> list[str]:
    try:
        source = inspect.getsource(function if inspect.isroutine(function) else type(function).__call__)
        definition = ast.parse(textwrap.dedent(source)).body[0]
    except (OSError, TypeError, SyntaxError):
        return []
    reads = Counter(
        node.slice.value
        for node in _unconditional(definition)
        if isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Load)
        and isinstance(node.slice, ast.Constant)
        and ast.unparse(node.value) == mapping
    )
    # A key that is mentioned in any other way may be guarded, as in `if "key" not in kwargs: return`.
    mentions = Counter(node.value for node in ast.walk(definition) if isinstance(node, ast.Constant))
    return [key for key, count in reads.items() if isinstance(key, str) and mentions[key] == count]


def _unconditional(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, CONDITIONAL):
            yield child
            yield from _unconditional(child)
