"""Rows as the token ids that each method trains on, within the length limit."""

import pickle
import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Any

from swiftrl.data.chat import ChatTemplate, Turn, token_ends
from swiftrl.data.rows import MEDIA, PAIR_METHODS, SAMPLING_METHODS, BadRow, Message, Row, Unfit, is_document, prompt_of
from swiftrl.data.tools import for_template
from swiftrl.data.truncate import Tokens, fit, split
from swiftrl.data.weights import parse_loss_scale, weighted_spans
from swiftrl.errors import UserError

IGNORED = -100  # the label of a token that is not learnt
OPEN_THOUGHT = re.compile(r"<think>\s*\Z")

Example = dict[str, Any]


def media_error(place: str) -> UserError:
    """Training on the text alone would look fine and learn the wrong thing."""
    return UserError(f"{place} has images, video or audio, and training on those is not built yet. Use text-only rows.")


@dataclass
class Encoder:
    tokenizer: Any
    template: ChatTemplate | None  # None joins the messages as plain text
    loss_scale: str
    max_length: int
    truncation: str
    enable_thinking: bool | None = None
    response_prefix: str | None = None

    def __post_init__(self) -> None:
        self._base, self._modifiers = parse_loss_scale(self.loss_scale)
        # What the tokenizer puts before a text, such as BOS. Chat templates write theirs themselves.
        bare, dressed = (self.tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        self._lead: list[int] = dressed[: dressed.index(bare[0])]

    def encode(self, row: Row, method: str) -> list[Example]:
        """One example, unless the row is split. Each has `tokens`, its size, and `truncated`."""
        if any(name in row.fields for name in MEDIA):
            raise media_error(f"{row.file}:{row.line}")
        if method in SAMPLING_METHODS:
            return [self._prompt(row)]
        return [self._pair(row)] if method in PAIR_METHODS else self._supervised(row)

    def _supervised(self, row: Row) -> list[Example]:
        parts = [self._tokens(row, row.messages)]
        if truncated := len(parts[0]) > self.max_length:
            parts = (
                split(parts[0], self.max_length)
                if self.truncation == "split"
                else fit(parts, self.max_length, self.truncation)
            )
        return [
            {
                "input_ids": part.ids,
                "labels": _labels(part),
                "weights": part.weights if set(part.weights) - {0, 1} else [],
                "tokens": len(part),
                "truncated": truncated and part is parts[0],
            }
            for part in parts
        ]

    def _pair(self, row: Row) -> Example:
        assert row.rejected is not None
        pair = [self._tokens(row, messages) for messages in (row.messages, row.rejected)]
        if pair[0].ids == pair[1].ids:
            raise BadRow("the two replies have the same tokens")
        if set(pair[0].weights + pair[1].weights) - {0, 1}:
            raise BadRow("a message has a `loss_scale`, which is for sft")
        truncated = max(map(len, pair)) > self.max_length
        chosen, rejected = fit(pair, self.max_length, self.truncation) if truncated else pair
        return {
            "input_ids": chosen.ids,
            "labels": _labels(chosen),
            "rejected_ids": rejected.ids,
            "rejected_labels": _labels(rejected),
            "tokens": len(chosen) + len(rejected),
            "truncated": truncated,
        }

    def _prompt(self, row: Row) -> Example:
        messages, prefix = for_template(row.messages), self.response_prefix or ""
        if self.template:
            text = self.template.render(messages, self._settings(row, messages), prompt=True)
            # Some templates open the model's thought for it. Rewards expect that tag in the completion.
            if (opened := OPEN_THOUGHT.search(text[-20:])) and not messages[-1]["content"].endswith(opened[0]):
                text = text.removesuffix(opened[0])
                prefix = prefix if prefix.startswith("<think>") else opened[0] + prefix
        else:
            text = self._plain_turns(messages)[0]
        ids = ([] if self.template else self._lead) + token_ends(self.tokenizer, text + prefix)[0]
        if not ids:
            raise BadRow("the prompt is empty")
        if (truncated := len(ids) > self.max_length) and self.truncation == "delete":
            raise Unfit(f"it is longer than --max_length {self.max_length}")
        ids = ids[-self.max_length :]
        # The row travels pickled, so that its columns reach the rewards with their own types.
        return {"prompt": ids, "prefix": prefix, "row": pickle.dumps(row), "tokens": len(ids), "truncated": truncated}

    def _settings(self, row: Row, messages: list[Message]) -> dict[str, Any]:
        assert self.template
        self.template.require_tool_syntax(f"{row.file}:{row.line}", messages, "tools" in row.fields)
        settings = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return {**settings, **row.fields.get("chat_template_kwargs", {}), "tools": row.fields.get("tools")}

    def _tokens(self, row: Row, conversation: list[Message]) -> Tokens:
        """Through the end of the last assistant turn."""
        messages = for_template(conversation)
        chat = None if is_document(conversation) else self.template
        text, turns = chat.turns(messages, self._settings(row, messages)) if chat else self._plain_turns(messages)
        ids, ends = token_ends(self.tokenizer, text)
        lead = [] if chat else self._lead
        ids, ends = lead + ids, [0] * len(lead) + ends
        weights, last = [float(self._base == "all")] * len(ids), 0
        last_round = len(prompt_of(messages[: turns[-1].message])) if turns else 0
        for turn in turns:
            # One character can take several tokens, which then end at the same place.
            first, last = (
                bisect_right(ends, turn.start),
                bisect_right(ends, ends[min(bisect_left(ends, turn.end), len(ends) - 1)]),
            )
            message = messages[turn.message]
            learnt = message.get("loss", self._base != "last_round" or turn.message >= last_round)
            weights[first:last] = [learnt * float(message.get("loss_scale", 1))] * (last - first)
            for modifier in [] if "loss_scale" in message else self._modifiers:
                question = messages[turn.message - 1]["content"]
                for start, end, weight in weighted_spans(text[turn.start : turn.end], question, modifier):
                    # The token that ends the turn keeps its weight.
                    for place in range(
                        bisect_right(ends, turn.start + start), min(bisect_right(ends, turn.start + end), last - 1)
                    ):
                        weights[place] *= weight
        tokens = Tokens(ids, weights)[:last]
        if not tokens.has_target:
            raise BadRow("the row has no token to learn")
        return tokens

    def _plain_turns(self, messages: list[Message]) -> tuple[str, list[Turn]]:
        text, turns = "", []
        for index, message in enumerate(messages):
            if "tool_calls" in message:
                raise BadRow("tool calls need a chat template")
            start = len(text)
            text += message["content"]
            if message["role"] == "assistant":
                text += "" if message["content"].endswith(self.tokenizer.eos_token) else self.tokenizer.eos_token
                turns.append(Turn(index, start, len(text)))
        return text, turns


def _labels(tokens: Tokens) -> list[int]:
    return [
        IGNORED,
        *(token if weight else IGNORED for token, weight in zip(tokens.ids[1:], tokens.weights[1:], strict=True)),
    ]
