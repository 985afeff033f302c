"""One flat record of a run's options, and the topics that each command has."""

from dataclasses import dataclass
from typing import Any

from swiftrl.options import environment
from swiftrl.options.flag import Flag, flags_of
from swiftrl.options.topics.data import DataFlags, PreviewFlags, TemplateFlags
from swiftrl.options.topics.model import ModelFlags, SourceFlags, TunerFlags
from swiftrl.options.topics.rlhf import GrpoFlags, MethodFlags, RewardFlags, SamplingFlags
from swiftrl.options.topics.scale import CorrectionFlags, EngineFlags, ServerFlags, VllmFlags, ZeroFlags
from swiftrl.options.topics.training import CheckingFlags, OutputFlags, SpeedFlags, TrainingFlags
from swiftrl.options.topics.unbuilt import FurtherMethodFlags, PartialResumeFlags
from swiftrl.options.topics.vision import VisionFlags

COMMON = (
    SourceFlags, ModelFlags, TunerFlags, DataFlags, TemplateFlags, VisionFlags, TrainingFlags, SpeedFlags, ZeroFlags,
    OutputFlags, CheckingFlags,
)  # fmt: skip
GRPO = (GrpoFlags, SamplingFlags, RewardFlags, VllmFlags, EngineFlags, CorrectionFlags)
UNBUILT = (PartialResumeFlags, FurtherMethodFlags)
TOPICS: dict[str, tuple[type, ...]] = {
    "sft": (*COMMON, PartialResumeFlags),
    "pt": (*COMMON, PartialResumeFlags),
    "rlhf": (MethodFlags, *COMMON, *GRPO, *UNBUILT),
    "rollout": (SourceFlags, ServerFlags, EngineFlags, CheckingFlags),
    # It takes every flag of training, so that such a command can be previewed by changing one word.
    "data": (PreviewFlags, MethodFlags, *COMMON, *GRPO, *UNBUILT),
}
UNRECORDED = ("print_config", "api_key")


def flags_in(*topics: type) -> dict[str, Flag]:
    return {flag.name: flag for topic in topics for flag in flags_of(topic)}


@dataclass
class Options(
    SourceFlags, ModelFlags, TunerFlags, DataFlags, TemplateFlags, PreviewFlags, TrainingFlags, SpeedFlags,
    OutputFlags, CheckingFlags, MethodFlags, GrpoFlags, SamplingFlags, RewardFlags, VisionFlags, ZeroFlags, VllmFlags,
    EngineFlags, CorrectionFlags, ServerFlags, PartialResumeFlags, FurtherMethodFlags,
):  # fmt: skip
    """Flat, because args.json is, and because reward plugins read flags from it as `args.<flag>`."""

    command: str = "sft"
    given: frozenset[str] = frozenset()  # the flags that the user set
    config_file: str | None = None

    @property
    def method(self) -> str:
        return self.rlhf_type if self.command == "rlhf" or "rlhf_type" in self.given else "sft"

    @property
    def world_size(self) -> int:
        return environment.world_size()

    @property
    def engine(self) -> str | None:
        """Where vLLM samples: colocate or server. None if it does not."""
        return self.vllm_mode if self.use_vllm and self.method == "grpo" else None

    @property
    def has_validation(self) -> bool:
        return bool(self.val_dataset or self.split_dataset_ratio or self.val_size)

    @property
    def unfrozen_parts(self) -> set[str]:
        """Of a vision-language model."""
        return {part for part in ("vit", "aligner", "llm") if not getattr(self, f"freeze_{part}")}

    def as_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in flags_in(*TOPICS[self.command]) if name not in UNRECORDED}
        if "loss_type" in values and len(self.loss_type) < 2:  # as ms-swift writes it
            values["loss_type"] = next(iter(self.loss_type), None)
        return {"command": self.command, **values, "world_size": self.world_size, "env": environment.media_settings()}
