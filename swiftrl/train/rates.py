"""Learning rates that differ by model, by part (--vit_lr, --aligner_lr) and by matrix (LoRA+), and after a resume."""

from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import PreTrainedModel

from swiftrl.model.load import causal_lm
from swiftrl.model.parts import Parts
from swiftrl.options.options import Options
from swiftrl.train.runner import ModelRunner


@dataclass(frozen=True)
class GroupSettings:
    """What the flags ask of one of the optimizer's parameter groups."""

    rate: float
    others: dict[str, object]
    is_empty: bool = False


def learning_rates(runner: ModelRunner) -> dict[nn.Parameter, float]:
    options, models = runner.options, runner.models
    rates = _rates_of(causal_lm(models.policy), options, bool(runner.vision), options.learning_rate)
    if models.critic is None:
        return rates
    own = options.learning_rate if options.critic_learning_rate is None else options.critic_learning_rate
    return _rates_of(models.critic, options, bool(runner.vision), own) | rates


def _rates_of(model: PreTrainedModel, options: Options, is_vlm: bool, common: float) -> dict[nn.Parameter, float]:
    parts = Parts(model) if is_vlm else None
    by_part = {"vit": options.vit_lr, "aligner": options.aligner_lr}

    def rate(name: str) -> float:
        base = by_part.get(parts.of(name).removeprefix("audio_")) if parts else None
        ratio = options.lorap_lr_ratio if "lora_B" in name or "lora_embedding_B" in name else None
        return (common if base is None else base) * (ratio or 1)

    return {parameter: rate(name) for name, parameter in model.named_parameters()}


def set_rates(optimizer: Optimizer, rates: dict[nn.Parameter, float], common: float) -> None:
    """Split the optimizer's groups by rate. The first keep the common rate, since that is the one that is logged."""
    for group in list(optimizer.param_groups):
        if group["lr"] != common:  # a plugin's own rate
            continue
        members = group["params"]
        group["params"] = [parameter for parameter in members if rates[parameter] == common]
        for value in sorted({rates[parameter] for parameter in members} - {common}):
            optimizer.add_param_group(group | {"params": [p for p in members if rates[p] == value], "lr": value})


def settings_of(optimizer: Optimizer) -> list[GroupSettings]:
    names = ("betas", "eps", "weight_decay")
    return [
        GroupSettings(group["lr"], {name: group[name] for name in names if name in group}, not group["params"])
        for group in optimizer.param_groups
    ]


def apply_settings(
    scheduler: LRScheduler, settings: list[GroupSettings], options: Options, stored_rate: object
) -> None:
    """Put this command's settings into a resumed optimizer, with each rate at its current point in the schedule."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # through accelerate's wrapper
    groups = scheduler.optimizer.param_groups
    if len(settings) != len(groups):  # DeepSpeed drops empty groups
        settings = [each for each in settings if not each.is_empty]
    if len(settings) != len(groups):
        settings = [GroupSettings(options.learning_rate, {})] * len(groups)
    for index, (group, wanted) in enumerate(zip(groups, settings, strict=True)):
        group.update(wanted.others)
        if isinstance(scheduler, LambdaLR):
            group["initial_lr"] = scheduler.base_lrs[index] = wanted.rate
            group["lr"] = wanted.rate * scheduler.lr_lambdas[index](scheduler.last_epoch)
        elif isinstance(stored_rate, int | float) and stored_rate:  # a plateau schedule keeps its reductions
            group["lr"] *= options.learning_rate / stored_rate
    scheduler._last_lr = [group["lr"] for group in groups]
