"""Builds DeepSpeed's config from --deepspeed, a preset or a user's file, and checks it against the flags."""

import os
from dataclasses import replace
from typing import Any

from swiftrl.errors import UserError, did_you_mean, require
from swiftrl.options.flag import json_object
from swiftrl.options.groups.scale import ZERO_PRESETS
from swiftrl.options.options import Options

TO_CPU = {"device": "cpu", "pin_memory": True}
LOSS_SCALING = {"loss_scale": 0, "initial_scale_power": 16, "loss_scale_window": 1000, "hysteresis": 2}
BLOCKS = ("zero_optimization", "fp16", "bf16", "optimizer", "scheduler")
UNSUPPORTED = {
    "sequence_parallel_size": "Use the flag --sequence_parallel_size.",
    "pipeline": "Remove it; ZeRO-3 shards a large model.",
    "hybrid_engine": "Remove it.",
}
# Each flag, with the block and the key that stand for it in a config.
SIZE_KEYS = {
    "deepspeed_autotp_size": ("tensor_parallel", "autotp_size"),
    "expert_parallel_size": ("expert_parallel", "autoep_size"),
}
LAYERS = r"(base_model\.model\.)?model\.(language_model\.)?layers\.\d+\."  # a vision tower's are left whole
# The embedding and the LM head stay whole, since the chunked loss reads the head's weight itself.
TENSOR_PARALLEL_LAYERS = [
    {"patterns": [rf"{LAYERS}(self_attn\.[qkv]|mlp\.gate|mlp\.up)_proj\.weight$"], "partition_type": "column"},
    {"patterns": [rf"{LAYERS}(self_attn\.o|mlp\.down)_proj\.weight$"], "partition_type": "row"},
    {"patterns": [rf"{LAYERS}self_attn\.[qk]_norm\.weight$"], "partition_type": "skip", "grad_allreduce": True},
]


def check_zero(options: Options) -> None:
    name, teacher = options.deepspeed, options.teacher_deepspeed
    if teacher and options.loads_teacher and _is_readable(teacher):
        zero_config(replace(options, deepspeed=teacher))
    require(
        not name or options.torch_dtype in (None, "float32") or options.bf16 or options.fp16,
        f"DeepSpeed trains {options.torch_dtype} weights in mixed precision only. Leave out --bf16 and --fp16.",
    )
    if not name or _is_absent_file(name):  # --print_config may run on a machine without the file
        return
    if not _is_readable(name):
        raise UserError(f"--deepspeed {name} is neither a preset nor a JSON file.{did_you_mean(name, ZERO_PRESETS)}")
    config = zero_config(options)
    _check_agreement(config, options)
    for key, fix in UNSUPPORTED.items():
        require(key not in config, f"--deepspeed: `{key}` is not supported. {fix}")
    replaced = {
        "optimizer": "optim optim_args vit_lr aligner_lr lorap_lr_ratio critic_learning_rate",
        "scheduler": "lr_scheduler_kwargs",
    }
    for block, names in replaced.items():
        if block in config and (given := options.given & set(names.split())):
            raise UserError(f"--deepspeed has its own `{block}`, which would override --{min(given)}. Remove one.")
    require(
        not (options.save_only_model and options.load_best_model_at_end),
        "under DeepSpeed, --load_best_model_at_end needs whole checkpoints. Leave out --save_only_model.",
    )
    if config["zero_optimization"]["stage"] == 3:
        require(not options.quant_method, "ZeRO-3 cannot shard quantised weights. Use --deepspeed zero2.")
        require(
            not options.init_weights.startswith(("pissa", "olora")),
            f"--init_weights {options.init_weights} rewrites weights that ZeRO-3 shards. Use --deepspeed zero2.",
        )
        require(
            options.world_size % (options.zero_hpz_partition_size or 1) == 0,
            f"--zero_hpz_partition_size must divide the {options.world_size} processes. Use a node's number of GPUs.",
        )


def with_sizes_of_config(options: Options) -> Options:
    """A config's own tensor-parallel or expert-parallel size counts as that flag."""
    name = options.deepspeed or ""
    if not (name.lstrip().startswith("{") or os.path.isfile(name)):
        return options
    config = json_object("deepspeed", name)
    sizes: dict[str, Any] = {}
    for flag, (block, key) in SIZE_KEYS.items():
        own = config.get(block, {})
        require(isinstance(own, dict), f"--deepspeed: `{block}` must be a JSON object. Fix it.")
        if others := own.keys() - {key, "enabled", "preset_model", "use_grouped_mm"}:
            raise UserError(f"--deepspeed: `{block}.{min(others)}` is not supported. Give only `{key}`.")
        size = own.get(key, 1) or 1 if own.get("enabled", True) else 1
        require(type(size) is int and size > 0, f"--deepspeed: `{block}.{key}` must be a whole number. Fix it.")
        if flag not in options.given:
            sizes[flag] = size
    return replace(options, **sizes)


def zero_stage(options: Options) -> int | None:
    """The ZeRO stage: 0 without DeepSpeed, and None if the config file does not exist."""
    if not options.deepspeed:
        return 0
    return None if _is_absent_file(options.deepspeed) else int(zero_config(options)["zero_optimization"]["stage"])


