"""How a chat template writes tool calls, and how to read them in a reply. Both are found by test renderings."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from swiftrl import thinking
from swiftrl.agents.interface import SAMPLED_TEXT, Schema
from swiftrl.data.chat import CLOSE, OPEN, QUESTION, ChatTemplate
from swiftrl.data.rows import BadRow, Message
from swiftrl.errors import UserError

PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "?"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "probe", "description": "?", "parameters": PARAMETERS}}]
CALL = {"type": "function", "id": "call00001", "function": {"name": "probe", "arguments": {"a": OPEN}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "probe", "tool_call_id": CALL["id"], "content": CLOSE}


@dataclass(frozen=True)
class ToolSyntax:
    template: ChatTemplate
    response_template: dict[str, Any]  # for the tokenizer's `parse_response`
    takes_sampled_text: bool  # whether a call may be given to the template as text, exactly as it was sampled

    @classmethod
    def of(cls, template: ChatTemplate) -> "ToolSyntax":
        """Raise UserError unless the template shows tools, calls and results, and a parser reads its calls back."""
        fix = "Give --chat_template a Jinja file that has tool calls, or use a model that does."
        prompt, whole = _rendered(template, [QUESTION]), _rendered(template, [QUESTION, CALLING, RESULT])
        if not ("probe" in prompt and OPEN in whole and CLOSE in whole):
            raise UserError(f"the chat template cannot write tools, their calls and their results. {fix}")
        call = _call_text(template, prompt)
        for candidate in _response_templates(template):
            syntax = cls(template, candidate, takes_sampled_text=False)
            ids, prompt_ids = (template.tokenizer.encode(text, add_special_tokens=False) for text in (call, prompt))
            calls = syntax.parse(call, ids, prompt_ids, TOOLS, 1)[0].get("tool_calls", ())
            if [each["function"] for each in calls] == [CALL["function"]]:
                as_text = {"role": "assistant", "content": template.stop_pattern.sub("", call)}
                return cls(template, candidate, _rendered(template, [QUESTION, as_text, RESULT]) == whole)
        raise UserError(
            f"no parser reads the tool calls that this chat template writes, such as {call.replace(OPEN, '...')!r}. "
            "Add a `response_template` to the model's tokenizer_config.json."
        )

    def parse(
        self, text: str, ids: list[int], prompt_ids: list[int], tools: Sequence[Schema], turn: int
    ) -> tuple[Message, bool]:
        """The reply as a message, and whether it has a tool call that cannot be read."""
        plain = {"role": "assistant", "content": text}
        try:
            parsed = self.template.tokenizer.parse_response(
                ids, self.response_template, prefix=prompt_ids, tools=list(tools)
            )
            calls = [_checked(call, turn, index) for index, call in enumerate(parsed.get("tool_calls") or ())]
        except Exception:  # the parsers raise many kinds on what a model may write
            return plain, True
        if not calls:
            return plain, False
        reasoning = next((parsed[name] for name in thinking.FIELDS if parsed.get(name)), None)
        content = self.template.stop_pattern.sub("", parsed.get("content") or "")
        message = {"role": "assistant", "content": content, "tool_calls": calls, SAMPLED_TEXT: text}
        return message | ({"reasoning_content": reasoning} if reasoning else {}), False


def _checked(call: dict[str, Any], turn: int, index: int) -> dict[str, Any]:
    function = call.get("function", call)
    name, arguments = function["name"], function.get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError("a call has a name and an object of arguments")
    # Mistral's template insists on ids of nine letters and digits.
    call_id = f"call{turn % 1000:03d}{index % 100:02d}"
    return {"type": "function", "id": call_id, "function": {"name": name, "arguments": arguments}}


def _rendered(template: ChatTemplate, messages: list[Message], prompt: bool = True) -> str:
    with suppress(BadRow):
        return template.render(template.adapted(messages), {"tools": TOOLS, "enable_thinking": False}, prompt)
    return ""


def _call_text(template: ChatTemplate, prompt: str) -> str:
    """What the model would sample after the prompt to make the call, up to its stop token."""
    text = _rendered(template, [QUESTION, CALLING], prompt=False)
    header = thinking.FINAL_BLOCK.sub("", prompt)
    call = text.removeprefix(prompt if text.startswith(prompt) else header)
    if prompt.rstrip().endswith("<think>") and "</think>" not in call:  # the model must close what the prompt opens
        call = "</think>" + call
    stop = template.stop_pattern.search(call, call.find(OPEN))
    return call[: stop.end()] if stop else call


def _response_templates(template: ChatTemplate) -> list[dict[str, Any]]:
    """The tokenizer's own, and then all that TRL has."""
    from trl import chat_template_utils

    stored = [value for value in vars(chat_template_utils).values() if isinstance(value, dict) and "fields" in value]
    own = getattr(template.tokenizer, "response_template", None)
    return [own, *stored] if own else stored
