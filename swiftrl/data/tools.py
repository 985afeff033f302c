"""Tool calls, as chat templates take them."""

import json
from collections import deque

from swiftrl.data.rows import Message
from swiftrl.errors import UserError

# ms-swift's names for tool syntaxes, by what a chat template that writes each one contains. The first match counts.
SYNTAXES = {
    "<seed:tool_call>": ("seed_oss",),
    "<minimax:tool_call>": ("minimax_m2",),
    "<function=": ("qwen3_coder", "qwen3_5"),
    "<arg_key>": ("glm4_5", "glm4_7"),
    "<tool_call>": ("hermes",),
    "[TOOL_CALLS]": ("mistral",),
    "<|python_start|>": ("llama4",),
    "ipython": ("llama3",),
    "tool\u2581calls\u2581begin": ("deepseek_v3_1",),
    "✿FUNCTION✿": ("qwen_en", "qwen_zh", "qwen_en_parallel", "qwen_zh_parallel"),
    "Action Input:": ("react_en", "react_zh", "react_grpo", "toolbench"),
}


def check_agent_template(name: str, template: str) -> None:
    written = next((names for mark, names in SYNTAXES.items() if mark in template), ())
    if name not in written:
        actual = f"writes tool calls as {written[0]}" if written else "has no tool syntax that swiftrl knows"
        raise UserError(
            f"--agent_template {name}: the chat template {actual}. Leave the flag out to use the template's own "
            f"syntax, or give a --chat_template that writes {name}."
        )


def for_template(messages: list[Message]) -> list[Message]:
    """Convert to OpenAI's form: adjacent tool calls and assistant text become one turn, with the first's settings."""
    turns: list[Message] = []
    unanswered: deque[Message] = deque()
    for number, message in enumerate(messages):
        role = message["role"]
        in_turn = bool(turns) and turns[-1]["role"] == "assistant"
        if role == "tool_call":
            if not in_turn:
                turns.append(message | {"role": "assistant", "content": ""})
            # Mistral's template insists on ids of nine letters and digits.
            call = {"type": "function", "id": f"call{number:05d}", "function": json.loads(message["content"])}
            turns[-1].setdefault("tool_calls", []).append(call)
            unanswered.append(call)
        elif role == "tool_response":
            asked = unanswered.popleft() if unanswered else None
            link = {"tool_call_id": asked["id"], "name": asked["function"]["name"]} if asked else {}
            turns.append(link | message | {"role": "tool"})
        elif role == "assistant" and in_turn:
            turns[-1]["content"] += message["content"]
            if "reasoning_content" in message:
                turns[-1]["reasoning_content"] = turns[-1].get("reasoning_content", "") + message["reasoning_content"]
        else:
            unanswered.clear()
            turns.append(dict(message))
    return turns
