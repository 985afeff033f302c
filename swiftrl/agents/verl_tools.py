"""verl's tools: its YAML file, and the classes that such tools import from it."""

import sys
import uuid
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any, Self

import yaml

from swiftrl.agents.interface import Conversation
from swiftrl.agents.tools import Content, Tool, extra_info
from swiftrl.errors import UserError, first_line, plugin_code, require
from swiftrl.imports import install_modules

MODULES = "verl verl.tools verl.tools.base_tool verl.tools.schemas verl.utils verl.utils.rollout_trace"


class OpenAIFunctionToolSchema(dict[str, Any]):
    """A schema whose keys are attributes too, as in verl's pydantic models."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return type(self)(self[name]) if isinstance(self[name], dict) else self[name]

    @classmethod
    def model_validate(cls, values: dict[str, Any]) -> Self:
        return cls(values)

    def model_dump(self, **_: object) -> dict[str, Any]:
        return dict(self)


@dataclass
class ToolResponse:
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


class BaseTool:
    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        self.config = config
        self.tool_schema = tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        return instance_id or uuid.uuid4().hex, ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no `execute`")

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        """Free what `create` made."""


def install_verl_names() -> None:
    """An installed verl is used as it is."""
    if "verl" in sys.modules or find_spec("verl"):
        return
    schemas = ("OpenAIFunctionToolSchema", "OpenAIFunctionSchema", "OpenAIFunctionParametersSchema")
    names = dict.fromkeys((*schemas, "OpenAIFunctionPropertySchema"), OpenAIFunctionToolSchema)
    install_modules(
        MODULES.split(),
        {**names, "BaseTool": BaseTool, "ToolResponse": ToolResponse, "rollout_trace_op": lambda function: function},
    )


def load_tools(file: str) -> list[Tool]:
    """Each `class_name` is imported from the working folder, from beside the file, or from an installed package."""
    path, subject = Path(file).expanduser(), f"--tool_config_path {file}"
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else first_line(error)
        raise UserError(f"{subject} cannot be read ({cause}). Give a YAML file.") from None
    entries = config.get("tools") if isinstance(config, dict) else None
    if not (isinstance(entries, list) and entries and all(isinstance(entry, dict) for entry in entries)):
        raise UserError(f"{subject} has no list `tools`. Give each tool a `class_name` and a `tool_schema` there.")
    install_verl_names()
    sys.path += [str(Path.cwd()), str(path.resolve().parent)]
    return [_tool(entry, subject) for entry in entries]


def _tool(entry: dict[str, Any], subject: str) -> Tool:
    name, config = entry.get("class_name"), entry.get("config") or {}
    require(isinstance(name, str) and isinstance(config, dict), f"{subject} has a tool without a `class_name`. Add it.")
    require(config.get("type") != "mcp", f"{subject} has an MCP tool. Give its server to --mcp_servers.")
    with plugin_code(f"the tool {name}"):
        schema_class = resolve_name("verl.tools.schemas:OpenAIFunctionToolSchema")
        given = schema_class.model_validate(entry["tool_schema"]) if entry.get("tool_schema") else None
        tool = resolve_name(str(name))(config=config, tool_schema=given)
        schema = tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True)

    async def run(arguments: dict[str, Any], conversation: Conversation) -> Content:
        """As in verl, an instance lasts for one call."""
        call, settings = conversation.user_code.call, extra_info(conversation.row).get("tools_kwargs") or {}
        create_kwargs = (settings.get(tool.name) or {}).get("create_kwargs") or {}
        instance, _ = await call(tool.create, create_kwargs=create_kwargs)
        try:
            data = SimpleNamespace(request_id=conversation.id, messages=conversation.messages, tools_kwargs=settings)
            response, reward, _ = await call(tool.execute, instance, arguments, agent_data=data)
        finally:
            await call(tool.release, instance)
        if reward is not None:
            conversation.infos.setdefault("tool_rewards", []).append(reward)
        require(not response.video, "a tool's result cannot be a video")
        images = [{"type": "image", "image": image} for image in response.image or ()]
        return [*images, {"type": "text", "text": response.text or ""}]

    return Tool(schema, run)
