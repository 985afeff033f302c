"""TRL's environment classes: `reset` starts an episode, `get_reward` scores it, and other methods are tools."""

import asyncio
import copy
import inspect
import pickle
from collections.abc import Callable
from contextlib import AsyncExitStack
from types import SimpleNamespace
from typing import Any

from swiftrl.agents.interface import Conversation, OutOfTokens, Schema
from swiftrl.agents.tools import Content, Tool, as_content, function_tool
from swiftrl.data.rows import Message
from swiftrl.errors import plugin_code, require

NOT_TOOLS = ("reset", "get_reward", "close")


class TrlEnvironments:
    def __init__(self, factories: dict[str, Callable[[], Any]]) -> None:
        """With several factories, each row's `environment` column names its own."""
        self.factories = factories
        self._schemas: list[Schema] = []
        self.has_reward = False
        for name, factory in factories.items():
            with plugin_code(f"the environment {name}"):
                self._inspect(name, factory)

    def _inspect(self, name: str, factory: Callable[[], Any]) -> None:
        """A class is read as it is. Any other factory must make an instance for that."""
        is_class = isinstance(factory, type)
        example = object.__new__(factory) if isinstance(factory, type) else factory()
        try:
            require(callable(getattr(example, "reset", None)), f"the environment {name} has no `reset`. Add one.")
            self._schemas += [tool.schema for tool in _tools_of(example)]
            self.has_reward |= hasattr(example, "get_reward")
        finally:
            if not is_class and hasattr(example, "close") and inspect.iscoroutine(closing := example.close()):
                asyncio.run(closing)

    def schemas(self) -> list[Schema]:
        return self._schemas

    async def enter(self, conversation: Conversation, messages: list[Message], stack: AsyncExitStack) -> list[Tool]:
        row, call = conversation.row, conversation.user_code.call
        name = str(row.columns.get("environment")) if len(self.factories) > 1 else next(iter(self.factories))
        require(name in self.factories, f"the row's `environment` is {name}, not one of: {', '.join(self.factories)}")
        environment = await call(self.factories[name])
        if hasattr(environment, "close"):
            stack.push_async_callback(call, environment.close)

        async def score(kind: type[BaseException] | None, *_: object) -> None:
            if kind in (None, OutOfTokens):
                if hasattr(environment, "get_reward"):
                    conversation.infos["total_reward"] = await call(environment.get_reward)
                conversation.environment = _snapshot(environment)

        stack.push_async_exit(score)
        columns = copy.deepcopy(row.columns | {"prompt": row.messages})
        parameters = inspect.signature(environment.reset).parameters
        if "seed" in parameters:
            columns.setdefault("seed", conversation.group_seed)
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            columns = {key: value for key, value in columns.items() if key in parameters}
        if (observation := await call(environment.reset, **columns)) is not None:
            messages[-1]["content"] = _joined(messages[-1]["content"], as_content(observation))
        return _tools_of(environment)


def _tools_of(environment: object) -> list[Tool]:
    functions = inspect.getmembers(type(environment), inspect.isfunction)
    methods = [getattr(environment, name) for name, _ in functions if name[0] != "_" and name not in NOT_TOOLS]
    return [function_tool(method) for method in methods if inspect.ismethod(method)]


def _joined(text: str, observation: Content) -> Content:
    return text + observation if isinstance(observation, str) else [{"type": "text", "text": text}, *observation]


def _snapshot(environment: object) -> object:
    """A copy for the rewards, which run in another process. It lacks attributes such as sockets and locks."""
    attributes = {name: value for name, value in getattr(environment, "__dict__", {}).items() if can_pickle(value)}
    snapshot = object.__new__(type(environment)) if can_pickle(type(environment)) else SimpleNamespace()
    vars(snapshot).update(copy.deepcopy(attributes))
    return snapshot


def can_pickle(value: object) -> bool:
    try:
        pickle.dumps(value)
    except Exception:  # a class's own __reduce__ may raise anything
        return False
    return True
