"""YAML and JSON config files, as the command-line words that they stand for."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swiftrl.errors import UserError, first_line
from swiftrl.options import environment
from swiftrl.options.flag import Flag

SUFFIXES = (".yaml", ".yml", ".json")
LLAMA_FACTORY_KEYS = {"model_name_or_path", "stage", "finetuning_type"}


def read_config(file: str) -> dict[str, Any]:
    import yaml

    try:
        data = Path(file).expanduser().read_bytes()
        config = json.loads(data) if file.lower().endswith(".json") else yaml.safe_load(data)
    except OSError as error:
        raise UserError(f"the config file {file} cannot be read: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{file}:{line} is not valid YAML: {error.problem}. Mend that line.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{file} cannot be parsed ({first_line(error)}). Save it as UTF-8 YAML or JSON.") from None
    if not isinstance(config, dict):
        raise UserError(f"{file} holds no settings. Write one `flag: value` a line.")
    return {str(key).strip(): value for key, value in config.items()}


def with_config_file(words: list[str], flags: Mapping[str, Flag]) -> tuple[list[str], str | None]:
    """The file's words go first, so that flags override it."""
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    if words and words[0].lower().endswith(SUFFIXES) and not words[0].startswith("-"):
        words = ["--config", *words]
    if "--config" not in words:
        return words, None
    place = words.index("--config")
    if words.count("--config") > 1 or place == len(words) - 1:
        raise UserError("give one config file: `swiftrl sft run.yaml`, or `--config run.yaml`.")
    file = words[place + 1]
    config = read_config(file)
    if LLAMA_FACTORY_KEYS & config.keys():
        raise UserError(f"{file} is a LLaMA-Factory config. Run it with `swiftrl train {file}`.")
    variables = config.pop("ENV", None) or {}
    if not isinstance(variables, dict):
        raise UserError(f"ENV in {file} is not a mapping. Write one `NAME: value` a line under it.")
    environment.export(variables, f"ENV in {file}", overwrite=False)
    return as_words(config, flags) + words[:place] + words[place + 2 :], file


def as_words(config: Mapping[str, Any], flags: Mapping[str, Flag]) -> list[str]:
    words = []
    for name, value in config.items():
        flag = flags.get(name.replace("-", "_"))
        if value is False and ("no" in flag.spec.choices if flag else name == "evaluation_strategy"):
            value = "no"  # YAML reads a bare `no` as false
        if value is None or value == []:
            continue
        texts = [as_text(item) for item in value] if isinstance(value, list) else [as_text(value)]
        words += [f"--{name}={texts[0]}"] if len(texts) == 1 and texts[0].startswith("-") else [f"--{name}", *texts]
    return words


def as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | dict) else str(value)
