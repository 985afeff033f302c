"""Checks that --print_config skips: features must be built, packages installed, and adapters present."""

import os
from importlib.util import find_spec

from swiftrl.errors import UserError, require
from swiftrl.options.groups.unbuilt import FurtherMethodFlags
from swiftrl.options.options import Options, flags_in
from swiftrl.options.stored import adapter_config
from swiftrl.options.zero import zero_config


def check_ready(options: Options) -> None:
    _check_built(options)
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
    task_types = [adapter_config(folder).get("task_type") for folder in options.adapters]
    require(
        options.spec.has_score_head or "SEQ_CLS" not in task_types,
        "--adapters holds a reward model. Pass it as --reward_model, or continue it with --rlhf_type rm.",
    )


def require_package(package: str, needed_by: str) -> None:
    require(find_spec(package), f"{needed_by} needs the package {package}. Run `pip install {package}`.")


def _check_built(options: Options) -> None:
    defaults = {name: flag.default for name, flag in flags_in(FurtherMethodFlags).items()}
    defaults["teacher_deepspeed"] = options.deepspeed
    if moved := [f"--{n}" for n, default in defaults.items() if n in options.given and getattr(options, n) != default]:
        raise UserError(
            f"{', '.join(moved)}: not built yet. Without that, a teacher is loaded here, sharded as the student is, "
            "and compared on every token."
        )
