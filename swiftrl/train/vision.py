"""What a trainer needs for a vision-language model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from swiftrl.data.media.inputs import Prompt
from swiftrl.distributed.backend import Backend
from swiftrl.model.parts import Parts, placeholder_ids
from swiftrl.model.tower import DummyForward, Tower, set_tower_checkpointing
from swiftrl.options.options import Options
from swiftrl.runs.late_skips import LateSkips

if TYPE_CHECKING:  # its module is slow to import
    from swiftrl.data.media.loader import MediaLoader


@dataclass(frozen=True)
class Vision:
    loader: "MediaLoader"
    skips: LateSkips
    image: Prompt | None  # for the parity checks; None if the data is all text

    def attach(
        self, models: list[PreTrainedModel], independent: list[PreTrainedModel], options: Options, backend: Backend
    ) -> Prompt | None:
        """Give each model its `Tower`. The policy is first, and shares its cached features with its own reference."""
        media = self.image and self.image.media
        in_lockstep = options.deepspeed or options.fsdp
        dummy = DummyForward.of(media, backend.needs_all_ranks) if in_lockstep and media else None
        # SFT encodes an image only once in any case. Another adapter in the policy's layers may give other features.
        cache = options.command == "rlhf" and options.ref_adapters in ([], options.adapters)
        for model in models:
            if not placeholder_ids(model.config):
                continue
            origin = model if model in independent else models[0]
            Tower(model, Parts(origin).training(), cache, dummy, cache_key=id(origin))
            tower = Parts(model).tower if model is origin else None
            if tower and options.vit_gradient_checkpointing is not None:
                set_tower_checkpointing(tower, options.vit_gradient_checkpointing)
        return self.image
