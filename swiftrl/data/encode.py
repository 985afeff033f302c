"""Rows as the token ids that each method trains on, within the length limit."""

import pickle
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from swiftrl.data import thinking
from swiftrl.data.chat import ChatTemplate
from swiftrl.data.media.sources import with_found_paths
from swiftrl.data.media.tags import kinds_in
from swiftrl.data.rows import MEDIA, PAIR_METHODS, SAMPLING_METHODS, BadRow, Message, Row, Unfit, is_document, prompt_of
from swiftrl.data.tools import for_template
from swiftrl.data.truncate import Tokens, fit, split, text_room, within_limit
from swiftrl.data.turns import Rendering, Turn, token_ends
from swiftrl.data.weights import parse_loss_scale, weighted_spans
from swiftrl.errors import UserError

if TYPE_CHECKING:  # they import torch
    from swiftrl.data.media.multimodal import MultimodalEncoder
    from swiftrl.data.media.specs import MediaSpec

IGNORED = -100  # the label of a token that is not learnt
OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
DROPS_SYSTEM = "the chat template leaves out the system prompt. Put it in the first user message"
SPELLS_CONTROL = "the text spells one of the chat template's control tokens, and the model reads it as that token"

Example = dict[str, Any]


def check_media(audio_place: str | None, media_place: str | None, is_vlm: bool) -> None:
    """Training on the text alone would look fine and learn the wrong thing."""
    if audio_place:
        raise UserError(f"{audio_place} has audio, and training on audio is not built. Leave out such rows.")
    if media_place and not is_vlm:
        raise UserError(
            f"{media_place} has images or video, and --model takes only text. Give a vision-language model."
        )


