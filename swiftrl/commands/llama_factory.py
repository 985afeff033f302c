"""`swiftrl train`: run a LLaMA-Factory config as the swiftrl command that it stands for."""

import os
import shlex
import sys
from itertools import takewhile

from swiftrl.console import say
from swiftrl.options import environment
from swiftrl.options.llama_factory import read_settings, settings_in, translate
from swiftrl.redact import redacted_settings


def equivalent_words(arguments: list[str]) -> list[str]:
    file, *rest = arguments[1:] if arguments[0] == "--config" and arguments[1:] else arguments
    if file.startswith("--"):
        settings, flags = settings_in(arguments), []
    else:
        overrides = list(takewhile(lambda word: not word.startswith("--"), rest))
        settings, flags = read_settings(file, overrides), rest[len(overrides) :]
    command = translate(settings)
    words = command.words + flags
    only_printing = any(word.replace("-", "_").startswith("__print_config") for word in words)
    variables = dict(command.variables)
    if not environment.is_launched() and "--use_cpu" not in words and (gpus := _gpu_count(only_printing)) > 1:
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
