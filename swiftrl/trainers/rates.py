"""Learning rates that differ by model, by part (--vit_lr, --aligner_lr) and by matrix (LoRA+), and after a resume."""

from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from swiftrl.model.parts import Parts
from swiftrl.options.options import Options


@dataclass(frozen=True)
class GroupSettings:
    """What the flags ask of one of the optimizer's parameter groups."""

    rate: float
    others: dict[str, Any]
    is_empty: bool = False


def rates_of(model: Any, options: Options, is_vlm: bool, common: float) -> dict[Any, float]:
    parts, own = Parts(model) if is_vlm else None, {"vit": options.vit_lr, "aligner": options.aligner_lr}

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


def settings_of(optimizer: Any) -> list[GroupSettings]:
    names = ("betas", "eps", "weight_decay")
    return [
        GroupSettings(group["lr"], {name: group[name] for name in names if name in group}, not group["params"])
        for group in optimizer.param_groups
    ]


def apply_settings(scheduler: Any, settings: list[GroupSettings], options: Options, stored_rate: Any) -> None:
    """Put this command's settings into a resumed optimizer, with each rate at its place in the schedule."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # through accelerate's wrapper
    groups = scheduler.optimizer.param_groups
    if len(settings) != len(groups):  # DeepSpeed drops empty groups
        settings = [each for each in settings if not each.is_empty]
    if len(settings) != len(groups):
        settings = [GroupSettings(options.learning_rate, {})] * len(groups)
    for place, (group, wanted) in enumerate(zip(groups, settings, strict=True)):
        group.update(wanted.others)
        if isinstance(scheduler, LambdaLR):
            group["initial_lr"] = scheduler.base_lrs[place] = wanted.rate
            group["lr"] = wanted.rate * scheduler.lr_lambdas[place](scheduler.last_epoch)
        elif isinstance(stored_rate, int | float) and stored_rate:  # it keeps the reductions that it has made
            group["lr"] *= options.learning_rate / stored_rate
    scheduler._last_lr = [group["lr"] for group in groups]
