"""Checks that --print_config skips: features must be built, packages installed, and adapters present."""

import os
from importlib.util import find_spec

from swiftrl.data.rows import PAIR_METHODS
from swiftrl.errors import UserError, require
from swiftrl.options.groups.unbuilt import FurtherMethodFlags
from swiftrl.options.options import TOPICS, Options, flags_in
from swiftrl.options.stored import adapter_config
from swiftrl.options.zero import zero_config


def check_ready(options: Options) -> None:
    if unbuilt := _unbuilt(options):
        raise UserError("\n".join(unbuilt))
    require(
        not (options.packing and options.method in (*PAIR_METHODS, "kto") and options.world_size > 1),
        f"--packing in {options.method.upper()} on several processes is not built. Leave it out: padding is not "
        "computed in any case.",
    )
    require(
        not (options.method == "grpo" and options.teacher_model),
        "GRPO with --teacher_model is not built yet. To learn from a teacher, use --rlhf_type gkd.",
    )
    for name in {"wandb", "swanlab"} & set(options.report_to):
        require_package(name, f"--report_to {name}")
    if options.quant_method:
        require_package("bitsandbytes", "--quant_method bnb")
    if options.deepspeed:
        require_package("deepspeed", "--deepspeed")
        zero_config(options)
    for backend in ("DEEPSPEED", "FSDP"):
        require(
            os.environ.get(f"ACCELERATE_USE_{backend}", "").lower() != "true"
            or (backend == "DEEPSPEED" and options.deepspeed),
            f"accelerate is set to use {backend}. Launch without that, and give swiftrl --deepspeed.",
        )
    if options.engine == "colocate":
        require_package("vllm", "--use_vllm true")
    for name in ("adapters", "ref_adapters", "reward_adapters", "teacher_adapters"):
        for folder in getattr(options, name):
            adapter_config(folder, f"--{name}")
    require(
        options.method == "rm" or all(adapter_config(f).get("task_type") != "SEQ_CLS" for f in options.adapters),
        "--adapters holds a reward model. Pass it as --reward_model, or continue it with --rlhf_type rm.",
    )


def require_package(package: str, needed_by: str) -> None:
    require(find_spec(package), f"{needed_by} needs the package {package}. Run `pip install {package}`.")


def _unbuilt(options: Options) -> list[str]:
    lines = []
    for flag in flags_in(*TOPICS[options.command]).values():
        value = getattr(options, flag.name)
        if flag.spec.unbuilt and flag.name in options.given:
            suggestion = f"Choose from: {', '.join(flag.spec.choices)}."
            for item in value if flag.is_list else [value]:
                if item in flag.spec.unbuilt:
                    lines.append(f"--{flag.name} {item} is not built yet. {suggestion}")
    defaults = {name: flag.default for name, flag in flags_in(FurtherMethodFlags).items()}
    defaults["teacher_deepspeed"] = options.deepspeed
    if moved := [f"--{n}" for n, default in defaults.items() if n in options.given and getattr(options, n) != default]:
        lines.append(
            f"{', '.join(moved)}: not built yet. Without that, a teacher is loaded here, sharded as the student is, "
            "and compared on every token."
        )
    return lines
