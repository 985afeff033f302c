"""One flat record of a run's options, and the topics that each command has."""

import os
from dataclasses import dataclass
from typing import Any

from swiftrl.options.common import DataFlags, ModelFlags, OutputFlags, SpeedFlags, TrainingFlags, TunerFlags
from swiftrl.options.flag import flags_of
from swiftrl.options.rlhf import GrpoFlags, MethodFlags, RewardFlags, SamplingFlags

COMMON_TOPICS: tuple[type, ...] = (ModelFlags, TunerFlags, DataFlags, TrainingFlags, SpeedFlags, OutputFlags)
GRPO_TOPICS: tuple[type, ...] = (GrpoFlags, SamplingFlags, RewardFlags)
METHOD_TOPICS = {
    "sft": COMMON_TOPICS,
    "dpo": (MethodFlags, *COMMON_TOPICS),
    "grpo": (MethodFlags, *COMMON_TOPICS, *GRPO_TOPICS),
}


@dataclass
class Options(
    ModelFlags, TunerFlags, DataFlags, TrainingFlags, SpeedFlags, OutputFlags,
    MethodFlags, GrpoFlags, SamplingFlags, RewardFlags,
):  # fmt: skip
    """Flat, because args.json is, and because reward plugins read flags from it as `args.<flag>`."""

    command: str = "sft"
    given: frozenset[str] = frozenset()  # the flags that the user set

    @property
    def method(self) -> str:
        return self.rlhf_type if self.command == "rlhf" else "sft"

    @property
    def world_size(self) -> int:
        return int(os.environ.get("WORLD_SIZE", "1"))

    @property
    def has_validation(self) -> bool:
        return bool(self.val_dataset or self.split_dataset_ratio)

    def as_dict(self) -> dict[str, Any]:
        names = [flag.name for topic in METHOD_TOPICS[self.method] for flag in flags_of(topic)]
        return {"command": self.command} | {name: getattr(self, name) for name in names}
