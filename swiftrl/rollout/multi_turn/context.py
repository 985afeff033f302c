"""From an episode's messages to the token ids of its next turn.

Each turn renders the whole conversation with the model's own template, as deployment will. Where that text still has
what was sampled, the sampled ids are used again. From the first place where it differs, as when the template drops
earlier reasoning, the text is tokenised afresh. Training then has one more sequence, and the tree shares the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from swiftrl.agents.interface import SAMPLED_TEXT, Schema
from swiftrl.data.chat import QUESTION, ChatTemplate
from swiftrl.data.encode import Encoder
from swiftrl.data.media.inputs import Media
from swiftrl.data.media.loader import MediaLoader
from swiftrl.data.media.specs import MediaSpec
from swiftrl.data.media.tags import MARKS
from swiftrl.data.rows import BadRow, Message, Row
from swiftrl.data.tools import for_template
from swiftrl.rollout.multi_turn import observations
from swiftrl.rollout.multi_turn.observations import BREAK, IMAGE, TEXT_TAG, ControlTokens
from swiftrl.rollout.multi_turn.tool_syntax import CALLING, RESULT, TOOLS, ToolSyntax


@dataclass(frozen=True)
class Chunk:
    """A part of the rendered conversation, with the ids that the model has seen or sampled for it."""

    text: str
    ids: list[int]


@dataclass(frozen=True)
class TurnPrompt:
    chunks: list[Chunk]
    media: Media | None
    messages: list[Message]  # as the model sees them
    prefix: str  # the end of the prompt, which counts as the start of the reply
    empty_thinking: str

    @cached_property
    def ids(self) -> list[int]:
        return [token for chunk in self.chunks for token in chunk.ids]


class Renderer:
    """What all episodes of a run share."""

    def __init__(self, encoder: Encoder, max_observation_length: int) -> None:
        assert encoder.template
        self.encoder, self.max_observation_length = encoder, max_observation_length
        self.template: ChatTemplate = encoder.template
        self.tokenizer = encoder.tokenizer
        self.control_tokens = ControlTokens(self.template)
        self.stop_ids = set(self.template.stop_ids)

    @cached_property
    def tool_syntax(self) -> ToolSyntax:
        return ToolSyntax.of(self.template)

    @cached_property
    def shows_tool_images(self) -> bool:
        assert self.encoder.multimodal
        result = RESULT | {"content": MARKS["image"] + "?"}
        try:
            text = self.template.render([QUESTION, CALLING, result], {"tools": TOOLS}, prompt=True)
        except BadRow:
            return False
        return self.encoder.multimodal.processing.tokens["image"] in text

    def encode(self, text: str, is_start: bool) -> list[int]:
        first, *others = text.split(BREAK)
        ids = self.encoder.prompt_ids(first) if is_start else self._encode_inside(first)
        return ids + [token for part in others for token in self._encode_inside(part)]

    def _encode_inside(self, text: str) -> list[int]:
        """Some tokenizers add a space to the start of a text, so it is encoded after a token that is then dropped."""
        anchor = self.template.end_of_turn
        first, *ids = self.tokenizer.encode(anchor + text, add_special_tokens=False, verbose=False)
        if first == self.tokenizer.convert_tokens_to_ids(anchor):
            return list(ids)
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


class Context:
    """One episode's tokens so far."""

    def __init__(self, renderer: Renderer, row: Row, media_loader: MediaLoader | None) -> None:
        self.renderer, self.row, self.media_loader = renderer, row, media_loader
        self.chunks: list[Chunk] = []
        self._row_texts = {message["content"] for message in row.messages}
        self._sampled_tokens: set[str] = set()  # the control tokens among them may stand in the assistant's messages
        self._observations: dict[str, str] = {}  # each text, and what the model sees of it
        self._specs: dict[int, tuple[object, MediaSpec]] = {}  # by the image's id, which holding it keeps unique

    @property
    def shortened_observations(self) -> int:
        return sum(text != shown for text, shown in self._observations.items())

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Schema], images: Sequence[object] | None
    ) -> TurnPrompt:
        """The arguments are those of `Conversation.reply`."""
        first_reply = next((index for index, m in enumerate(messages) if m["role"] == "assistant"), len(messages))
        messages = [self._shortened(m, is_observation=index > first_reply) for index, m in enumerate(messages)]
        with_tags = len(self.row.messages) if images is None else len(messages)
        images = self.row.fields.get("images", []) if images is None else images
        shown, images = observations.with_image_tags(messages, images, with_tags)
        if not self.renderer.encoder.multimodal:  # a tag is then plain text, and needs no escaping
            shown = [message | {"content": message["content"].replace(TEXT_TAG, IMAGE)} for message in shown]
        fields = {name: value for name, value in self.row.fields.items() if name != "tools"}
        row = replace(self.row, fields=fields | ({"tools": list(tools)} if tools else {}))
        safe, specs = self._with_media(row, list(map(self._for_template, shown)), images)
        safe = for_template(safe)
        continued = safe.pop()["content"] if safe[-1]["role"] == "assistant" else None
        text, prefix, empty_thinking = self.renderer.encoder.prompt_text(row, safe)
        text += prefix if continued is None else continued
        expansion = None
        if specs and (multimodal := self.renderer.encoder.multimodal):
            expansion = multimodal.expand(row, text, specs, self.renderer.encoder.max_length)
        chunks = self._chunks(expansion.text if expansion else text)
        plain = [
            {name: value for name, value in message.items() if name != SAMPLED_TEXT}
            | {"content": message["content"].replace(BREAK, "")}
            for message in shown
        ]
        prompt = TurnPrompt(chunks, None, plain, prefix if continued is None else "", empty_thinking)
        if expansion and self.media_loader:
            return replace(prompt, media=self.media_loader.read(expansion.stored, prompt.ids))
        return prompt

    def add_reply(self, prompt: TurnPrompt, ids: list[int]) -> None:
        tokenizer = self.renderer.tokenizer
        # The stop token is a chunk of its own, since a template may end an earlier turn with another.
        body, stop = (ids[:-1], ids[-1:]) if ids[-1] in self.renderer.stop_ids else (ids, [])
        self._sampled_tokens.update(tokenizer.convert_ids_to_tokens(body))
        text = self._sampled(tokenizer.decode(body))
        self.chunks = [*prompt.chunks, Chunk(text, body), Chunk(tokenizer.decode(stop), stop)]

    def _chunks(self, text: str) -> list[Chunk]:
        kept, start = [], 0
        for chunk in self.chunks:
            if not text.startswith(chunk.text, start):
                break
            kept.append(chunk)
            start += len(chunk.text)
        rest = text[start:]
        return [*kept, Chunk(rest, self.renderer.encode(rest, is_start=not kept))] if rest else kept

    def _shortened(self, message: Message, is_observation: bool) -> Message:
        """What comes before a reply is the prompt, and is never cut. Nor are the first turn's messages."""

        def seen(text: str) -> str:
            text = text.encode(errors="replace").decode()  # a lone surrogate cannot be tokenised
            if text not in self._observations:
                tokenizer, limit = self.renderer.tokenizer, self.renderer.max_observation_length
                may_cut = is_observation and self.chunks
                self._observations[text] = observations.shortened(text, tokenizer, limit) if may_cut else text
            return self._observations[text]

        if message["role"] == "assistant":
            return message
        blocks = observations.as_blocks(message)
        return message | {"content": [b | {"text": seen(str(b["text"]))} if "text" in b else b for b in blocks]}

    def _for_template(self, message: Message) -> Message:
        role = message["role"]
        if SAMPLED_TEXT in message and self.renderer.tool_syntax.takes_sampled_text:
            return {"role": role, "content": self._sampled(message[SAMPLED_TEXT])}
        others = {name: value for name, value in message.items() if name not in ("content", SAMPLED_TEXT)}
        return self.renderer.control_tokens.escaped_values(others) | {
            "content": self._escaped(message["content"], role)
        }

    def _sampled(self, text: str) -> str:
        return self._escaped(text.replace(IMAGE, TEXT_TAG) if self.renderer.encoder.multimodal else text, "assistant")

    def _escaped(self, text: str, role: str) -> str:
        """The row's own messages are left as a single turn has them."""
        if text in self._row_texts:
            return text
        if self.renderer.encoder.multimodal and role not in ("system", "user"):
            text = text.replace("<video>", f"<{BREAK}video>")
        return self.renderer.control_tokens.escaped(text, role, self._sampled_tokens if role == "assistant" else ())

    def _with_media(
        self, row: Row, messages: list[Message], images: list[object]
    ) -> tuple[list[Message], list[MediaSpec]]:
        multimodal = self.renderer.encoder.multimodal
        if not multimodal:
            if images:
                raise BadRow("an observation has an image, and --model takes only text")
            return messages, []
        in_results = any(m["role"] in observations.TOOL_ROLES and IMAGE in m["content"] for m in messages)
        if in_results and not self.renderer.shows_tool_images:
            messages = observations.with_images_apart(messages)
        for image in images:
            if id(image) not in self._specs:
                self._specs[id(image)] = image, self._measured("images", [image])[0]
        specs = {"images": [self._specs[id(image)][1] for image in images], "videos": self._videos}
        prompt = multimodal.prompt(row, messages, specs)
        return prompt.messages, prompt.specs

    @cached_property
    def _videos(self) -> list[MediaSpec]:
        return self._measured("videos", self.row.fields.get("videos", []))

    def _measured(self, column: str, values: list[object]) -> list[MediaSpec]:
        assert self.renderer.encoder.multimodal
        fields = {column: values, "chat_template_kwargs": self.row.fields.get("chat_template_kwargs", {})}
        return self.renderer.encoder.multimodal.specs(replace(self.row, fields=fields))[column]