@dataclass
class Encoder:
    tokenizer: Any
    template: ChatTemplate | None  # None joins the messages as plain text
    loss_scale: str
    max_length: int
    truncation: str
    enable_thinking: bool | None = None
    response_prefix: str | None = None
    multimodal: "MultimodalEncoder | None" = None  # for a vision-language model
    preserve_thinking: bool | None = None
    add_non_thinking_prefix: bool = True

    def __post_init__(self) -> None:
        self._base, self._modifiers = parse_loss_scale(self.loss_scale)
        # What the tokenizer puts before a text, such as BOS. Chat templates write theirs themselves.
        bare, dressed = (self.tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        self._lead: list[int] = dressed[: dressed.index(bare[0])]

    def encode(self, row: Row, method: str) -> list[Example]:
        """One example, unless the row is split. Each has `tokens`, its size, `truncated` and `problems`."""
        place, media = f"{row.file}:{row.line}", row.fields.keys() & MEDIA
        check_media(place * ("audios" in media), place * bool(media), bool(self.multimodal))
        row = within_limit(with_found_paths(row), self.max_length, self.truncation, self._count_tokens)
        plans = self.multimodal.plans(row) if self.multimodal else {}
        if method in SAMPLING_METHODS:
            return [self._prompt(row, plans)]
        if method == "rm":
            return [self._pair(row, plans, whole=True) | {"margin": row.fields.get("margin", 0.0)}]
        if method in PAIR_METHODS:
            return [self._pair(row, plans)]
        examples = self._supervised(row, plans)
        if method != "sft" and examples[0]["weights"]:
            raise BadRow("a message has a `loss_scale`, which is for sft")
        return [examples[0] | {"label": row.fields["label"]}] if method == "kto" else examples

    def rated(self, row: Row) -> Example:
        """A conversation as a reward model reads it. If it is too long, it keeps its end."""
        tokens, media = self._tokens(
            row, row.messages, self.multimodal.plans(row) if self.multimodal else {}, whole=True
        )
        if len(tokens) > self.max_length:
            (tokens,) = fit([tokens], self.max_length, "left")
        return {"input_ids": tokens.ids, "media": media}

    def _supervised(self, row: Row, plans: "dict[str, list[MediaSpec]]") -> list[Example]:
        whole, media = self._tokens(row, row.messages, plans)
        parts = [whole]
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
                "media": media,
                "tokens": len(part),
                "truncated": truncated and part is parts[0],
                "problems": whole.problems,
                "thinks": whole.thinks,
            }
            for part in parts
        ]

    def _pair(self, row: Row, plans: "dict[str, list[MediaSpec]]", whole: bool = False) -> Example:
        chosen, media = self._tokens(row, row.messages, plans, whole=whole)
        rejected, rejected_media = self._tokens(row, row.rejected or row.messages, plans, rejected=True, whole=whole)
        pair = [chosen, rejected]
        if chosen.ids == rejected.ids and media == rejected_media:
            raise BadRow("the two replies have the same tokens")
        if set(pair[0].weights + pair[1].weights) - {0, 1}:
            raise BadRow("a message has a `loss_scale`, which is for sft")
        truncated = max(map(len, pair)) > self.max_length
        chosen, rejected = fit(pair, self.max_length, self.truncation) if truncated else pair
        if chosen.ids == rejected.ids and media == rejected_media:
            raise Unfit("truncation makes the two replies equal")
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

    def _prompt(self, row: Row, plans: "dict[str, list[MediaSpec]]") -> Example:
        scene = self.multimodal.scene(row, row.messages, plans) if self.multimodal else None
        messages, prefix = for_template(scene.messages if scene else row.messages), self.response_prefix or ""
        empty_thinking = ""
        if self.template:
            text = self._rendering(row, messages, is_prompt=True).prompt()
            empty_thinking = thinking.empty_block(text)
            # Some templates open the model's thought for it. Rewards expect that tag in the completion.
            if (opened := OPEN_THOUGHT.search(text[-20:])) and not messages[-1]["content"].endswith(opened[0]):
                text = text.removesuffix(opened[0])
                prefix = prefix if prefix.startswith("<think>") else opened[0] + prefix
        else:
            text = self._plain_turns(messages)[0]
        expansion = (
            self.multimodal.expand(row, text, scene.plans, self.max_length) if self.multimodal and scene else None
        )
        ids, ends = self._ids((expansion.text if expansion else text) + prefix, lead=not self.template)
        if not ids:
            raise BadRow("the prompt is empty")
        if truncated := len(ids) > self.max_length:
            if self.truncation == "delete":
                raise Unfit(f"it is longer than --max_length {self.max_length}")
            media = _with_neighbours(_places(expansion.spans if expansion else [], ends), len(ids))
            room = text_room([Tokens(ids, [], media)], self.max_length)
            kept = [place for place in range(len(ids)) if place not in media][-room:]
            ids = [ids[place] for place in sorted({*kept, *media})]
        return {
            "prompt": ids,
            "prefix": prefix,
            "empty_thinking": empty_thinking,
            "problems": self._problems(messages),
            # The row travels pickled, so that its columns reach the rewards with their own types.
            "row": pickle.dumps(replace(row, columns=row.columns | scene.columns) if scene else row),
            "media": expansion and expansion.stored,
            "tokens": len(ids),
            "truncated": truncated,
        }

    def _count_tokens(self, text: str) -> int:
        return len(token_ends(self.tokenizer, text)[0])

    def _ids(self, text: str, lead: bool, starts: Iterable[int] = ()) -> tuple[list[int], list[int]]:
        """`starts` are where replies begin."""
        ids, ends = token_ends(self.tokenizer, text)
        # A reply's leading newline must not merge with the header's, which is the last token of a prompt.
        if cuts := sorted({start for start in starts if text[start - 1 : start] == "\n"}.difference(ends)):
            ids, ends = [], []
            for first, last in pairwise([0, *cuts, len(text)]):
                more, offsets = token_ends(self.tokenizer, text[first:last])
                ids, ends = ids + more, ends + [first + offset for offset in offsets]
        # A processor adds BOS where the template has not: LLaVA's relies on that. Plain text may spell its own.
        lead = (lead or bool(self.multimodal)) and ids[: len(self._lead)] != self._lead
        return self._lead * lead + ids, [0] * len(self._lead) * lead + ends

    def _rendering(
        self, row: Row, messages: list[Message], is_prompt: bool = False, as_it_is: bool = False
    ) -> Rendering:
        """With ms-swift's defaults for thinking. A reward model's rows are rendered `as_it_is`, without them."""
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
            # Thinking is off, unless a reply that is learnt has reasoning. Both sides of a pair get one prompt.
            replies = messages[0 if settings.get("preserve_thinking") else last_round :]
            replies += template.adapted(_last_replies(row))
            if template.has_thinking_switch:
                # As in ms-swift, a --response_prefix takes the place of the empty thinking block.
                thinks = bool(self.response_prefix) if is_prompt else any(map(template.has_reasoning, replies))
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
        self,
        row: Row,
        conversation: list[Message],
        plans: "dict[str, list[MediaSpec]]",
        rejected: bool = False,
        whole: bool = False,
    ) -> tuple[Tokens, bytes | None]:
        """Through the end of the last assistant turn, and what the loader needs to show their media.

        With `whole`, just as the template renders it, to its last character: that is what reward models are given.
        """
        scene = self.multimodal.scene(row, conversation, plans, rejected) if self.multimodal else None
        messages = for_template(scene.messages if scene else conversation)
        chat = None if is_document(conversation) else self.template
        rendering = self._rendering(row, messages, as_it_is=whole) if chat else None
        text, turns = rendering.turns() if rendering else self._plain_turns(messages)
        if whole and rendering and turns:
            text = rendering.template.render(rendering.messages, rendering.settings)
            turns[-1] = Turn(turns[-1].message, min(turns[-1].start, len(text) - 1), len(text))
        spans, stored = [], None
        if self.multimodal and scene and turns:
            shown = scene.plans[: len(list(kinds_in(messages[: turns[-1].message + 1])))]
            expansion = self.multimodal.expand(row, text[: turns[-1].end], shown, self.max_length)
            text, spans, stored = expansion.text + text[turns[-1].end :], expansion.spans, expansion.stored
            turns = [replace(t, start=expansion.moved(t.start), end=expansion.moved(t.end)) for t in turns]
        ids, ends = self._ids(text, lead=not chat, starts=[turn.start for turn in turns if chat and not whole])
        weights = self._weights(text, ends, messages, turns)
        media = _places(spans, ends)
        for place in media:
            weights[place] = 0.0
        replies = [_token_span(turn, ends) for turn in turns]
        learnt = [turn for turn, span in zip(turns, replies, strict=True) if any(weights[span.start : span.stop])]
        problems = self._problems(messages) | {turn.problem for turn in learnt if turn.problem and not whole}
        tokens = Tokens(
            ids[: len(weights)], weights, _with_neighbours(media, len(weights)),
            frozenset(place for span in replies for place in span), problems,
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
        return weights[:last]

    def _plain_turns(self, messages: list[Message]) -> tuple[str, list[Turn]]:
        text, turns = "", []
        for index, message in enumerate(messages):
            if "tool_calls" in message:
                raise BadRow("tool calls need a chat template")
            start = len(text)
            if reasoning := message.get("reasoning_content"):
                text += f"<think>\n{reasoning.strip()}\n</think>\n\n"
            text += self.multimodal.spelt(message["content"]) if self.multimodal else message["content"]
            if message["role"] == "assistant":
                text += "" if message["content"].endswith(self.tokenizer.eos_token) else self.tokenizer.eos_token
                turns.append(Turn(index, start, len(text)))
        return text, turns


def _last_replies(row: Row) -> list[Message]:
    """The messages after the last user turn, on both sides of a pair."""
    sides = [for_template(side) for side in (row.messages, row.rejected or [])]
    return [message for side in sides for message in side[len(prompt_of(side)) :]]


def _token_span(turn: Turn, ends: list[int]) -> range:
    """One character can take several tokens, which then end at the same place."""
    last_end = ends[min(bisect_left(ends, turn.end), len(ends) - 1)]
    return range(bisect_right(ends, turn.start), bisect_right(ends, last_end))


def _places(spans: list[tuple[int, int]], ends: list[int]) -> set[int]:
    """The tokens that end within some spans of characters."""
    return {place for start, end in spans for place in range(bisect_right(ends, start), bisect_right(ends, end))}


def _with_neighbours(places: set[int], length: int) -> frozenset[int]:
    """A template may wrap a picture in tokens of its own. They also keep two pictures apart."""
    return frozenset(near for place in places for near in (place - 1, place, place + 1) if 0 <= near < length)


def _labels(tokens: Tokens) -> list[int]:
    return [
        IGNORED,
        *(token if weight else IGNORED for token, weight in zip(tokens.ids[1:], tokens.weights[1:], strict=True)),
    ]
