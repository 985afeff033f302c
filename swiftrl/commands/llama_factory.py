"""`swiftrl train`, `chat`, `api` and `export`: run a LLaMA-Factory config as the swiftrl command that it stands for."""

import os
import shlex
import sys
from itertools import takewhile

from swiftrl.console import say
from swiftrl.options import environment
from swiftrl.options.config_file import LLAMA_FACTORY_KEYS, SUFFIXES, read_config
from swiftrl.options.llama_factory import read_settings, settings_in, translate
from swiftrl.options.llama_factory_use import translate_use
from swiftrl.redact import redacted_settings


def is_their_export(arguments: list[str]) -> bool:
    """`swiftrl export` also takes a config file of its own flags."""
    if arguments[0].lower().endswith(SUFFIXES) and not arguments[0].startswith("-"):
        return bool(LLAMA_FACTORY_KEYS & read_config(arguments[0]).keys())
    return "--model_name_or_path" in arguments


def equivalent_words(arguments: list[str], name: str = "train") -> list[str]:
    file, *rest = arguments[1:] if arguments[0] == "--config" and arguments[1:] else arguments
    if file.startswith("--"):
        settings, flags = settings_in(arguments), []
    else:
        overrides = list(takewhile(lambda word: not word.startswith("--"), rest))
        settings, flags = read_settings(file, overrides), rest[len(overrides) :]
    if name == "train" and settings.is_on("do_predict") and not settings.is_on("do_train"):
        name = "predict"
    command = translate(settings) if name == "train" else translate_use(name, settings)
    words = command.words + flags
    only_printing = any(word.replace("-", "_").startswith("__print_config") for word in words)
    variables = dict(command.variables)
    may_launch = name in ("train", "predict") and not environment.is_launched() and "--use_cpu" not in words
    if may_launch and (gpus := _gpu_count(only_printing)) > 1:
        variables["NPROC_PER_NODE"] = os.environ.get("NPROC_PER_NODE", str(gpus))  # LLaMA-Factory uses every GPU
    environment.export(variables, settings.file, overwrite=True)
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    line = " ".join([*assignments, "swiftrl", shlex.join(words)])
    say(f"The same as:\n{redacted_settings(line)}\n", sys.stderr if only_printing else None)
    return words


def _gpu_count(without_torch: bool) -> int:
    if without_torch:
        return len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    import torch

    return torch.cuda.device_count()
