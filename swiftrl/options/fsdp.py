"""Reads the ways in which other tools ask for FSDP. Each comes down to a preset, and gradient checkpointing."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from swiftrl.console import notice
from swiftrl.errors import UserError, did_you_mean, first_line, require
from swiftrl.options.extensions import with_offloaded_activations
from swiftrl.options.flag import BOOLEANS, json_object
from swiftrl.options.groups.scale import FSDP_PRESETS
from swiftrl.options.options import Options

LAUNCHED_WITH_FSDP = "ACCELERATE_USE_FSDP"  # `accelerate launch` sets it, and a variable FSDP_* for each setting
STRATEGIES = ("full_shard", "shard_grad_op", "auto_wrap", "offload")  # the words of transformers' --fsdp
OFFLOAD = ("offload_params", "cpu_offload")
SHARDING = ("sharding_strategy", "reshard_after_forward")
# These change neither what is learnt nor what a checkpoint holds.
PLUMBING = (
    "version", "auto_wrap_policy", "transformer_layer_cls_to_wrap", "min_num_params", "cpu_ram_efficient_loading",
    "state_dict_type", "sync_module_states", "use_orig_params", "backward_prefetch", "forward_prefetch",
    "limit_all_gathers",
)  # fmt: skip
KEYS = (*OFFLOAD, *SHARDING, *PLUMBING, "activation_checkpointing", "activation_cpu_offload")


def resolve_fsdp(options: Options) -> Options:
    """Afterwards `fsdp` is a preset or None."""
    asked = _asked(options)
    if asked is None:
        require(not options.fsdp_config, "--fsdp_config needs --fsdp fsdp2. Add that, or leave it out.")
        return replace(options, fsdp=None)
    words, config = asked
    config = {str(key).removeprefix("fsdp_"): value for key, value in (config | options.fsdp_config).items()}
    for key, value in config.items():
        require(
            key in KEYS or key.startswith("_") or not (value and _is_on(value, default=True)),
            f"FSDP's `{key}` is not supported.{did_you_mean(key, KEYS) or ' Leave it out.'}",
        )
    strategy = " ".join([*words, *(str(config.get(key)) for key in SHARDING)]).lower()
    require(
        "hybrid" not in strategy and "no_shard" not in strategy,
        "FSDP shards over all ranks here. Use full_shard, or --deepspeed zero3 with --zero_hpz_partition_size.",
    )
    if "shard_grad_op" in strategy or not _is_on(config.get("reshard_after_forward"), default=True):
        notice("FSDP frees each layer's weights after its forward pass, as with full_shard. The result is the same.")
    if str(config.get("version")) == "1":
        notice("the config asks for FSDP 1. This run uses FSDP2, which gives the same result.")
    offloads = "offload" in words or any(_is_on(config.get(key)) for key in OFFLOAD)
    checkpointing = _is_on(config.get("activation_checkpointing")) or options.gradient_checkpointing
    if _is_on(config.get("activation_cpu_offload")):
        options, checkpointing = with_offloaded_activations(options), True
    if unread := [key for key in ("transformer_layer_cls_to_wrap", "min_num_params") if config.get(key)]:
        notice(f"FSDP's {' and '.join(unread)}: no effect, since each layer of the model is sharded on its own.")
    return replace(options, fsdp=FSDP_PRESETS[offloads], fsdp_config={}, gradient_checkpointing=checkpointing)


def _asked(options: Options) -> tuple[list[str], dict[str, Any]] | None:
    """The words of the strategy, and the other settings. None if the run does not use FSDP."""
    name = options.fsdp
    if not name and _is_on(os.environ.get(LAUNCHED_WITH_FSDP)):
        return [], {key: os.environ[variable] for key in KEYS if (variable := f"FSDP_{key.upper()}") in os.environ}
    if not name or not _is_on(name, default=True):
        return None
    if name in FSDP_PRESETS or _is_on(name):
        return name.split("_")[1:], {}
    if set(name.split()) <= set(STRATEGIES) or "shard" in name.split()[0].split("_"):
        return name.split(), {}
    if options.print_config and name.endswith((".json", ".yaml", ".yml")) and not os.path.exists(name):
        return [], {}  # --print_config may run on a machine without the file
    record = _read(name)
    config = record.get("fsdp_config") or {}
    require(
        isinstance(config, dict) and {"fsdp", "fsdp_config"} & record.keys(),
        f"--fsdp {name} has no mapping `fsdp_config`. Give a config of ms-swift or accelerate, or fsdp2.",
    )
    words = record.get("fsdp") or []
    return list(map(str, words)) if isinstance(words, list) else str(words).split(), config


def _read(name: str) -> dict[str, Any]:
    if name.lstrip().startswith("{") or (name.endswith(".json") and os.path.isfile(name)):
        return json_object("fsdp", name)
    require(os.path.isfile(name), f"--fsdp {name} is neither a preset nor a file.{did_you_mean(name, FSDP_PRESETS)}")
    try:
        record = yaml.safe_load(Path(name).read_bytes())
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"--fsdp {name}{line} is not valid YAML ({error.problem}). Fix that line.") from None
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"--fsdp {name} cannot be read ({first_line(error)}). Give JSON or YAML.") from None
    return record if isinstance(record, dict) else {}


def _is_on(value: object, default: bool = False) -> bool:
    return BOOLEANS.get(str(value).lower(), default)
