"""Converting lists of turns, in any of the common formats, to plain messages."""

import json
import math
import re
from itertools import pairwise
from typing import Any

from swiftrl import thinking
from swiftrl.data.cells import structured
from swiftrl.data.rows import BadRow, ClassLabel, Message

ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user", "assistant": "assistant",
    "gpt": "assistant", "bot": "assistant", "model": "assistant",
    "tool_call": "tool_call", "function_call": "tool_call",
    "tool_response": "tool_response", "tool": "tool_response", "function": "tool_response",
    "function_response": "tool_response", "observation": "tool_response", "observations": "tool_response",
}  # fmt: skip
ROUND = {"system": ("system",), "user": ("human", "user", "input"), "assistant": ("assistant", "gpt", "bot", "output")}
MEDIA_BLOCKS = {"image": "image", "image_url": "image", "video": "video", "video_url": "video", "audio": "audio"}
MEDIA_BLOCKS |= {"audio_url": "audio", "input_audio": "audio", "input_image": "image"}
TAGGED_CALL = re.compile(r"(?s)<tool_call>(.*?)</tool_call>")


def tidy_keys(item: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in item.items() if value is not None}


def text_of(value: object, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:  # the last is NaN
        raise BadRow(f"{what} is not text")
    return value.name if isinstance(value, ClassLabel) else str(value)


def to_messages(value: object, column: str, media: dict[str, list[Any]]) -> list[Message]:
    """Convert a list of turns. Media blocks become tags in the text, and their sources are added to `media`."""
    turns = structured(value)
    if not isinstance(turns, list) or not turns:
        raise BadRow(f"`{column}` is empty or not a list")
    messages: list[Message] = []
    for turn in turns:
        if not isinstance(turn, dict):
            raise BadRow(f"an item of `{column}` is not an object with a role and content")
        turn = tidy_keys(turn)
        messages += _from_turn(turn, media) if "role" in turn or "from" in turn else _from_round(turn, column)
    if any(first["role"] == second["role"] == "assistant" for first, second in pairwise(messages)):
        raise BadRow("two assistant messages follow each other")
    return messages


def _from_round(turn: dict[str, Any], column: str) -> list[Message]:
    found = {role: next((turn[key] for key in keys if key in turn), None) for role, keys in ROUND.items()}
    if found["user"] is None:
        raise BadRow(f"an item of `{column}` has no `role`")
    found["system"] = found["system"] or None
    return [{"role": role, "content": text_of(text, "a turn")} for role, text in found.items() if text is not None]


def _from_turn(turn: dict[str, Any], media: dict[str, list[Any]]) -> list[Message]:
    name = str(turn.get("role", turn.get("from"))).strip().lower()
    if name not in ROLES:
        raise BadRow(f"the role {name[:30]!r} is unknown")
    role, content = ROLES[name], turn.get("content", turn.get("value"))
    calls = structured(turn.get("tool_calls") or turn.get("function_call") or [])
    if role == "tool_call":
        messages = _call_turn(content)
    elif role == "tool_response":
        messages = [_result(content, turn.get("name"))]
    elif isinstance(content, list):
        messages = _from_blocks(role, content, media)
    else:
        messages = [{"role": role, "content": text_of(content, "a message's content")}] if content or not calls else []
    if calls:
        messages += _calls(calls)
    if role in ("assistant", "tool_call"):
        messages[0] |= _settings(turn)
    elif turn.get("loss_weight"):
        raise BadRow(f"a {name} message has a `loss_weight` above 0; to learn prompts, use --loss_scale all")
    return messages


def _settings(turn: dict[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {key: turn[key] for key in ("loss", "loss_scale") if key in turn}
    if reasoning := next((turn[field] for field in thinking.FIELDS if turn.get(field)), None):
        kept["reasoning_content"] = text_of(reasoning, "a message's reasoning")
    if (weight := turn.get("loss_weight", turn.get("weight"))) is not None:  # LLaMA-Factory's name, and OpenAI's
        derived = {"loss": bool(weight)} if weight in (0, 1) else {"loss": bool(weight), "loss_scale": weight}
        kept = derived | kept
    scale = kept.get("loss_scale", 1)
    if kept.get("loss", True) not in (True, False) or not isinstance(scale, int | float) or not 0 <= scale < math.inf:
        raise BadRow("a message's `loss` is not true or false, or its `loss_scale` is not a number from 0 up")
    return kept


def _from_blocks(role: str, blocks: list[Any], media: dict[str, list[Any]]) -> list[Message]:
    text, reasoning, calls, results = "", "", [], []
    for block in blocks:
        block = tidy_keys(block) if isinstance(block, dict) else {"text": block}
        kind = str(block.get("type", "text"))
        if kind in ("text", "input_text", "output_text"):
            text += _block_text(block)
        elif kind in ("reasoning", "thinking"):
            reasoning += text_of(block.get(kind), "a text block") if kind in block else _block_text(block)
        elif kind == "tool_call":
            calls += _calls(structured(block.get("value", block)))
        elif kind in MEDIA_BLOCKS:
            text += f"<{MEDIA_BLOCKS[kind]}>"
            if (source := _media_source(block, kind)) is not None:
                media.setdefault(f"{MEDIA_BLOCKS[kind]}s", []).append(source)
        elif kind == "tool_use":
            calls += _calls({"name": block.get("name"), "arguments": block.get("input")})
        elif kind == "tool_result":
            results.append(_result(block.get("content", ""), None))
        else:
            raise BadRow(f"the content block type {kind[:30]!r} is unknown")
    own = [{"role": role, "content": text}] if text or not calls + results else []
    messages = results + own + calls
    if reasoning:
        messages[0]["reasoning_content"] = reasoning
    return messages


def _block_text(block: dict[str, Any]) -> str:
    return text_of(block.get("text", block.get("value")), "a text block")


def _media_source(block: dict[str, Any], kind: str) -> object:
    source = next((block[key] for key in (kind, "image_url", "url", "path", "source", "value") if key in block), None)
    return source.get("url", source.get("data", source)) if isinstance(source, dict) else source


def _call_turn(content: object) -> list[Message]:
    """Convert a tool-call turn. In LLaMA-Factory's data, reasoning or text may come before the calls."""
    if not isinstance(content, str) or content.lstrip().startswith(("[", "{")):
        return _calls(structured(content))
    thought = thinking.INLINE.match(content)
    rest = content[thought.end() :] if thought else content
    tagged = TAGGED_CALL.findall(rest)
    text = TAGGED_CALL.sub("", rest).strip() if tagged else ""
    messages = [{"role": "assistant", "content": text}] if text else []
    messages += [call for written in tagged or [rest] for call in _calls(structured(written))]
    if thought and thought[1].strip():
        messages[0]["reasoning_content"] = thought[1].strip()
    return messages


def _calls(value: object) -> list[Message]:
    """Return one message for each tool call, whose content is JSON with `name` and `arguments`."""
    messages = []
    for call in value if isinstance(value, list) and value else [value]:
        call = call.get("function", call) if isinstance(call, dict) else None
        call = call if isinstance(call, dict) else {}
        arguments = call.get("arguments") or call.get("parameters") or {}
        if isinstance(arguments, str) and arguments.startswith('"{'):  # encoded twice
            arguments = next(iter(structured(f"[{arguments}]")))
        arguments = structured(arguments)
        if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
            raise BadRow("a tool call is not JSON with a `name` and an object of `arguments`")
        content = json.dumps({"name": call["name"], "arguments": arguments}, ensure_ascii=False, default=str)
        messages.append({"role": "tool_call", "content": content})
    return messages


def _result(content: object, name: object) -> Message:
    if isinstance(content, list) and content and all(isinstance(b, dict) and b.get("type") == "text" for b in content):
        content = "".join(map(_block_text, content))
    if isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {"role": "tool_response", "content": text_of(content, "a tool's result"), **({"name": name} if name else {})}
