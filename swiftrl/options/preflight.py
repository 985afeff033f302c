"""Checks that --print_config skips: packages must be installed, and adapters present."""

import os
from dataclasses import replace
from importlib.util import find_spec

from swiftrl.errors import require
from swiftrl.options.extensions import projection_package
from swiftrl.options.options import LORA, Options
from swiftrl.options.stored import adapter_config
from swiftrl.options.zero import zero_config


def check_ready(options: Options) -> None:
    for name in {"wandb", "swanlab", "mlflow"} & set(options.report_to):
        require_package(name, f"--report_to {name}")
    if options.predict_with_generate:
        check_metric(options)
    if options.quant_method:
        require_package("bitsandbytes", "--quant_method bnb")
    if package := projection_package(options):
        require_package(package, f"--optim {options.optim}")
    if options.deepspeed:
        require_package("deepspeed", "--deepspeed")
        zero_config(options)
    if options.teacher_deepspeed and options.loads_teacher:
        zero_config(replace(options, deepspeed=options.teacher_deepspeed))
    require(
        os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() != "true" or options.deepspeed,
        "accelerate is set to use DeepSpeed. Launch without that, and give swiftrl --deepspeed.",
    )
    if options.engine == "colocate":
        require_package("vllm", "--use_vllm true")
    for name in ("adapters", "ref_adapters", "reward_adapters", "teacher_adapters"):
        for folder in getattr(options, name):
            adapter_config(folder, f"--{name}")
    for folder in options.adapters:
        kind = str(adapter_config(folder).get("peft_type")).lower()
        require(
            kind == ("lora" if options.tuner_type in LORA else options.tuner_type),
            f"--adapters {folder} is not a {'LoRA' if options.tuner_type in LORA else options.tuner_type} adapter. "
            f"Add --tuner_type {kind}.",
        )
    task_types = [adapter_config(folder).get("task_type") for folder in options.adapters]
    require(
        options.spec.has_score_head or "SEQ_CLS" not in task_types,
        "--adapters holds a reward model or a classifier. Pass it as --reward_model, or continue it with --rlhf_type "
        "rm or its --task_type.",
    )


def check_metric(options: Options) -> None:
    require(
        options.metric != "rouge" or all(map(find_spec, ("jieba", "nltk", "rouge"))),
        "ROUGE and BLEU need three packages. Run `pip install jieba nltk rouge`, or use --metric acc or a reward.",
    )


def require_package(package: str, needed_by: str) -> None:
    require(find_spec(package), f"{needed_by} needs the package {package}. Run `pip install {package}`.")
