"""The agent that runs the model's tool calls, until the model replies without one."""

import copy
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from swiftrl.agents.interface import Agent, Conversation, Schema
from swiftrl.data.cells import structured
from swiftrl.data.rows import Message, Row
from swiftrl.errors import UserError, first_line, located, require

Content = str | list[dict[str, Any]]  # text, or blocks of text and images


@dataclass(frozen=True)
class Tool:
    schema: Schema
    run: Callable[[dict[str, Any], Conversation], Awaitable[object]]  # given the call's arguments

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])


class ToolFailed(Exception):
    """A tool's own report of an error. The model sees all of it."""


class ToolServer(Protocol):
    async def connect(self) -> list[Tool]: ...

    async def close(self) -> None: ...


class Environments(Protocol):
    has_reward: bool

    def schemas(self) -> list[Schema]:
        """The tools of all the environments."""

    async def enter(self, conversation: Conversation, messages: list[Message], stack: AsyncExitStack) -> list[Tool]:
        """Create the episode's environment, add its first observation to `messages`, and return its tools."""


def function_tool(function: Callable[..., Any]) -> Tool:
    """A Python function with type hints and a Google-style docstring, as TRL takes it."""
    from transformers.utils import get_json_schema

    try:
        schema = get_json_schema(function)
    except Exception as error:  # it has a kind for each part that may be missing
        raise UserError(
            f"{getattr(function, '__qualname__', function)} cannot be a tool ({first_line(error)})\n"
            "Give it type hints, and a docstring that describes each argument under `Args:`."
        ) from None
    return Tool(schema, lambda arguments, conversation: conversation.user_code.call(function, **arguments))


class ToolAgent(Agent):
    def __init__(self, tools: list[Tool], servers: Sequence[ToolServer], environments: Environments | None) -> None:
        self._tools, self._servers, self._environments = tools, servers, environments
        self.has_reward = bool(environments and environments.has_reward)

    async def start(self) -> None:
        for server in self._servers:
            self._tools += await server.connect()
        of_environments = self._environments.schemas() if self._environments else []
        self.tools = [tool.schema for tool in self._tools] + of_environments
        names = [tool.name for tool in self._tools] + list({each["function"]["name"] for each in of_environments})
        for name in names:
            require(names.count(name) == 1, f"two tools are called {name}. Rename one, or leave it out.")

    async def close(self) -> None:
        for server in self._servers:
            await server.close()

    async def run(self, conversation: Conversation) -> None:
        messages = copy.deepcopy(conversation.row.messages)
        async with AsyncExitStack() as stack:
            tools = _selected(self._tools, conversation.row)
            if self._environments:
                tools += await self._environments.enter(conversation, messages, stack)
            by_name = {tool.name: tool for tool in tools}
            while True:
                reply = await conversation.reply(messages, [tool.schema for tool in tools])
                if reply.truncated or not reply.tool_calls:
                    return
                if not conversation.has_turns_left:  # the model would never see the results
                    conversation.reached_max_turns = True
                    return
                messages.append(reply.message)
                for call in reply.tool_calls:
                    name, arguments = call["function"]["name"], call["function"]["arguments"]
                    content = await _result(by_name, name, arguments, conversation)
                    messages.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": content})


def extra_info(row: Row) -> dict[str, Any]:
    """verl's column of that name."""
    value = structured(row.columns.get("extra_info"))
    return value if isinstance(value, dict) else {}


def _selected(tools: list[Tool], row: Row) -> list[Tool]:
    """A row of verl's may do without tools, or name those that it gets."""
    if row.columns.get("agent_name") == "single_turn_agent":
        return []
    names = extra_info(row).get("tool_selection")
    return [tool for tool in tools if not names or tool.name in names]


async def _result(tools: dict[str, Tool], name: str, arguments: dict[str, Any], conversation: Conversation) -> Content:
    """Whatever goes wrong becomes the model's observation."""
    counts = conversation.tool_counts
    counts.calls += 1
    try:
        if name not in tools:
            raise ToolFailed(f"there is no tool {name}. The tools are: {', '.join(tools)}")
        return as_content(await tools[name].run(copy.deepcopy(arguments), conversation))
    except Exception as error:
        counts.failures += 1
        counts.timeouts += isinstance(error, TimeoutError)
        counts.first_failure = counts.first_failure or f"{name[:80]}: {located(error)}"
        text = str(error) if isinstance(error, ToolFailed) else first_line(error)
        return json.dumps({"error": text}, ensure_ascii=False)


def as_content(result: object) -> Content:
    if hasattr(result, "getexif"):  # a PIL image
        return [{"type": "image", "image": result}]
    if isinstance(result, list) and result and all(_is_block(each) for each in result):
        return result
    return str(result)


def _is_block(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image") and value["type"] in value
