"""What a trainer needs for a vision-language model."""

from dataclasses import dataclass
from typing import Any

from swiftrl.data.media.inputs import Prompt
from swiftrl.model.parts import Parts
from swiftrl.model.tower import Company, Tower, checkpoint_apart
from swiftrl.options.options import Options
from swiftrl.runs.late_skips import LateSkips
from swiftrl.trainers.zero import Zero


@dataclass(frozen=True)
class Vision:
    loader: Any  # a MediaLoader, whose module is slow to import
    skips: LateSkips
    picture: Prompt | None  # for the self-checks; None if the data is all text

    def attach(self, models: list[Any], options: Options, zero: Zero | None) -> Prompt | None:
        """Hook the policy, which is first, and any reference model. A frozen part is the same in both."""
        parts = Parts(models[0])
        media = self.picture and self.picture.media
        company = Company(media.items[0], zero.needs_all_ranks) if zero and media else None
        for model in models:
            Tower(model, parts.training(), options.method != "sft", company)
        if parts.tower and options.vit_gradient_checkpointing not in (None, options.gradient_checkpointing):
            checkpoint_apart(parts.tower, bool(options.vit_gradient_checkpointing))
        return self.picture
