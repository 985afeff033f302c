"""Learning rates that differ by model, by part (--vit_lr, --aligner_lr) and by matrix (LoRA+)."""

from typing import Any

from swiftrl.model.parts import Parts
from swiftrl.options.options import Options


def rates_of(model: Any, options: Options, sees: bool, common: float) -> dict[Any, float]:
    parts, own = Parts(model) if sees else None, {"vit": options.vit_lr, "aligner": options.aligner_lr}

    def rate(name: str) -> float:
        base = own.get(parts.of(name)) if parts else None
        faster = options.lorap_lr_ratio if "lora_B" in name or "lora_embedding_B" in name else None
        return (common if base is None else base) * (faster or 1)

    return {parameter: rate(name) for name, parameter in model.named_parameters()}


def set_rates(optimizer: Any, rates: dict[Any, float], common: float) -> None:
    """The first groups keep the common rate, which is the one that is logged."""
    for group in list(optimizer.param_groups):
        members = group["params"]
        group["params"] = [parameter for parameter in members if rates[parameter] == common]
        for value in sorted({rates[parameter] for parameter in members} - {common}):
            optimizer.add_param_group(group | {"params": [p for p in members if rates[p] == value], "lr": value})
