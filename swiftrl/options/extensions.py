"""Defaults and checks of the optimizers and callbacks that come from libraries or plugins."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from swiftrl.console import notice
from swiftrl.errors import UserError, did_you_mean, require
from swiftrl.options.groups.evaluation import MetricFlags
from swiftrl.options.no_effect import notice_no_effect
from swiftrl.options.options import Options, flags_in

OPTIMIZERS = ("muon", "galore")
SAME_AS_DEFAULT = ("default", "lorap", "multimodal")  # their learning rates have flags of their own
CALLBACKS = ("early_stop", "lisa", "activation_cpu_offload")
CALLBACKS_AS_IT_IS = {"graceful_exit": "a stopped run always saves", "perf_log": "speed is always logged"}
LEFT_OUT_CALLBACKS = ("adalora", "deepspeed_elastic")
METRICS = ("acc", "infonce", "paired", "reranker")  # ms-swift's, which are logged wherever they apply
PROJECTING = {"galore": "galore_torch", "apollo": "apollo_torch"}  # the start of an --optim, and its package
GALORE_FLAGS = "galore_rank galore_update_proj_gap galore_scale galore_proj_type"


def resolve_extensions(options: Options) -> Options:
    if options.optimizer in SAME_AS_DEFAULT:
        options = replace(options, optimizer=None)
    if options.use_galore or options.optimizer == "galore":
        require(options.optimizer in (None, "galore"), "--use_galore and --optimizer each name one. Keep one.")
        kinds = {"adafactor": "galore_adafactor", "adamw_8bit": "galore_adamw_8bit"}
        optim = options.optim if projection_package(options) else kinds.get(options.optim, "galore_adamw")
        own = [f"{name.removeprefix('galore_')}={getattr(options, name)}" for name in GALORE_FLAGS.split()]
        optim_args = ",".join(filter(None, [*own, options.optim_args]))
        options = replace(options, use_galore=True, optimizer=None, optim=optim, optim_args=optim_args)
    if projection_package(options) and not options.optim_target_modules:
        options = replace(options, optim_target_modules=["layer", "attn", "mlp"])
    if "activation_cpu_offload" in options.callbacks:
        options = with_offloaded_activations(options)
    if options.eval_metric and not options.has_task:
        metric = flags_in(MetricFlags)["metric"].read(options.eval_metric)
        options = replace(options, eval_metric=None, metric=metric, given=options.given | {"metric"})
    return options


def with_offloaded_activations(options: Options) -> Options:
    settings = {"offload": True} | options.gradient_checkpointing_kwargs
    return replace(options, gradient_checkpointing=True, gradient_checkpointing_kwargs=settings)


def projection_package(options: Options) -> str | None:
    """The package of an --optim that projects gradients to a low rank."""
    return PROJECTING.get(options.optim.partition("_")[0])


def check_extensions(options: Options) -> None:
    _check_optimizer(options)
    for name in options.callbacks:
        require(name not in LEFT_OUT_CALLBACKS, f"--callbacks {name} is not supported. Leave it out.")
        if reason := CALLBACKS_AS_IT_IS.get(name):
            notice(f"--callbacks {name} has no effect: {reason}.")
    require(options.early_stop_interval or "early_stop" not in options.callbacks, "add --early_stop_interval N.")
    require(options.lisa_activated_layers or "lisa" not in options.callbacks, "add --lisa_activated_layers N.")
    require(
        not options.lisa_activated_layers or not (options.has_adapters or options.deepspeed or options.world_size > 1),
        "LISA changes which weights train, so it needs --tuner_type full, one process, and no DeepSpeed.",
    )
    notice_no_effect(options, not options.lisa_activated_layers, "lisa_step_interval", "without LISA")
    if not options.external_plugins:
        require_known(options, {})


def plugin_names(options: Options) -> dict[str, list[str]]:
    """For each flag, those of its values that are not built in."""
    named: dict[str, Sequence[str | None]] = {
        "loss_type": options.loss_type if options.command != "rlhf" else [],
        "optimizer": [options.optimizer],
        "eval_metric": [options.eval_metric],
        "callbacks": options.callbacks,
    }
    built_in = _built_in(options)
    return {flag: [name for name in names if name and name not in built_in[flag]] for flag, names in named.items()}


def require_known(options: Options, registries: dict[str, Any]) -> None:
    for flag, names in plugin_names(options).items():
        registered = list(registries.get(flag, ()))
        for name in set(names).difference(registered):
            known = [*_built_in(options)[flag], *registered]
            hint = did_you_mean(name, known) or (f" Choose from: {', '.join(known)}." if known else "")
            raise UserError(f"--{flag} {name} is neither built in here nor registered by --external_plugins.{hint}")


def _built_in(options: Options) -> dict[str, tuple[str, ...]]:
    return {
        "loss_type": options.spec.losses,
        "optimizer": OPTIMIZERS,
        "eval_metric": METRICS,
        "callbacks": (*CALLBACKS, *CALLBACKS_AS_IT_IS),
    }


def _check_optimizer(options: Options) -> None:
    no_effect, projects = partial(notice_no_effect, options), projection_package(options)
    name = "--optimizer muon" if options.optimizer == "muon" else f"--optim {options.optim}"
    require(
        not (projects or options.optimizer == "muon") or not (options.deepspeed or options.fsdp),
        f"{name} needs whole matrices, which DeepSpeed and FSDP2 cut up. Leave those out; DDP works.",
    )
    require(not (projects and options.has_adapters), f"{name} is for full tuning. Add --tuner_type full.")
    require(
        not options.optim.endswith("layerwise") and "lomo" not in options.optim,
        f"{name} steps inside each backward pass, so the update would depend on the micro-batches. Use another.",
    )
    no_effect(options.optimizer == "muon", "optim", "with --optimizer muon")
    no_effect(not projects, "optim_target_modules", "without GaLore or APOLLO")
    no_effect(not options.use_galore, GALORE_FLAGS, "without --use_galore true")
