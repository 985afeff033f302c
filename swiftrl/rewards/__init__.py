"""What reward plugins import. These names are public; the rest of swiftrl is internal."""

from swiftrl.rewards.builtin import CosineReward, Format, MathAccuracy, MathORM, RepetitionPenalty, SoftOverlong
from swiftrl.rewards.episode_rewards import PythonTests
from swiftrl.rewards.react import ReActFormat, ReactORM
from swiftrl.rewards.registry import ORM, AsyncORM, orms, reward
from swiftrl.rewards.rm_plugin import DefaultRMPlugin, rm_plugins

__all__ = [
    "ORM",
    "AsyncORM",
    "CosineReward",
    "DefaultRMPlugin",
    "Format",
    "MathAccuracy",
    "MathORM",
    "PythonTests",
    "ReActFormat",
    "ReactORM",
    "RepetitionPenalty",
    "SoftOverlong",
    "orms",
    "reward",
    "rm_plugins",
]
