"""Where the assistant's turns lie in a conversation that the chat template has rendered.

Searching for a response's text fails when a user quotes it, and rendering prefixes fails when the template rewrites
history. So the conversation is rendered a second time with marks on the neighbours of each response. The gap between
two marks holds one response: it starts after the turn's header and runs through the token that ends the turn.
"""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from swiftrl import thinking
from swiftrl.data.chat import CLOSE, OPEN, ChatTemplate, Settings
from swiftrl.data.media.tags import ANY_MARK, text_span
from swiftrl.data.rows import BadRow, Message, prompt_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_CACHED = 256  # generation prompts
END = "QJZswiftrlendZJQ"  # marks the end of a prompt's last message
DROPS_TEXT = "the chat template leaves out the text of an assistant turn, so that is not trained on"
DROPS_REASONING = "the chat template leaves out the reasoning of a turn in the loss. --preserve_thinking true keeps it"
OTHER_PROMPT = (
    "a turn in the loss does not start as the chat template's generation prompt does, so the model will be prompted "
    "otherwise than it was trained. Check that the data's reasoning suits the model and --enable_thinking"
)


@dataclass(frozen=True)
class Turn:
    message: int  # its index in the conversation
    start: int
    end: int
    problem: str | None = None  # what to warn the user of, if the turn is in the loss


