"""A tokenizer's chat template. How it treats tools, reasoning and system prompts is found by test renderings."""

import json
import re
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from swiftrl import thinking
from swiftrl.data.media.tags import ANY_MARK, KINDS, as_blocks
from swiftrl.data.rows import BadRow, Message
from swiftrl.data.tools import for_template
from swiftrl.errors import UserError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Marks that show where a text lands. Letters only, so that a template's escaping or trimming leaves them alone.
OPEN, CLOSE = "QJZswiftrlopenZJQ", "QJZswiftrlcloseZJQ"
CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
QUESTION = {"role": "user", "content": "?"}

Settings = dict[str, Any]  # the template's variables: tools, enable_thinking and so on


class ChatTemplate:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        stop_ids: Iterable[int],
        write_placeholders: Callable[[str], str] | None = None,
        now: datetime | None = None,
    ) -> None:
        """`stop_ids` are those that the model declares. The tokens that end the template's turns are added to them.

        `write_placeholders` is for a VLM: it turns media marks into placeholders, if the template cannot.
        `now` is for templates that write the date. It is fixed, so that a resumed run gets the same tokens.
        """
        self.tokenizer, self._write_placeholders, self._now = tokenizer, write_placeholders, now or datetime.now()
        self._needs_blocks = bool(write_placeholders) and not self._written(OPEN)
        text_alone = self._written(as_blocks(OPEN)) if write_placeholders else None
        # The media marks for which the template writes a placeholder itself, given a content block.
        self._as_blocks = {
            mark for mark in KINDS if text_alone and self._written(as_blocks(OPEN + mark)) not in (None, text_alone)
        }
        self._added = set(tokenizer.get_added_vocab())
        # Some tokenizers have a second template for rows with tools.
        self.source: str = tokenizer.get_chat_template(tools=[{}])
        self._stops = {tokenizer.convert_ids_to_tokens(token) for token in stop_ids} - {None}
        self.end_of_turn = self._find_end_of_turn()
        self.is_end_declared = self.end_of_turn in self._stops  # a base model may not declare it as a stop token
        self._stops.add(self.end_of_turn)
        self.end_of_call = self._find_end_of_call()
        self._stops.add(self.end_of_call)
        self.stop_pattern = re.compile("|".join(re.escape(stop) for stop in sorted(self._stops, reverse=True)))
        self.control_pattern = self._find_control_tokens()
        self.default_system = self._find_default_system()
        self._reasoning_field, self._reasoning_tags = self._find_reasoning_field()
        self._drops_second_call = CLOSE not in self._tried([QUESTION, _calls(OPEN, CLOSE)], instead=CLOSE)
        self.drops_system = OPEN not in self._tried([{"role": "system", "content": OPEN}, QUESTION], instead=OPEN)
        earlier = self.adapted([QUESTION, {"role": "assistant", "content": "a", "reasoning_content": OPEN}, QUESTION])
        self.keeps_earlier_reasoning = OPEN in self._tried(earlier)
        self.openings: dict[str, list[str]] = {}  # turns.py caches generation prompts here

    @property
    def stop_ids(self) -> list[int]:
        return sorted(self.tokenizer.convert_tokens_to_ids(list(self._stops)))

    @property
    def fingerprint(self) -> object:
        """What decides a rendering, apart from the template's source. It is part of the cache key."""
        return self.stop_ids, self._tried([QUESTION]), self._tried([{"role": "system", "content": "?"}, QUESTION])

    @property
    def has_thinking_switch(self) -> bool:
        return "enable_thinking" in self.source

    @property
    def has_thinking_tags(self) -> bool:
        return "think>" in self.source or "<channel|>" in self.source

    @property
    def thinks_by_default(self) -> bool:
        return self.render([QUESTION], {}, True) == self.render([QUESTION], {"enable_thinking": True}, True)

    def require_tool_syntax(self, location: str, messages: list[Message], has_tools: bool) -> None:
        """Raise if the template cannot write the row's tools or tool calls, which it would drop silently."""
        calls = max(len(message.get("tool_calls", ())) for message in messages)
        if (has_tools and "tools" not in self.source) or (calls and "tool_calls" not in self.source):
            raise UserError(
                f"{location} has tools, and the chat template cannot write them. "
                "Give --chat_template a Jinja file or a model that can."
            )
        if calls > 1 and self._drops_second_call:
            raise BadRow("the chat template writes only one tool call a turn, and the row has several")

    def adapted(self, messages: list[Message]) -> list[Message]:
        """Return the messages with each one's reasoning moved to where this template reads it."""
        return [self._with_reasoning(message) if message["role"] == "assistant" else message for message in messages]

    def _with_reasoning(self, message: Message) -> Message:
        message = dict(message)
        reasoning, content = message.pop("reasoning_content", ""), message["content"]
        if self._reasoning_field and (inline := self._reasoning_tags.match(content)):
            reasoning, content = reasoning or inline[1].strip("\n"), content[inline.end() :].lstrip("\n")
        if reasoning and self._reasoning_field:
            message[self._reasoning_field] = reasoning
        elif reasoning and "</think>" not in content:
            content = f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"
        return message | {"content": content}

    def split(self, message: Message) -> tuple[str, str]:
        """Return the reasoning and the answer of a message that has been through `adapted`."""
        content = message["content"]
        if self._reasoning_field or message["role"] != "assistant":
            return message.get(self._reasoning_field or "", "").strip(), content.strip()
        inline = self._reasoning_tags.match(content)
        return (inline[1].strip(), content[inline.end() :].strip()) if inline else ("", content.strip())

    def has_reasoning(self, message: Message) -> bool:
        return bool(self.split(message)[0])

    def without_reasoning(self, message: Message) -> Message:
        kept = {name: value for name, value in message.items() if name not in thinking.FIELDS}
        return kept | {"content": self.split(message)[1]} if self.has_reasoning(message) else message

    def render(self, messages: list[Message], settings: Settings, prompt: bool = False) -> str:
        """Render a conversation. An empty system message means no system turn, not even the template's default one."""
        if messages[0]["role"] == "system" and not messages[0]["content"]:
            text = self.render(messages[1:], settings, prompt)
            return text.replace(next((part for part in self.default_system if part in text), ""), "", 1)
        if self._write_placeholders:
            messages = [message | {"content": self._content(message["content"])} for message in messages]
        return self._render(messages, settings, prompt)

    def _content(self, content: str) -> str | list[dict[str, str]]:
        write = self._write_placeholders or str
        content = ANY_MARK.sub(lambda mark: mark[0] if mark[0] in self._as_blocks else write(mark[0]), content)
        return as_blocks(content) if self._needs_blocks or ANY_MARK.search(content) else content

    def _written(self, content: str | list[dict[str, str]]) -> str | None:
        """Render one user message, or return None if the template refuses, drops or misprints such content."""
        try:
            text = self._render([{"role": "user", "content": content}], {}, prompt=False)
        except BadRow:
            return None
        return text if OPEN in text and "'type'" not in text else None

    def _render(self, messages: list[Message], settings: Settings, prompt: bool) -> str:
        try:
            source = self.tokenizer.get_chat_template(None, settings.get("tools"))
            settings = settings | {"chat_template": _at_time(source, self._now)}
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt, **settings
            )
            return str(text)
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the chat template refuses the row ({first_line(error)})") from None

    def _tried(self, messages: list[Message], prompt: bool = False, instead: str = "", **settings: Any) -> str:
        """Return the rendering, or `instead` if the template raises."""
        try:
            return self.render(messages, settings, prompt)
        except BadRow:
            return instead

    def _find_end_of_turn(self) -> str:
        exchange = [QUESTION, {"role": "assistant", "content": OPEN}]
        _, between, after = self.render(exchange * 2, {}).split(OPEN)
        closers = [token for token in self.tokenizer.tokenize(after) if token in self._added and token.strip()]
        # GLM closes no turn: its responses end with the header of the next speaker.
        candidates = closers or self.tokenizer.tokenize(between)[:2]
        declared = [token for token in candidates if token in self._stops]
        # Phi-3 ends a turn with one token and the text with another; only the first also ends earlier turns.
        recurring = [token for token in closers if token in between]
        both = [token for token in declared if token in recurring]
        return str(next(iter(both or recurring[-1:] or declared or closers[-1:]), self.tokenizer.eos_token))

    def _find_end_of_call(self) -> str:
        """Find the token that ends a tool call, such as GLM's <|observation|>."""
        call = _calls(OPEN)
        result = {"role": "tool", "content": CLOSE, "name": "f", "tool_call_id": call["tool_calls"][0]["id"]}
        between = self._tried([QUESTION, call, result]).partition(OPEN)[2].partition(CLOSE)[0]
        declared = [token for token in self.tokenizer.tokenize(between) if token in self._stops]
        final = self.tokenizer.tokenize(self._tried([QUESTION, call]).partition(OPEN)[2])[-1:]
        undeclared = [token for token in final if token in self._added and token in between and "</" not in token]
        return str(next(iter(declared or undeclared), self.end_of_turn))

    def _find_control_tokens(self) -> re.Pattern[str]:
        """Find the special tokens that structure a conversation, except reasoning tags, which data may contain."""
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        exchange = self._tried([{"role": "system", "content": "?"}, QUESTION, {"role": "assistant", "content": "?"}])
        written = {token for token in special if token in exchange and not re.search("think|channel", token)}
        return re.compile("|".join(map(re.escape, sorted(written | self._stops))))

    def _find_default_system(self) -> tuple[str, ...]:
        """Find the default system turn, and its text alone. Empty if the template has no default."""
        before, _, after = self._tried([{"role": "system", "content": OPEN}, QUESTION]).partition(OPEN)
        bare = self._tried([QUESTION])
        text = bare[len(before) : len(bare) - len(after)]
        if not (after and text.strip() and bare == before + text + after):
            return ()
        ending = re.match(rf"{re.escape(self.end_of_turn)}\s*", after)
        return (before.removeprefix(self.tokenizer.bos_token or "") + text + ending[0], text) if ending else (text,)

    def _find_reasoning_field(self) -> tuple[str | None, re.Pattern[str]]:
        """Find the message field that the template reads reasoning from, and the tags that it writes around it."""
        header = self._tried([QUESTION], prompt=True, enable_thinking=True)
        for field in thinking.FIELDS:
            text = self._tried([QUESTION, {"role": "assistant", "content": CLOSE, field: OPEN}], enable_thinking=True)
            if found := re.match(f"(?s)(.*){OPEN}(.*){CLOSE}", text.removeprefix(header)):
                opening, closing = (re.escape(part.strip()) for part in found.groups())
                has_own_tags = opening and closing and "think>" not in closing
                return field, re.compile(rf"(?s)\s*{opening}(.*?){closing}") if has_own_tags else thinking.INLINE
        return None, thinking.INLINE


@lru_cache(maxsize=8)
def _at_time(source: str, now: datetime) -> str:
    """Return the template with each `strftime_now` call replaced by its result at `now`."""
    return CLOCK.sub(lambda call: json.dumps(now.strftime(call[2]), ensure_ascii=False), source)


def _calls(*arguments: str) -> Message:
    contents = [f'{{"name": "f", "arguments": {{"a": "{argument}"}}}}' for argument in arguments]
    return for_template([{"role": "tool_call", "content": content} for content in contents])[0]
