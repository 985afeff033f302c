"""The names that --reward_funcs knows, and the ways to add one."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

Registered = TypeVar("Registered", bound=Callable[..., Any])

orms: dict[str, Callable[..., Any]] = {}


class ORM:
    """A reward: define `__call__(self, completions, **kwargs)`, returning a number or None for each completion."""

    def __init__(self, args: Any = None, **kwargs: object) -> None:
        self.args = args


class AsyncORM(ORM):
    """A reward whose `__call__` is `async`. All such rewards of a batch are awaited together."""


@overload
def reward(name: Registered, /) -> Registered: ...
@overload
def reward(name: str | None = None) -> Callable[[Registered], Registered]: ...
def reward(name: Any = None) -> Any:
    """Register a plain or async function: `@reward` under its own name, `@reward("name")` under another."""
    if callable(name):
        return reward()(name)

    def register(function: Registered) -> Registered:
        orms[name or function.__name__] = function if isinstance(function, type) else lambda: function
        return function

    return register
