"""What only a real run needs: features that are built, packages that are installed, and folders that exist."""

import os
from importlib.util import find_spec
from pathlib import Path

from swiftrl.data.rows import PAIR_METHODS
from swiftrl.errors import UserError, require
from swiftrl.options.options import TOPICS, UNBUILT, Options, flags_in
from swiftrl.options.resolve import adapter_config
from swiftrl.options.zero import zero_config, zero_stage

WITHOUT_IT = {
    "PartialResumeFlags": "the optimizer is resumed too",
    "FurtherMethodFlags": "a teacher is loaded here, sharded as the student is, and compared on every token",
}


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
    if options.resume_from_checkpoint:
        _check_resumable(Path(options.resume_from_checkpoint), options)


def _check_resumable(folder: Path, options: Options) -> None:
    sharded, whole = any(folder.glob("global_step*")), (folder / "optimizer.pt").is_file()
    afresh = "or start from its weights with --adapters or --model."
    require(
        (folder / "trainer_state.json").is_file() and (sharded or whole),
        f"--resume_from_checkpoint {folder} has no trainer_state.json and optimizer.pt. Give a checkpoint-N "
        f"folder saved without --save_only_model, {afresh}",
    )
    require(
        sharded == bool(options.deepspeed),
        f"--resume_from_checkpoint {folder} was saved {'with' if sharded else 'without'} --deepspeed. "
        f"Resume it in the same way, {afresh}",
    )
    for name in ["critic"] * (options.method == "ppo") + ["reference"] * options.sync_ref_model:
        require(
            (folder / name / "weights.safetensors").is_file(),
            f"--resume_from_checkpoint {folder} holds no {name}. Resume it with the flags that made it, {afresh}",
        )
    if shards := len(list(folder.glob("global_step*/*zero_pp_rank_*_optim_states.pt"))):
        stage_3 = any(folder.glob("global_step*/zero_pp_rank_*_model_states.pt"))
        require(
            (shards == options.world_size or options.save_on_each_node) and stage_3 == (zero_stage(options) == 3),
            f"--resume_from_checkpoint {folder} is sharded over {shards} ranks, by ZeRO-{3 if stage_3 else '1 or 2'}. "
            f"Resume it in the same way, {afresh}",
        )


def require_package(package: str, needed_by: str) -> None:
    require(find_spec(package), f"{needed_by} needs the package {package}. Run `pip install {package}`.")


def _unbuilt(options: Options) -> list[str]:
    lines = []
    for flag in flags_in(*TOPICS[options.command]).values():
        value = getattr(options, flag.name)
        if flag.spec.unbuilt and flag.name in options.given:
            cure = f"Choose from: {', '.join(flag.spec.choices)}."
            chosen = value if flag.is_list else [value]
            lines += [f"--{flag.name} {item} is not built yet. {cure}" for item in chosen if item in flag.spec.unbuilt]
    for topic in UNBUILT:
        defaults = {
            name: options.deepspeed if name == "teacher_deepspeed" else f.default for name, f in flags_in(topic).items()
        }
        if moved := [
            f"--{n}" for n, default in defaults.items() if n in options.given and getattr(options, n) != default
        ]:
            lines.append(f"{', '.join(moved)}: not built yet. Without that, {WITHOUT_IT[topic.__name__]}.")
    return lines
