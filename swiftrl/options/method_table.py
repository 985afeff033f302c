"""What each method needs. It imports no torch, so that flags and data can be checked quickly."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MethodSpec:
    path: str  # of its class, which is imported only when it trains


METHOD_TABLE = {
    "sft": MethodSpec("swiftrl.methods.sft:Sft"),
    "dpo": MethodSpec("swiftrl.methods.dpo:Dpo"),
    "kto": MethodSpec("swiftrl.methods.kto:Kto"),
    "orpo": MethodSpec("swiftrl.methods.reference_free:ReferenceFreePreference"),
    "simpo": MethodSpec("swiftrl.methods.reference_free:ReferenceFreePreference"),
    "cpo": MethodSpec("swiftrl.methods.reference_free:ReferenceFreePreference"),
    "rm": MethodSpec("swiftrl.methods.rm:RewardModelling"),
    "grpo": MethodSpec("swiftrl.methods.grpo:Grpo"),
    "ppo": MethodSpec("swiftrl.methods.ppo:Ppo"),
    "gkd": MethodSpec("swiftrl.methods.gkd:Gkd"),
}