@dataclass(frozen=True)
class Rendering:
    """A conversation under one template and its settings."""

    template: ChatTemplate
    messages: list[Message]
    settings: Settings
    add_empty_block: bool = False  # to a response without reasoning, as the generation prompt does with thinking off

    def turns(self) -> tuple[str, list[Turn]]:
        """Return the text through the last response, and its assistant turns. An opening greeting is not a turn."""
        responses = [index for index, message in enumerate(self.messages) if message["role"] == "assistant" and index]
        if not responses:
            return "", []
        whole, gaps = self._gaps(responses)
        last_round = len(prompt_of(self.messages[: responses[-1]]))
        text, done, turns = "", 0, []
        for index, (left, right) in zip(responses, gaps, strict=True):
            text += whole[done:left]
            gap, done = whole[left:right], right
            if index == responses[-1]:
                gap = self._as_last(index, gap)
            if self.settings.get("preserve_thinking") or index >= last_round:
                gap = self._as_generated(index, gap)
            start, _, end = self._span(index, gap)
            # As in ms-swift, a thinking model is not taught to leave its thinking empty.
            if self.template.has_thinking_tags and (empty := thinking.EMPTY_THINKING.match(gap[start:end])):
                start += empty.end()
            turns.append(Turn(index, len(text) + start, len(text) + end, self._problem(index, gap, whole)))
            text += gap
        return text, turns

    def prompt(self) -> str:
        """Return the text that a completion is sampled after."""
        template, messages = self.template, self.messages
        if not (self.settings.get("preserve_thinking") and any(map(template.has_reasoning, messages))):
            return template.render(messages, self.settings, prompt=True)
        marked = [*messages[:-1], _marked(messages[-1], "", END), {"role": "assistant", "content": "a"}]
        history = Rendering(template, marked, self.settings).turns()[0].rpartition(END)[0]
        return history + self._opening(len(messages), self.settings)[0]

    def _gaps(self, responses: list[int]) -> tuple[str, list[tuple[int, int]]]:
        messages = self.messages[: responses[-1] + 1]
        marked = [
            _marked(message, CLOSE if index - 1 in responses else "", OPEN if index + 1 in responses else "")
            for index, message in enumerate(messages)
        ]
        parts = re.split(f"({OPEN}|{CLOSE})", self.template.render(marked, self.settings))
        text = "".join(parts[::2])
        expected_marks = ([OPEN, CLOSE] * len(responses))[:-1]
        if parts[1::2] != expected_marks or text != self.template.render(messages, self.settings):
            raise BadRow("the assistant's turns cannot be found in the chat template's output")
        edges = [len("".join(parts[: index + 1 : 2])) for index in range(0, len(parts), 2)]
        return text, list(zip(edges[::2], edges[1::2], strict=False))

    def _after(self, index: int, settings: Settings, *following: Message) -> str:
        """Return what is rendered after the text of message `index - 1`: `following`, or else the generation prompt."""
        *history, last = self.messages[:index]
        messages = [*history, _marked(last, "", OPEN), *following]
        return self.template.render(messages, settings, prompt=not following).rpartition(OPEN)[2]

    def _opening(self, index: int, settings: Settings) -> list[str]:
        """Return the generation prompt, then its header (without a thinking block), then each token prefix of that."""
        last, cache = self.messages[index - 1], self.template.openings
        variables = {name: value for name, value in settings.items() if name != "tools"}
        key = repr((last["role"], last["content"][text_span(last["content"])[1] :], variables))
        if last["role"] == "tool":  # Gemma 4 writes the text beside a call after the tool's result
            key += next((m["content"] for m in reversed(self.messages[:index]) if "tool_calls" in m), "")
        if len(cache) > MAX_CACHED:
            cache.clear()
        if key not in cache:
            text = self._after(index, settings)
            header = thinking.FINAL_BLOCK.sub("", text)
            cuts = {0, len(header), *token_ends(self.template.tokenizer, header)[1]}
            cache[key] = [text, *(header[:cut] for cut in sorted(cuts, reverse=True))]
        return cache[key]

    def _start(self, index: int, gap: str) -> int:
        return len(next(part for part in self._opening(index, self.settings)[1:] if gap.startswith(part)))

    def _span(self, index: int, gap: str) -> tuple[int, int, int]:
        """Return where the response starts in `gap`, and where it ends without and with its end token."""
        start, message, pattern = self._start(index, gap), self.messages[index], self.template.stop_pattern
        quoted = len(pattern.findall(message["content"]))
        if stops := list(pattern.finditer(gap, start)):
            return start, *stops[min(quoted, len(stops) - 1)].span()
        # An earlier turn may close with no token, or with one that never ends a completion. That gets no loss.
        reasoning, answer = self.template.split(message)
        after = gap.index(reasoning, start) + len(reasoning) if reasoning in gap[start:] else start
        end = max(gap.find(answer, after), after) + len(answer)
        return start, end, end

    def _as_last(self, index: int, gap: str) -> str:
        """Return the last turn as the model must generate it: some templates drop its reasoning, or its end token."""
        template, message = self.template, self.messages[index]
        content, opening = message["content"], self._opening(index, self.settings)
        if "</think>" in content and not _holds(gap, self.template.split(message)[0]) and "tool_calls" not in message:
            lead = opening[0] if opening[0].rstrip().endswith("<think>") else opening[1]
            content = content if lead == opening[1] else content.lstrip().removeprefix("<think>").lstrip("\n")
            return lead + content + template.end_of_turn
        stops = template.stop_pattern
        if len(stops.findall(gap, self._start(index, gap))) <= len(stops.findall(content)):
            return gap + (template.end_of_call if "tool_calls" in message else template.end_of_turn)
        return gap

    def _as_generated(self, index: int, gap: str) -> str:
        """Restore the reasoning, or the empty thinking block, that a template drops from a turn which others follow."""
        message, (start, end, _) = self.messages[index], self._span(index, gap)
        if reasoning := self.template.split(message)[0]:
            if not _holds(gap, reasoning):
                own = self._as_last(index, self._after(index, self.settings, message))
                return gap[:start] + own[slice(*self._span(index, own)[:2])] + gap[end:]
        elif self.add_empty_block and not thinking.EMPTY_THINKING.match(gap[start:]):
            prompt = self._opening(index, self.settings | {"enable_thinking": False})[0]
            return gap[:start] + thinking.empty_block(prompt) + gap[start:]
        return gap

    def _problem(self, index: int, gap: str, whole: str) -> str | None:
        template, message = self.template, self.messages[index]
        (reasoning, answer), (prompt, header, *_) = template.split(message), self._opening(index, self.settings)
        if not _holds(whole if "tool_calls" in message else gap, answer):
            return DROPS_TEXT
        if not _holds(gap, reasoning):
            return DROPS_REASONING
        # Among turns that have reasoning, a turn that has none is an example of thinking switched off.
        may_be_off = thinking.empty_block(prompt) or any(map(template.has_reasoning, self.messages))
        if may_be_off and thinking.EMPTY_THINKING.match(gap.removeprefix(header)):
            return None
        return None if _squeezed(gap).startswith(_squeezed(prompt)) else OTHER_PROMPT


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _holds(text: str, part: str) -> bool:
    """Whether `text` contains `part`, apart from white space and image placeholders, which templates change."""
    return part in text or all(_squeezed(fragment) in _squeezed(text) for fragment in ANY_MARK.split(part)[::2])


def _marked(message: Message, before: str, after: str) -> Message:
    """Put marks around a message's text: inside white space, which templates trim, and images, which they move."""
    content = message["content"]
    start, end = text_span(content)
    return {**message, "content": content[:start] + before + content[start:end] + after + content[end:]}


def token_ends(tokenizer: "PreTrainedTokenizerBase", text: str) -> tuple[list[int], list[int]]:
    """Return a text's token ids, and the character offset at which each ends."""
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]
