"""What reward plugins import. These names are public; the rest of swiftrl is internal."""

from swiftrl.rewards.builtin import CosineReward, Format, MathAccuracy, RepetitionPenalty, SoftOverlong
from swiftrl.rewards.registry import ORM, AsyncORM, orms, reward

__all__ = [
    "ORM",
    "AsyncORM",
    "CosineReward",
    "Format",
    "MathAccuracy",
    "RepetitionPenalty",
    "SoftOverlong",
    "orms",
    "reward",
]