def shards_every_weight(options: Options) -> bool:
    return bool(options.fsdp) or zero_stage(options) == 3


def offloads(options: Options, what: str) -> bool:
    """Whether DeepSpeed or FSDP2 offloads `what`, which is "optimizer" or "param"."""
    if options.fsdp:
        return options.fsdp.endswith("_offload")
    block = options.deepspeed and zero_config(options)["zero_optimization"].get(f"offload_{what}")
    return isinstance(block, dict) and block.get("device", "none") != "none"


def zero_config(options: Options) -> dict[str, Any]:
    """Return the DeepSpeed config with defaults added. transformers later fills in each "auto" from the flags."""
    name = options.deepspeed or ""
    require(not _is_absent_file(name), f"--deepspeed {name} does not exist. Check the path, or name a preset.")
    config = _preset(name) if name in ZERO_PRESETS else json_object("deepspeed", name)
    if "bfloat16" in config:  # DeepSpeed's older name, which transformers does not know
        config.setdefault("bf16", config.pop("bfloat16"))
    for block in BLOCKS:
        require(isinstance(config.get(block, {}), dict), f"--deepspeed: `{block}` must be a JSON object. Fix it.")
    for key in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"):
        config.setdefault(key, "auto")
    config.setdefault("gradient_clipping", "auto")
    config.setdefault("steps_per_print", 10**9)
    config.setdefault("zero_force_ds_cpu_optimizer", False)  # torch's fused AdamW needs no compiler
    for precision in ("fp16", "bf16"):
        config.setdefault(precision, {}).setdefault("enabled", "auto")
    zero = config.setdefault("zero_optimization", {})
    stage = zero.setdefault("stage", 0)
    require(type(stage) is int and 0 <= stage <= 3, f"--deepspeed: ZeRO has no stage {stage!r}. Use 0, 1, 2 or 3.")
    _set_parallelism(config, options)
    if stage == 3:
        zero.pop("stage3_gather_fp16_weights_on_model_save", None)
        zero["stage3_gather_16bit_weights_on_model_save"] = True  # so that checkpoints hold unsharded weights
        on_shards = options.generates_in_evaluation and not options.ds3_gather_for_generation
        if options.samples_completions or on_shards:
            zero["stage3_prefetch_bucket_size"] = 0  # prefetching assumes that each forward pass repeats the last
        if options.zero_hpz_partition_size:
            zero["zero_hpz_partition_size"] = options.zero_hpz_partition_size
    return config


def _set_parallelism(config: dict[str, Any], options: Options) -> None:
    config.pop("tensor_parallel", None)
    if (size := options.deepspeed_autotp_size) > 1:
        layers = {"use_default_specs": False, "layer_specs": TENSOR_PARALLEL_LAYERS}
        config["tensor_parallel"] = {"autotp_size": size, "partition_config": layers}
    experts = config.pop("expert_parallel", {})
    if (size := options.expert_parallel_size) > 1:
        own = {"enabled": True, "autoep_size": size, "moe_layer_pattern": f"{LAYERS}mlp"}
        config["expert_parallel"] = {"use_grouped_mm": bool(options.bf16) and not options.use_cpu} | experts | own


def _preset(name: str) -> dict[str, Any]:
    stage = int(name[4])
    zero: dict[str, Any] = {"stage": stage, "overlap_comm": False, "contiguous_gradients": True}
    if stage < 3:
        zero |= {"allgather_bucket_size": 2 * 10**8, "reduce_bucket_size": 2 * 10**8}
    else:
        sized = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
        zero |= dict.fromkeys(sized, "auto")
    if name.endswith("_offload"):
        offloaded = ("optimizer", "param") if stage == 3 else ("optimizer",)
        zero |= {f"offload_{what}": dict(TO_CPU) for what in offloaded}
    return {"zero_optimization": zero, "fp16": dict(LOSS_SCALING)}


def _is_readable(name: str) -> bool:
    return name in ZERO_PRESETS or name.lstrip().startswith("{") or os.path.isfile(name)


def _is_absent_file(name: str) -> bool:
    return name.endswith(".json") and not os.path.exists(name)


def _check_agreement(config: dict[str, Any], options: Options) -> None:
    """Stop if the config contradicts the flags. transformers would notice only after loading the weights."""
    batch, steps = options.per_device_train_batch_size, options.gradient_accumulation_steps
    expected = {
        "train_micro_batch_size_per_gpu": batch,
        "gradient_accumulation_steps": steps,
        "train_batch_size": options.global_batch,
        "gradient_clipping": options.max_grad_norm,
        "fp16.enabled": options.fp16,
        "bf16.enabled": options.bf16,
        "optimizer.params.lr": options.learning_rate,
        "optimizer.params.betas": [options.adam_beta1, options.adam_beta2],
        "optimizer.params.eps": options.adam_epsilon,
        "optimizer.params.weight_decay": options.weight_decay,
        "scheduler.params.warmup_max_lr": options.learning_rate,
    }
    for path, value in expected.items():
        found: object = config
        for key in path.split("."):
            found = found.get(key) if isinstance(found, dict) else None
        require(
            value is None or found in (None, "auto", value),
            f'--deepspeed sets `{path}` to {found}, and the flags make it {value}. Set it to "auto", or change them.',
        )
