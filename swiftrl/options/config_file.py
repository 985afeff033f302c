"""Converts YAML and JSON config files to command-line arguments."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swiftrl.errors import UserError, first_line, require
from swiftrl.options import environment
from swiftrl.options.flag import Flag

SUFFIXES = (".yaml", ".yml", ".json")
LLAMA_FACTORY_KEYS = {"model_name_or_path", "stage", "finetuning_type"}


def read_config(file: str) -> dict[str, Any]:
    import yaml

    from swiftrl.options.yaml_text import read_yaml, without_repeats

    try:
        data = Path(file).expanduser().read_bytes()
        is_json = file.lower().endswith(".json")
        config = json.loads(data, object_pairs_hook=without_repeats) if is_json else read_yaml(data)
        if isinstance(config, dict):
            return without_repeats((key.strip().replace("-", "_"), value) for key, value in config.items())
    except UserError as error:
        raise UserError(f"in {file}, {error}") from None
    except OSError as error:
        raise UserError(f"the config file {file} cannot be read: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{file}:{line} is not valid YAML: {error.problem}. Fix that line.") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{file} cannot be parsed ({first_line(error)}). Save it as UTF-8 YAML or JSON.") from None
    raise UserError(f"{file} holds no settings. Write one `flag: value` a line.")


def with_config_file(words: list[str], flags: Mapping[str, Flag]) -> tuple[list[str], str | None]:
    """Return the arguments with the config file expanded, and its name. Its settings go first, so that flags win."""
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    if words and words[0].lower().endswith(SUFFIXES) and not words[0].startswith("-"):
        words = ["--config", *words]
    if "--config" not in words:
        return words, None
    index = words.index("--config")
    if words.count("--config") > 1 or index == len(words) - 1:
        raise UserError("give one config file: `swiftrl sft run.yaml`, or `--config run.yaml`.")
    file = words[index + 1]
    config = read_config(file)
    if LLAMA_FACTORY_KEYS & config.keys():
        raise UserError(f"{file} is a LLaMA-Factory config. Run it with `swiftrl train {file}`.")
    for flag in flags.values():
        names = [name for name in (flag.name, *flag.spec.aliases) if name in config]
        require(not names[1:], f"in {file}, `{'` and `'.join(names)}` are one setting. Keep one.")
    variables = config.pop("ENV", None) or {}
    if not isinstance(variables, dict):
        raise UserError(f"ENV in {file} is not a mapping. Write one `NAME: value` a line under it.")
    environment.export(variables, f"ENV in {file}", overwrite=False)
    return as_words(config, flags) + words[:index] + words[index + 2 :], file


def as_words(config: Mapping[str, object], flags: Mapping[str, Flag]) -> list[str]:
    words = []
    for name, value in config.items():
        flag = flags.get(name.replace("-", "_"))
        if str(value).lower() == "false" and ("no" in flag.spec.choices if flag else name == "evaluation_strategy"):
            value = "no"  # YAML reads a bare `no` as a boolean, so other tools write it back as false
        if value == [] and name == "report_to":
            value = "none"
        if value is None or value == []:
            continue
        texts = [as_text(item) for item in value] if isinstance(value, list) else [as_text(value)]
        words += [f"--{name}={texts[0]}"] if len(texts) == 1 and texts[0].startswith("-") else [f"--{name}", *texts]
    return words


def as_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | dict) else str(value)
