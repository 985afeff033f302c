"""Finding what is malformed in a request, or would be ignored by the server that gets it."""

import json
import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

Body = dict[str, Any]
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
VARIABLE = "SWIFTRL_SERVED"
ROLES = ("system", "developer", "user", "assistant", "tool")
SHARED = {"model", "stream", "temperature", "top_p", "seed", "generation_config"}
TEXT = SHARED | {"max_tokens", "stop", "stream_options", "frequency_penalty"}
# What transformers' server acts on.
TRANSFORMERS_FIELDS = {
    CHAT: TEXT | {"messages", "max_completion_tokens", "logit_bias", "tools", "chat_template_kwargs"},
    COMPLETIONS: TEXT | {"prompt", "suffix"},
    RESPONSES: SHARED | {"input", "instructions", "max_output_tokens", "tools", "chat_template_kwargs"},
}
# Values that ask for what happens anyway, and labels that ask for nothing.
NEUTRAL = {
    "n": 1, "best_of": 1, "logprobs": False, "top_logprobs": 0, "echo": False, "store": False, "presence_penalty": 0,
    "response_format": {"type": "text"}, "tool_choice": "auto", "parallel_tool_calls": True, "modalities": ["text"],
}  # fmt: skip
LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
NUMBERS = {  # with the least and the most
    "temperature": (0, 1e3), "top_p": (1e-9, 1), "frequency_penalty": (-2, 2), "seed": (-(2**63), 2**63),
    "max_tokens": (1, 2**31), "max_completion_tokens": (1, 2**31), "max_output_tokens": (1, 2**31),
}  # fmt: skip


class BadRequest(Exception):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"`{name}` {problem}.")
        self.name = name


@dataclass(frozen=True)
class Served:
    """What the checks need to know of the model. It reaches the server's process in an environment variable."""

    backend: str
    takes_tools: bool
    takes_media: bool
    systems: dict[str, str] = field(default_factory=dict)  # the system prompt of each of several adapters

    def export(self) -> None:
        os.environ[VARIABLE] = json.dumps(asdict(self))

    @classmethod
    def imported(cls) -> "Served":
        return cls(**json.loads(os.environ[VARIABLE]))


def checked(route: str, body: object, served: Served, fields: Collection[str]) -> Body:
    """Return the body to pass on, or raise BadRequest. `fields` are those that the server acts on."""
    if not isinstance(body, dict):
        raise BadRequest("body", "must be a JSON object")
    for name, value in body.items():
        is_neutral = value is None or name in LABELS or (name in NEUTRAL and _same(value, NEUTRAL[name]))
        if name not in fields and not is_neutral:
            hint = ". Deploy with --infer_backend vllm" if served.backend != "vllm" and name in NEUTRAL else ""
            raise BadRequest(name, f"is not supported by this server{hint}")
        least, most = NUMBERS.get(name, (0, 0))
        is_checked = name in NUMBERS and served.backend != "vllm"  # which has limits of its own
        if is_checked and value is not None and not (type(value) in (int, float) and least <= value <= most):
            raise BadRequest(name, f"must be a number from {least:g} to {most:g}")
    body = {name: value for name, value in body.items() if name in fields}
    _check_tools(body.get("tools"), route, served)
    if route == CHAT:
        _check_messages(body.get("messages"), served)
    elif route == RESPONSES and not isinstance(body.get("input"), str | list):
        raise BadRequest("input", "must be a text or a list of messages")
    return _with_system(route, body, served.systems.get(str(body.get("model"))))


def _same(value: object, neutral: object) -> bool:
    """`logprobs: 0` asks for log-probs, though 0 equals False in Python."""
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)


def _check_tools(tools: object, route: str, served: Served) -> None:
    if not tools:
        return
    if not served.takes_tools:
        raise BadRequest("tools", "cannot be shown to this model: its chat template has no place for them")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRequest("tools", "must be a list of objects")
    if route == CHAT and not all(isinstance(tool.get("function"), dict) for tool in tools):
        raise BadRequest("tools", "must each have a `function`")


def _check_messages(messages: object, served: Served) -> None:
    if not isinstance(messages, list) or not messages:
        raise BadRequest("messages", "must be a list with at least one message")
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            raise BadRequest(name, f"must be an object whose `role` is one of: {', '.join(ROLES)}")
        content, calls = message.get("content"), message.get("tool_calls")
        if calls and not (isinstance(calls, list) and all(map(_is_tool_call, calls))):
            raise BadRequest(f"{name}.tool_calls", "must each have a `function` with a `name` and JSON `arguments`")
        if not (isinstance(content, str | list) or (content is None and message["role"] == "assistant")):
            raise BadRequest(f"{name}.content", "must be a text or a list of parts")
        for number, part in enumerate(content if isinstance(content, list) else ()):
            _check_part(f"{name}.content[{number}]", part, served)


def _is_tool_call(call: object) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return False
    try:
        return isinstance(arguments := function.get("arguments"), dict) or json.loads(arguments or "") is not None
    except (ValueError, TypeError):
        return False


def _check_part(name: str, part: object, served: Served) -> None:
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        raise BadRequest(name, "must be an object with a `type`")
    if kind == "text":
        if not isinstance(part.get("text"), str):
            raise BadRequest(name, "must have a `text`")
    elif kind in ("image_url", "video_url"):
        if not served.takes_media:
            raise BadRequest(name, "is an image or a video, and this model takes only text")
        address = part.get(kind)
        if not isinstance(address.get("url") if isinstance(address, dict) else address, str):
            raise BadRequest(name, f"must have `{kind}` with a `url`")
    elif served.backend != "vllm":  # which refuses the kinds that it does not know
        raise BadRequest(name, "has a `type` that this server does not take")


def _with_system(route: str, body: Body, system: str | None) -> Body:
    if system and route == CHAT and body["messages"][0]["role"] not in ("system", "developer"):
        return body | {"messages": [{"role": "system", "content": system}, *body["messages"]]}
    if system and route == RESPONSES and not body.get("instructions"):
        return body | {"instructions": system}
    return body
