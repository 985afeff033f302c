"""Where the assistant's turns lie in a conversation that the tokenizer's own chat template has rendered.

Searching for a reply's text fails when a user quotes it, and rendering prefixes fails when the template rewrites
history. So the conversation is rendered a second time with marks on the neighbours of each reply. The gap between
two marks holds one reply: it starts after the generation prompt and runs through the token that ends the turn.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from swiftrl.data.media.tags import ANY_MARK, KINDS, as_blocks, text_span
from swiftrl.data.rows import BadRow, Message
from swiftrl.data.weights import EMPTY_THINKING
from swiftrl.errors import UserError, first_line

# Letters only, so that a template's escaping or trimming leaves them alone.
OPEN, CLOSE = "QJZswiftrlopenZJQ", "QJZswiftrlcloseZJQ"

Settings = dict[str, Any]  # the template's variables: tools, enable_thinking and so on


@dataclass(frozen=True)
class Turn:
    message: int  # its index in the conversation
    start: int
    end: int


class ChatTemplate:
    def __init__(self, tokenizer: Any, stop_ids: Iterable[int], spelt: Callable[[str], str] | None = None) -> None:
        """`stop_ids` are those that the model declares. The template's own end of turn is added to them.

        `spelt` is for a vision-language model: it writes the placeholders, if the template cannot.
        """
        self.tokenizer, self._spelt = tokenizer, spelt
        self._needs_blocks = bool(spelt) and not self._written(OPEN)
        text_alone = self._written(as_blocks(OPEN)) if spelt else None
        # The marks that the template writes a placeholder for, given a block.
        self._as_blocks = {
            mark for mark in KINDS if text_alone and self._written(as_blocks(OPEN + mark)) not in (None, text_alone)
        }
        self._added = set(tokenizer.get_added_vocab())
        # Some tokenizers have a second template for rows with tools.
        self.source: str = tokenizer.get_chat_template(tools=[{}])
        self._stops = {tokenizer.convert_ids_to_tokens(token) for token in stop_ids} - {None}
        self._openings: dict[str, list[str]] = {}
        self._end_of_turn = self._find_end_of_turn()
        self._stops.add(self._end_of_turn)
        self._stop_pattern = re.compile("|".join(re.escape(stop) for stop in sorted(self._stops, reverse=True)))

    @property
    def stop_ids(self) -> list[int]:
        return sorted(self.tokenizer.convert_tokens_to_ids(list(self._stops)))

    def require_tool_syntax(self, place: str, messages: list[Message], has_tools: bool) -> None:
        """A template drops what it does not know without a word."""
        has_calls = any("tool_calls" in message for message in messages)
        if (has_tools and "tools" not in self.source) or (has_calls and "tool_calls" not in self.source):
            raise UserError(
                f"{place} has tools, and the chat template cannot write them. "
                "Give --chat_template a Jinja file or a model that can."
            )

    def render(self, messages: list[Message], settings: Settings, prompt: bool = False) -> str:
        if self._spelt:
            messages = [message | {"content": self._content(message["content"])} for message in messages]
        return self._render(messages, settings, prompt)

    def _content(self, content: str) -> Any:
        spelt = self._spelt or str
        content = ANY_MARK.sub(lambda mark: mark[0] if mark[0] in self._as_blocks else spelt(mark[0]), content)
        return as_blocks(content) if self._needs_blocks or ANY_MARK.search(content) else content

    def _written(self, content: Any) -> str | None:
        """Given the wrong kind of content, a template raises, leaves it out, or prints it as Python does."""
        try:
            text = self._render([{"role": "user", "content": content}], {}, prompt=False)
        except BadRow:
            return None
        return text if OPEN in text and "'type'" not in text else None

    def _render(self, messages: list[Message], settings: Settings, prompt: bool) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt, **settings)
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the chat template refuses the row ({first_line(error)})") from None

    def turns(self, messages: list[Message], settings: Settings) -> tuple[str, list[Turn]]:
        """The rendered text, and its assistant turns. A greeting that nothing precedes is not one of them."""
        replies = [i for i, message in enumerate(messages) if message["role"] == "assistant" and i]
        if not replies:
            return "", []
        messages = messages[: replies[-1] + 1]
        text, gaps = self._gaps(messages, replies, settings)
        turns = []
        for index, (left, right) in zip(replies, gaps, strict=True):
            gap, content = text[left:right], messages[index]["content"]
            opening = self._opening(messages[:index], settings)
            start = len(next(part for part in opening if gap.startswith(part)))
            if index == replies[-1]:
                gap, start = self._completed(gap, start, opening[0], messages[index])
                text = text[:left] + gap
            end = self._end(gap, start, content)
            # As in ms-swift, a thinking model is not taught to leave its thinking empty.
            if "</think>" in self.source and (empty := EMPTY_THINKING.match(gap[start:end])):
                start += empty.end()
            turns.append(Turn(index, left + start, left + end))
        return text, turns

    def _gaps(
        self, messages: list[Message], replies: list[int], settings: Settings
    ) -> tuple[str, list[tuple[int, int]]]:
        marked = [
            _marked(message, CLOSE * (index - 1 in replies), OPEN * (index + 1 in replies))
            for index, message in enumerate(messages)
        ]
        pieces = re.split(f"({OPEN}|{CLOSE})", self.render(marked, settings))
        text = "".join(pieces[::2])
        if pieces[1::2] != ([OPEN, CLOSE] * len(replies))[:-1] or text != self.render(messages, settings):
            raise BadRow("the assistant's turns cannot be found in the chat template's output")
        edges = [len("".join(pieces[: index + 1 : 2])) for index in range(0, len(pieces), 2)]
        return text, list(zip(edges[::2], edges[1::2], strict=False))

    def _opening(self, history: list[Message], settings: Settings) -> list[str]:
        """What stands between the last message and a sampled reply, then that text a token shorter, and so on."""
        last = history[-1]
        variables = {name: value for name, value in settings.items() if name != "tools"}
        key = repr((last["role"], _outside_text(last["content"]), variables))
        if key not in self._openings:
            text = self.render([*history[:-1], _marked(last, "", OPEN)], settings, prompt=True).rpartition(OPEN)[2]
            cuts = {0, len(text), *token_ends(self.tokenizer, text)[1]}
            self._openings[key] = [text[:cut] for cut in sorted(cuts, reverse=True)]
        return self._openings[key]

    def _completed(self, gap: str, start: int, opening: str, message: Message) -> tuple[str, int]:
        """The last turn as the model must produce it: some templates drop its reasoning, or its end token."""
        content = message["content"]
        reasoning = content.rpartition("</think>")[0].replace("<think>", "").strip()
        if reasoning and reasoning not in gap and "tool_calls" not in message:
            if opening.rstrip().endswith("<think>"):
                content = content.lstrip().removeprefix("<think>").lstrip("\n")
            return opening + content + self._end_of_turn, len(opening)
        if len(self._stop_pattern.findall(gap, start)) <= len(self._stop_pattern.findall(content)):
            return gap + self._end_of_turn, start
        return gap, start

    def _end(self, gap: str, start: int, content: str) -> int:
        quoted = len(self._stop_pattern.findall(content))
        if stops := list(self._stop_pattern.finditer(gap, start)):
            return stops[min(quoted, len(stops) - 1)].end()
        # An earlier turn may close with a token that never ends a sampled reply, or with none.
        tail = content.rpartition("</think>")[2].strip()
        end = max(gap.find(tail, start), start) + len(tail)
        closer = next(iter(self.tokenizer.tokenize(gap[end:])), "")
        return end + len(closer) if closer in self._added and gap.startswith(closer, end) else end

    def _find_end_of_turn(self) -> str:
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": OPEN}]
        _, between, after = self.render(exchange * 2, {}).split(OPEN)
        closers = [token for token in self.tokenizer.tokenize(after) if token in self._added and token.strip()]
        # GLM closes no turn: its replies end with the header of the next speaker.
        candidates = closers or self.tokenizer.tokenize(between)[:2]
        declared = [token for token in candidates if token in self._stops]
        # Phi-3 ends a turn with one token and the text with another; only the first also ends earlier turns.
        recurring = [token for token in closers if token in between]
        both = [token for token in declared if token in recurring]
        return str(next(iter(both or recurring[-1:] or declared or closers[-1:]), self.tokenizer.eos_token))


def _marked(message: Message, before: str, after: str) -> Message:
    """Marks go inside the white space, which templates often trim, and inside any pictures, which they may move."""
    content = message["content"]
    start, end = text_span(content)
    return {**message, "content": content[:start] + before + content[start:end] + after + content[end:]}


def _outside_text(content: str) -> str:
    return content[text_span(content)[1] :]


def token_ends(tokenizer: Any, text: str) -> tuple[list[int], list[int]]:
    """The ids of a text, and the character at which each ends."""
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]
