"""The tools of an MCP server, through the `mcp` package. Each rank has one connection, for all its episodes."""

import asyncio
import base64
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

from swiftrl.agents.interface import Conversation
from swiftrl.agents.tools import Content, Tool, ToolFailed
from swiftrl.errors import UserError, first_line, require
from swiftrl.redact import redacted

CONNECT_SECONDS = 120


def named_servers(name: str) -> list["McpServer"]:
    """`name` is a URL, a server's Python file, or a JSON file with `mcpServers` as desktop clients have it."""
    from mcp import StdioServerParameters

    if name.startswith(("http://", "https://")):
        return [McpServer(redacted(name), name)]
    path = Path(name).expanduser()
    require(path.is_file(), f"--mcp_servers {name} is not a file. Give a .py file, a JSON file or a URL.")
    if path.suffix == ".py":
        return [McpServer(name, StdioServerParameters(command=sys.executable, args=[str(path)]))]
    try:
        entries = json.loads(path.read_bytes())["mcpServers"]
        servers = [McpServer(key, entry.get("url") or StdioServerParameters(**entry)) for key, entry in entries.items()]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"--mcp_servers {name} cannot be read ({first_line(error)}). "
            'It should look like {"mcpServers": {"NAME": {"command": "...", "args": ["..."]}}}.'
        ) from None
    require(
        not any(entry.get("headers") for entry in entries.values()),
        f"--mcp_servers {name} has `headers`, which cannot be sent. Reach that server through a local `command`.",
    )
    return servers


class McpServer:
    def __init__(self, name: str, address: Any) -> None:
        self.name, self.address = name, address
        self._holder: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()

    async def connect(self) -> list[Tool]:
        listed: asyncio.Future[list[Tool]] = asyncio.get_running_loop().create_future()
        self._holder = holder = asyncio.create_task(self._hold_connection(listed))
        either: list[asyncio.Future[Any]] = [listed, holder]
        await asyncio.wait(either, timeout=CONNECT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not listed.done():
            error = holder.exception() if holder.done() else TimeoutError(f"no answer in {CONNECT_SECONDS} s")
            holder.cancel()
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise UserError(
                f"the MCP server {self.name} did not start ({first_line(error or EOFError())}). Check it by itself."
            )
        require(listed.result(), f"the MCP server {self.name} has no tools. Leave it out.")
        return listed.result()

    async def close(self) -> None:
        self._closing.set()
        if self._holder:
            await asyncio.gather(self._holder, return_exceptions=True)

    async def _hold_connection(self, listed: asyncio.Future[list[Tool]]) -> None:
        """The client must be opened and closed by the same task."""
        from mcp import Client

        async with Client(self.address) as client:
            page = await client.list_tools()
            tools = list(page.tools)
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                tools += page.tools
            listed.set_result([Tool(_schema(tool), partial(_call, client, tool.name)) for tool in tools])
            await self._closing.wait()


def _schema(tool: Any) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
    return {"type": "function", "function": function}


async def _call(client: Any, name: str, arguments: dict[str, Any], conversation: Conversation) -> Content:
    result = await conversation.user_code.call(client.call_tool, name, arguments)
    texts = [_text(block) for block in result.content if block.type != "image"]
    text = "\n".join(texts) if texts or result.structured_content is None else json.dumps(result.structured_content)
    if result.is_error:
        raise ToolFailed(text)
    images = [{"type": "image", "image": base64.b64decode(b.data)} for b in result.content if b.type == "image"]
    return [*images, {"type": "text", "text": text}]


def _text(block: Any) -> str:
    """An embedded resource has its text one level down. Audio and binary data are only named."""
    return str(getattr(getattr(block, "resource", block), "text", f"[{block.type}]"))
