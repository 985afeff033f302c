"""Rows as the token ids that each method trains on, within the length limit."""

import pickle
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from swiftrl import thinking
from swiftrl.data.chat import ChatTemplate
from swiftrl.data.media.sources import with_found_paths
from swiftrl.data.media.tags import kinds_in
from swiftrl.data.rows import MEDIA, BadRow, Message, Row, Unfit, is_document, prompt_of
from swiftrl.data.tools import for_template
from swiftrl.data.truncate import Tokens, fit, split, text_room, within_limit
from swiftrl.data.turns import Rendering, Turn, token_ends
from swiftrl.errors import UserError
from swiftrl.options.loss_scale import parse_loss_scale, weighted_spans
from swiftrl.options.method_table import METHOD_TABLE

if TYPE_CHECKING:  # these import torch
    from transformers import PreTrainedTokenizerBase

    from swiftrl.data.media.multimodal import MultimodalEncoder
    from swiftrl.data.media.specs import RowSpecs

IGNORED = -100  # the label of a token that has no loss
UNLIMITED = 2**31 - 1  # the context size of a model that states none
OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
DROPS_SYSTEM = "the chat template leaves out the system prompt. Put it in the first user message"
SPELLS_CONTROL = "the text spells one of the chat template's control tokens, and the model reads it as that token"

Example = dict[str, Any]


def check_media(columns: Collection[str], location: str, multimodal: "MultimodalEncoder | None") -> None:
    """Refuse media that the model cannot take. Training on the text alone would look fine and learn the wrong thing."""
    taken = multimodal.processing.tokens if multimodal else {}
    if "audios" in columns and "audio" not in taken:
        raise UserError(f"{location} has audio, which --model does not take. Give an audio-language model.")
    if set(columns) - {"audios"} and "image" not in taken:
        takes = "text and audio" if taken else "text"
        raise UserError(
            f"{location} has images or video, and --model takes only {takes}. Give a vision-language model."
        )


