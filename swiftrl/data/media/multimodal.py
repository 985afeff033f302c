"""From a row's media to the text that the tokenizer sees, with every placeholder at its full length."""

import os
import pickle
import re
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from transformers import ProcessorMixin

from swiftrl.data.media.grounding import Grounding
from swiftrl.data.media.inputs import Prompt
from swiftrl.data.media.processing import Processing
from swiftrl.data.media.specs import MediaMeasurer, MediaSpec, RowSpecs
from swiftrl.data.media.tags import ANY_MARK, KINDS, MARKS, kinds_in, with_marks
from swiftrl.data.rows import BadRow, Message, Row, Unfit
from swiftrl.errors import UserError, require
from swiftrl.options.environment import media_numbers
from swiftrl.options.flag import BOOLEANS
from swiftrl.options.options import Options


@dataclass(frozen=True)
class MultimodalPrompt:
    messages: list[Message]  # with a mark for each item, and with any boxes written out
    specs: list[MediaSpec]  # in the order of the marks
    columns: dict[str, Any]  # `images` and `objects`, as rewards get them


@dataclass(frozen=True)
class Expansion:
    text: str
    spans: list[tuple[int, int]]  # the characters that each item takes in `text`
    growth: list[tuple[int, int]]  # for each placeholder, its end before expansion and the characters that it gained
    stored: bytes | None  # the pickled file, line and specs, for the data loader

    def moved(self, offset: int) -> int:
        """Map a character offset in the text before expansion to one in `text`."""
        return offset + sum(gain for end, gain in self.growth if end <= offset)


class MultimodalEncoder:
    def __init__(
        self, options: Options, processor: ProcessorMixin, model_type: str, placeholder_ids: list[int]
    ) -> None:
        images = getattr(processor, "image_processor", None)
        side = images.patch_size * images.merge_size if images and model_type.startswith("qwen") else None
        require(
            not side or not options.processor_kwargs.keys() & {"size", "min_pixels", "max_pixels", "do_resize"},
            "--processor_kwargs cannot size Qwen's images. Set MAX_PIXELS or MIN_PIXELS.",
        )
        self.model_type = model_type
        self.processing = Processing(processor, placeholder_ids, bool(side), options.processor_kwargs)
        self.measurer = MediaMeasurer(media_numbers(), options.max_pixels, side, *self.processing.audio_limits())
        require(
            not BOOLEANS.get(os.environ.get("USE_AUDIO_IN_VIDEO", "").lower()),
            "USE_AUDIO_IN_VIDEO is not supported. Name the video's file in `audios` too, and unset it.",
        )
        self.grounding = Grounding.of(model_type, options.norm_bbox, os.environ.get("QWENVL_BBOX_FORMAT") or "legacy")
        tokens = {*self.processing.tokens.values(), *processor.tokenizer.convert_ids_to_tokens(placeholder_ids)}
        either = "|".join(re.escape(token) for token in sorted(filter(None, tokens)))
        before, after = (
            "|".join(map(re.escape, each)) for each in zip(*self.processing.brackets.values(), strict=True)
        )
        self._placeholder = re.compile(f"(?:{before})?({either})(?:{after})?")

    @property
    def fingerprint(self) -> object:
        return self.measurer, self.grounding, self.processing.processor.to_json_string()

    def probe(self, columns: Collection[str]) -> Prompt:
        """Build a prompt for the parity checks, with noise for each kind of media that these columns hold."""
        kinds = {column.rpartition("_")[2].removesuffix("s") for column in columns}
        side = self.measurer.side or 28
        try:
            return self.processing.probe((4 * side, 2 * side), kinds | {"image"} if kinds - {"audio"} else kinds)
        except BadRow as problem:
            raise UserError(f"{problem}. Check --processor_kwargs.") from None

    def specs(self, row: Row) -> RowSpecs:
        measurer = self.measurer.for_row(row.fields.get("chat_template_kwargs", {}))
        makers = {"images": measurer.image, "videos": measurer.video, "audios": measurer.audio}
        names = [name for name in row.fields if name.removeprefix("rejected_") in makers]
        return {name: list(map(makers[name.removeprefix("rejected_")], row.fields[name])) for name in names}

    def prompt(self, row: Row, messages: list[Message], specs: RowSpecs, rejected: bool = False) -> MultimodalPrompt:
        shown = {kind: (rejected and specs.get(f"rejected_{kind}s")) or specs.get(f"{kind}s", []) for kind in MARKS}
        if len(shown["image"]) > 1 and self.model_type == "llava_onevision":  # its processor treats those differently
            raise BadRow("several images in one row are not supported for LLaVA-OneVision")
        columns: dict[str, Any] = {}
        if images := [spec.sources[0] for spec in shown["image"]]:
            columns["images"] = [{"bytes": s.content, "path": None if s.content else s.label} for s in images]
        if objects := row.fields.get("objects"):
            boxes = self.grounding.boxes(objects, specs.get("images", []))
            messages = self.grounding.written(messages, objects, boxes)
            columns["objects"] = objects | {"scaled_bbox": boxes}
        messages = with_marks(messages, {kind: len(items) for kind, items in shown.items()})
        waiting = {kind: iter(items) for kind, items in shown.items()}
        ordered = [next(waiting[kind]) for kind in kinds_in(messages)]
        slot = MARKS[self.processing.slot("video")]
        messages = [m | {"content": m["content"].replace(MARKS["video"], slot)} for m in messages]
        return MultimodalPrompt(messages, ordered, columns)

    def with_placeholders(self, content: str) -> str:
        """Replace media marks with the model's placeholders, for text in which no chat template writes them."""
        return ANY_MARK.sub(lambda mark: self.processing.marker(KINDS[mark[0]]), content)

    def expand(self, row: Row, text: str, specs: list[MediaSpec], limit: int) -> Expansion:
        """Expand each placeholder. A template may move images before videos, so each kind has its own queue."""
        processing = self.processing
        queues = {token: deque[MediaSpec]() for token in processing.tokens.values()}
        for spec in specs:
            queues[processing.tokens[processing.slot(spec.kind)]].append(spec)
        grown, used, spans, growth, ordered = "", 0, [], [], []
        for found in self._placeholder.finditer(text):
            if not queues.get(found[1]):
                raise BadRow(f"the text has more {found[1]} placeholders than the row has media")
            ordered.append(replace(queues[found[1]].popleft(), marker=found[0]))
            if len(ordered[-1].frames) > 2 and processing.placeholders(ordered[-1]) > limit:
                raise Unfit(f"its media alone are longer than --max_length {limit}")
            block = processing.text(ordered[-1])
            grown += text[used : found.start()]
            used = found.end()
            spans.append((len(grown), len(grown) + len(block)))
            growth.append((used, len(block) - len(found[0])))
            grown += block
        if any(queues.values()):
            raise BadRow("the chat template leaves out an image, a video or a clip; put its tag in a user message")
        stored = pickle.dumps((row.file, row.line, ordered)) if ordered else None
        return Expansion(grown + text[used:], spans, growth, stored)
