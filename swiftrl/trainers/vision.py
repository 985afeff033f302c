"""What a trainer needs for a vision-language model."""

from dataclasses import dataclass
from typing import Any

from swiftrl.data.media.inputs import Prompt
from swiftrl.model.parts import Parts, placeholder_ids
from swiftrl.model.tower import DummyForward, Tower, checkpoint_apart
from swiftrl.options.options import Options
from swiftrl.runs.late_skips import LateSkips
from swiftrl.trainers.zero import Zero


@dataclass(frozen=True)
class Vision:
    loader: Any  # a MediaLoader, whose module is slow to import
    skips: LateSkips
    image: Prompt | None  # for the self-checks; None if the data is all text

    def attach(self, models: list[Any], strangers: list[Any], options: Options, zero: Zero | None) -> Prompt | None:
        """Hook the policy, which is first, and the other models. A frozen part is the same in it and its reference."""
        media = self.image and self.image.media
        dummy = DummyForward(media.items[0], zero.needs_all_ranks) if zero and media else None
        # Another adapter in the policy's layers may make other features.
        reuse = options.method != "sft" and options.ref_adapters in ([], options.adapters)
        for model in models:
            if not placeholder_ids(model.config):
                continue
            kin = model if model in strangers else models[0]
            Tower(model, Parts(kin).training(), reuse, dummy, id(kin))
            tower = Parts(model).tower if model is kin else None
            if tower and options.vit_gradient_checkpointing is not None:
                checkpoint_apart(tower, options.vit_gradient_checkpointing)
        return self.image
