"""What only a real run needs: features that are built, packages that are installed, and folders that exist."""

from importlib.util import find_spec
from pathlib import Path

from swiftrl.errors import UserError, require
from swiftrl.options.options import TOPICS, UNBUILT, Options, flags_in
from swiftrl.options.resolve import adapter_config

WITHOUT_IT = {
    "ScaleFlags": "each GPU holds a whole model",
    "VllmFlags": "GRPO uses the built-in sampler",
    "FurtherMethodFlags": "the method is plain DPO or GRPO",
}


def check_ready(options: Options) -> None:
    if unbuilt := _unbuilt(options):
        raise UserError("\n".join(unbuilt))
    require(
        not (options.packing and options.method == "dpo" and options.world_size > 1),
        "--packing in DPO on several processes is not built. Leave it out: padding is not computed in any case.",
    )
    for name in {"wandb", "swanlab"} & set(options.report_to):
        require_package(name, f"--report_to {name}")
    if options.quant_method:
        require_package("bitsandbytes", "--quant_method bnb")
    for folder in options.adapters:
        adapter_config(folder)
    if resumed := options.resume_from_checkpoint:
        require(
            all(Path(resumed, name).is_file() for name in ("trainer_state.json", "optimizer.pt")),
            f"--resume_from_checkpoint {resumed} has no trainer_state.json and optimizer.pt. Give a checkpoint-N "
            "folder saved without --save_only_model, or start from its weights with --adapters or --model.",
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
        # A loaded adapter is its own reference already.
        defaults = {
            name: options.adapters if name == "ref_adapters" else f.default for name, f in flags_in(topic).items()
        }
        if moved := [
            f"--{n}" for n, default in defaults.items() if n in options.given and getattr(options, n) != default
        ]:
            lines.append(f"{', '.join(moved)}: not built yet. Without that, {WITHOUT_IT[topic.__name__]}.")
    return lines
