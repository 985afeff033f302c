"""Learning rates that differ by part (--vit_lr, --aligner_lr) and by matrix (LoRA+)."""

from typing import Any

from swiftrl.model.parts import Parts
from swiftrl.options.options import Options


def set_rates(optimizer: Any, model: Any, options: Options, sees: bool) -> None:
    """The first groups keep the common rate, which is the one that is logged."""
    parts, own = Parts(model) if sees else None, {"vit": options.vit_lr, "aligner": options.aligner_lr}

    def rate(name: str) -> float:
        base = own.get(parts.of(name)) if parts else None
        faster = options.lorap_lr_ratio if "lora_B" in name or "lora_embedding_B" in name else None
        return (options.learning_rate if base is None else base) * (faster or 1)

    rates = {parameter: rate(name) for name, parameter in model.named_parameters()}
    for group in list(optimizer.param_groups):
        members = group["params"]
        group["params"] = [parameter for parameter in members if rates[parameter] == options.learning_rate]
        for value in sorted({rates[parameter] for parameter in members} - {options.learning_rate}):
            optimizer.add_param_group(group | {"params": [p for p in members if rates[p] == value], "lr": value})