@dataclass
class Encoder:
    tokenizer: "PreTrainedTokenizerBase"
    template: ChatTemplate | None  # None joins the messages as plain text
    loss_scale: str
    max_length: int
    truncation: str
    enable_thinking: bool | None = None
    response_prefix: str | None = None
    multimodal: "MultimodalEncoder | None" = None  # for a vision-language model
    preserve_thinking: bool | None = None
    add_non_thinking_prefix: bool = True
    is_at_context: bool = False  # the model's context sets `max_length`, and --max_length cannot raise it

    def __post_init__(self) -> None:
        self._base, self._modifiers = parse_loss_scale(self.loss_scale)
        # What the tokenizer puts before a text, such as BOS. Chat templates write theirs themselves.
        bare, with_special = (self.tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        self.leading_ids: list[int] = with_special[: with_special.index(bare[0])]

    def encode(self, row: Row, method: str) -> list[Example]:
        """Return one example, or several if the row is split. Each has `tokens` (its size), `truncated`, `problems`."""
        try:
            return self._encode(row, method)
        except Unfit as problem:
            if not self.is_at_context:
                raise
            limit = f"the {self.max_length:,} tokens that fit in the model's context"
            raise Unfit(str(problem).replace(f"--max_length {self.max_length}", limit), problem.path) from None

    def _encode(self, row: Row, method: str) -> list[Example]:
        check_media(row.fields.keys() & MEDIA, f"{row.file}:{row.line}", self.multimodal)
        row = within_limit(with_found_paths(row), self.max_length, self.truncation, self._count_tokens)
        specs = self.multimodal.specs(row) if self.multimodal else {}
        method_spec = METHOD_TABLE[method]
        if method_spec.rows == "prompts":
            return [self._prompt(row, specs)]
        if method_spec.has_score_head:
            return [self._pair(row, specs, whole=True) | {"margin": row.fields.get("margin", 0.0)}]
        if method_spec.rows == "pairs":
            return [self._pair(row, specs)]
        examples = self._supervised(row, specs)
        if method != "sft" and examples[0]["weights"]:
            raise BadRow("a message has a `loss_scale`, which is for sft")
        return [examples[0] | {"label": row.fields["label"]}] if method_spec.rows == "labelled" else examples

    def for_reward_model(self, row: Row) -> Example:
        """Encode a conversation for a reward model to score. If it is too long, its end is kept."""
        specs = self.multimodal.specs(row) if self.multimodal else {}
        tokens, media = self._tokens(row, row.messages, specs, whole=True)
        if len(tokens) > self.max_length:
            (tokens,) = fit([tokens], self.max_length, "left")
        return {"input_ids": tokens.ids, "media": media}

    def _supervised(self, row: Row, specs: "RowSpecs") -> list[Example]:
        whole, media = self._tokens(row, row.messages, specs)
        parts = [whole]
        if truncated := len(whole) > self.max_length:
            is_split = self.truncation == "split"
            parts = split(whole, self.max_length) if is_split else fit(parts, self.max_length, self.truncation)
        return [
            {
                "input_ids": part.ids,
                "labels": _labels(part),
                "weights": part.weights if set(part.weights) - {0, 1} else [],
                "media": media,
                "tokens": len(part),
                "truncated": truncated and part is parts[0],
                "problems": whole.problems,
                "thinks": whole.thinks,
            }
            for part in parts
        ]

    def _pair(self, row: Row, specs: "RowSpecs", whole: bool = False) -> Example:
        chosen, media = self._tokens(row, row.messages, specs, whole=whole)
        rejected, rejected_media = self._tokens(row, row.rejected or row.messages, specs, rejected=True, whole=whole)
        pair = [chosen, rejected]
        if chosen.ids == rejected.ids and media == rejected_media:
            raise BadRow("the two responses have the same tokens")
        if set(pair[0].weights + pair[1].weights) - {0, 1}:
            raise BadRow("a message has a `loss_scale`, which is for sft")
        truncated = max(map(len, pair)) > self.max_length
        chosen, rejected = fit(pair, self.max_length, self.truncation) if truncated else pair
        if chosen.ids == rejected.ids and media == rejected_media:
            raise Unfit("truncation makes the two responses equal")
        return {
            "input_ids": chosen.ids,
            "labels": _labels(chosen),
            "rejected_ids": rejected.ids,
            "rejected_labels": _labels(rejected),
            "media": media,
            "rejected_media": rejected_media,
            "tokens": len(chosen) + len(rejected),
            "problems": pair[0].problems | pair[1].problems,
            "thinks": pair[0].thinks,
            "truncated": truncated,
        }

    def _prompt(self, row: Row, specs: "RowSpecs") -> Example:
        vlm_prompt = self.multimodal.prompt(row, row.messages, specs) if self.multimodal else None
        messages = for_template(vlm_prompt.messages if vlm_prompt else row.messages)
        text, prefix, empty_thinking = self.prompt_text(row, messages)
        expansion = None
        if self.multimodal and vlm_prompt:
            expansion = self.multimodal.expand(row, text, vlm_prompt.specs, self.max_length)
        ids, ends = self._ids((expansion.text if expansion else text) + prefix, lead=not self.template)
        if not ids:
            raise BadRow("the prompt is empty")
        if truncated := len(ids) > self.max_length:
            if self.truncation == "delete":
                raise Unfit(f"it is longer than --max_length {self.max_length}")
            media = _with_neighbours(_positions(expansion.spans if expansion else [], ends), len(ids))
            room = text_room([Tokens(ids, [], media)], self.max_length)
            kept = [position for position in range(len(ids)) if position not in media][-room:]
            ids = [ids[position] for position in sorted({*kept, *media})]
        return {
            "prompt": ids,
            "prefix": prefix,
            "empty_thinking": empty_thinking,
            "problems": self._problems(messages),
            # The row is stored pickled, so that its columns reach the rewards with their own types.
            "row": pickle.dumps(replace(row, columns=row.columns | vlm_prompt.columns) if vlm_prompt else row),
            "media": expansion and expansion.stored,
            "tokens": len(ids),
            "truncated": truncated,
        }

    def prompt_text(self, row: Row, messages: list[Message]) -> tuple[str, str, str]:
        """The text to sample after, in two parts, of which rewards see the second; and any empty thinking block."""
        prefix = self.response_prefix or ""
        if not self.template:
            return self._plain_turns(messages)[0], prefix, ""
        text = self._rendering(row, messages, is_prompt=True).prompt()
        empty_thinking = thinking.empty_block(text)
        # Some templates end the prompt with <think>. Rewards expect that tag in the completion.
        if (opened := OPEN_THOUGHT.search(text[-20:])) and not messages[-1]["content"].endswith(opened[0]):
            text = text.removesuffix(opened[0])
            prefix = prefix if prefix.startswith("<think>") else opened[0] + prefix
        return text, prefix, empty_thinking

    def prompt_ids(self, text: str) -> list[int]:
        return self._ids(text, lead=not self.template)[0]

    def _count_tokens(self, text: str) -> int:
        return len(token_ends(self.tokenizer, text)[0])

    def _ids(self, text: str, lead: bool, starts: Iterable[int] = ()) -> tuple[list[int], list[int]]:
        """Return a text's token ids, and the character offset at which each ends.

        `lead` adds the tokenizer's leading tokens, such as BOS. `starts` are the offsets at which responses begin.
        """
        ids, ends = token_ends(self.tokenizer, text)
        # A response's leading newline must not merge with the header's, which is the last token of a prompt.
        if cuts := sorted({start for start in starts if text[start - 1 : start] == "\n"}.difference(ends)):
            ids, ends = [], []
            for first, last in pairwise([0, *cuts, len(text)]):
                more, offsets = token_ends(self.tokenizer, text[first:last])
                ids, ends = ids + more, ends + [first + offset for offset in offsets]
        # A processor adds BOS where the template has not: LLaVA's relies on that. Plain text may spell its own.
        if (lead or self.multimodal) and ids[: len(self.leading_ids)] != self.leading_ids:
            return self.leading_ids + ids, [0] * len(self.leading_ids) + ends
        return ids, ends

    def _rendering(
        self, row: Row, messages: list[Message], is_prompt: bool = False, as_it_is: bool = False
    ) -> Rendering:
        """Set up a rendering with ms-swift's thinking defaults, or without them (`as_it_is`) for a reward model."""
        template = self.template
        assert template
        template.require_tool_syntax(f"{row.file}:{row.line}", messages, "tools" in row.fields)
        given = {"enable_thinking": self.enable_thinking, "preserve_thinking": self.preserve_thinking}
        settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        settings |= {**row.fields.get("chat_template_kwargs", {}), "tools": row.fields.get("tools")}
        messages, last_round = template.adapted(messages), len(prompt_of(messages))
        if not as_it_is:
            learns_earlier = self._base != "last_round" or any(m.get("loss") for m in messages[:last_round])
            if learns_earlier and not is_prompt:
                settings.setdefault("preserve_thinking", True)
            # Thinking is off unless a response in the loss has reasoning. Both sides of a pair get the same prompt.
            responses = messages[0 if settings.get("preserve_thinking") else last_round :]
            responses += template.adapted(_last_responses(row))
            if template.has_thinking_switch:
                # As in ms-swift, a --response_prefix replaces the empty thinking block.
                thinks = bool(self.response_prefix) if is_prompt else any(map(template.has_reasoning, responses))
                settings.setdefault("enable_thinking", thinks)
        if "preserve_thinking" in settings:
            settings.setdefault("clear_thinking", not settings["preserve_thinking"])  # GLM's name for its opposite
        if settings.get("preserve_thinking") is False and template.keeps_earlier_reasoning:
            messages[:last_round] = map(template.without_reasoning, messages[:last_round])
        return Rendering(template, messages, settings, self.add_non_thinking_prefix and not as_it_is)

    def _problems(self, messages: list[Message]) -> frozenset[str]:
        if not self.template or is_document(messages):
            return frozenset()
        has_system = messages[0]["role"] == "system" and messages[0]["content"]
        found = {
            DROPS_SYSTEM: has_system and self.template.drops_system,
            SPELLS_CONTROL: any(self.template.control_pattern.search(message["content"]) for message in messages),
        }
        return frozenset(problem for problem, present in found.items() if present)

    def _tokens(
        self, row: Row, conversation: list[Message], specs: "RowSpecs", rejected: bool = False, whole: bool = False
    ) -> tuple[Tokens, bytes | None]:
        """Tokenise through the last assistant turn. Also return the pickled media specs, for the data loader.

        With `whole`, the text is exactly what the template renders, to its last character, as reward models expect.
        """
        vlm_prompt = self.multimodal.prompt(row, conversation, specs, rejected) if self.multimodal else None
        messages = for_template(vlm_prompt.messages if vlm_prompt else conversation)
        chat = None if is_document(conversation) else self.template
        rendering = self._rendering(row, messages, as_it_is=whole) if chat else None
        text, turns = rendering.turns() if rendering else self._plain_turns(messages)
        if whole and rendering and turns:
            text = rendering.template.render(rendering.messages, rendering.settings)
            turns[-1] = Turn(turns[-1].message, min(turns[-1].start, len(text) - 1), len(text))
        spans, stored = [], None
        if self.multimodal and vlm_prompt and turns:
            shown = vlm_prompt.specs[: len(list(kinds_in(messages[: turns[-1].message + 1])))]
            expansion = self.multimodal.expand(row, text[: turns[-1].end], shown, self.max_length)
            text, spans, stored = expansion.text + text[turns[-1].end :], expansion.spans, expansion.stored
            turns = [replace(t, start=expansion.moved(t.start), end=expansion.moved(t.end)) for t in turns]
        ids, ends = self._ids(text, lead=not chat, starts=[turn.start for turn in turns if chat and not whole])
        weights = self._weights(text, ends, messages, turns)
        media = _positions(spans, ends)
        for position in media:
            weights[position] = 0.0
        responses = [_token_span(turn, ends) for turn in turns]
        in_loss = [turn for turn, span in zip(turns, responses, strict=True) if any(weights[span.start : span.stop])]
        problems = self._problems(messages) | {turn.problem for turn in in_loss if turn.problem and not whole}
        tokens = Tokens(
            ids[: len(weights)], weights, _with_neighbours(media, len(weights)),
            frozenset(position for span in responses for position in span), problems,
            thinks=bool(rendering and rendering.settings.get("enable_thinking")),
        )  # fmt: skip
        if not tokens.has_target:
            raise BadRow("the row has no token to learn")
        return tokens, stored

    def _weights(self, text: str, ends: list[int], messages: list[Message], turns: list[Turn]) -> list[float]:
        weights, last = [float(self._base == "all")] * len(ends), 0
        last_round = len(prompt_of(messages[: turns[-1].message])) if turns else 0
        for turn in turns:
            span = _token_span(turn, ends)
            first, last = span.start, span.stop
            message = messages[turn.message]
            in_loss = message.get("loss", self._base != "last_round" or turn.message >= last_round)
            weights[first:last] = [in_loss * float(message.get("loss_scale", 1))] * (last - first)
            if "loss_scale" in message:  # the message's own weight overrides the modifiers
                continue
            question = messages[turn.message - 1]["content"]
            for modifier in self._modifiers:
                for start, end, weight in weighted_spans(text[turn.start : turn.end], question, modifier):
                    stop = min(bisect_right(ends, turn.start + end), last - 1)  # the end-of-turn token keeps its weight
                    for position in range(bisect_right(ends, turn.start + start), stop):
                        weights[position] *= weight
        return weights[:last]

    def _plain_turns(self, messages: list[Message]) -> tuple[str, list[Turn]]:
        text, turns = "", []
        for index, message in enumerate(messages):
            if "tool_calls" in message:
                raise BadRow("tool calls need a chat template")
            start = len(text)
            if reasoning := message.get("reasoning_content"):
                text += f"<think>\n{reasoning.strip()}\n</think>\n\n"
            text += self.multimodal.with_placeholders(message["content"]) if self.multimodal else message["content"]
            if message["role"] == "assistant":
                if not message["content"].endswith(self.tokenizer.eos_token):
                    text += self.tokenizer.eos_token
                turns.append(Turn(index, start, len(text)))
        return text, turns


def _last_responses(row: Row) -> list[Message]:
    """Return the messages after the last user turn, on both sides of a pair."""
    sides = [for_template(side) for side in (row.messages, row.rejected or [])]
    return [message for side in sides for message in side[len(prompt_of(side)) :]]


def _token_span(turn: Turn, ends: list[int]) -> range:
    """Return the positions of a turn's tokens. The several tokens of one character all end at the same offset."""
    last_end = ends[min(bisect_left(ends, turn.end), len(ends) - 1)]
    return range(bisect_right(ends, turn.start), bisect_right(ends, last_end))


def _positions(spans: list[tuple[int, int]], ends: list[int]) -> set[int]:
    """Return the positions of the tokens that end within the given spans of characters."""
    return {position for start, end in spans for position in range(bisect_right(ends, start), bisect_right(ends, end))}


def _with_neighbours(positions: set[int], length: int) -> frozenset[int]:
    """Add each position's neighbours: a template may wrap an image in tokens, which also keep two images apart."""
    return frozenset(position + step for position in positions for step in (-1, 0, 1) if 0 <= position + step < length)


def _labels(tokens: Tokens) -> list[int]:
    labels = [token if weight else IGNORED for token, weight in zip(tokens.ids, tokens.weights, strict=True)]
    return [IGNORED, *labels[1:]]
