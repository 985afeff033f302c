"""Choosing the files of a folder that hold the requested subset and split."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from swiftrl.checkpoints import read_record
from swiftrl.data.readers.files import KINDS, kind_of
from swiftrl.errors import UserError, first_line, require

RECORDS = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow")  # not data
UNREADABLE = (".xlsx", ".xls", ".ods", ".zip", ".7z", ".tar", ".tgz", ".pkl", ".avro", ".orc")
WHOLE_FOLDER = "**/*"
HELD_OUT = r"(test(ing)?|dev|val|valid|validation|eval(uation)?|h[eo]ld[_-]?out)"
SPLIT_END = r"(set|data|split)?([_. -]|\d|$)"
TRAIN_SPLIT = re.compile(rf"(^|[_. -])train(ing)?{SPLIT_END}")
OTHER_SPLIT = re.compile(rf"(^|[_. -]){HELD_OUT}{SPLIT_END}")
# With no training file to compare with, the word must start or end the name: `web_dev_questions` is no split.
SURELY_OTHER_SPLIT = re.compile(rf"^(test|val|valid|validation){SPLIT_END}|(^|[_. -]){HELD_OUT}(_?set)?[\d_-]*(\.|$)")


def possible_data_files(folder: Path) -> list[Path]:
    return [
        file
        for file in sorted(folder.rglob("*"))
        if kind_of(file) in (*KINDS, *UNREADABLE)
        and not RECORDS.fullmatch(file.name)
        and not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
        and file.is_file()
    ]


def chosen_files(folder: Path, subset: str | None, splits: Sequence[str], for_training: bool) -> list[Path]:
    """Choose the files that the folder's metadata names for these splits. Without metadata, go by the file names."""
    if "_data_files" in read_record(folder / "state.json") or (folder / "dataset_dict.json").is_file():
        return _saved(folder, splits if subset in (None, "all") else [subset])
    if patterns := card_patterns(folder, subset, splits):
        files = matching(folder, patterns)
        require(files, f"{folder} has no data files at {', '.join(patterns)}, where its README.md puts them.")
        return files
    files = _by_name(_readable(folder), None if subset == "all" else subset, for_training)
    require(files, f"{folder} has no data files{f' named {subset}' if subset else ''}. Known kinds: {' '.join(KINDS)}.")
    return files


def matching(folder: Path, patterns: list[str]) -> list[Path]:
    from fsspec.utils import glob_translate

    wanted = re.compile("|".join(map(glob_translate, patterns)))
    names = {file: name for file, name in _readable(folder).items() if wanted.match(name)}
    # A config that names only a folder leaves it to the files' names to tell the splits apart.
    return _by_name(names, None, for_training=True) if patterns[0].endswith(WHOLE_FOLDER) else list(names)


def _readable(folder: Path) -> dict[Path, str]:
    return {file: file.relative_to(folder).as_posix() for file in possible_data_files(folder) if kind_of(file) in KINDS}


def _by_name(names: dict[Path, str], subset: str | None, for_training: bool) -> list[Path]:
    """Choose the training files by name. `subset` picks a subfolder, or files by the start of their names."""
    files = [file for file in names if not subset or re.search(rf"(^|/){re.escape(subset)}[/.-]", names[file])]
    # Beside other data, text files are licences and notes.
    files = [file for file in files if kind_of(file) != ".txt"] or files
    splits = {file: _split_of(names[file], OTHER_SPLIT) for file in files}
    if "train" not in splits.values():
        splits = {file: _split_of(names[file], SURELY_OTHER_SPLIT) if for_training else None for file in files}
    kept = [file for file in files if splits[file] != "other"] or files
    # A split that is there in several formats is read once.
    stems = {file: (file.parent, file.name.partition(".")[0]) for file in kept}
    first_kind = {stems[file]: kind_of(file) for file in reversed(kept)}
    return [file for file in kept if not TRAIN_SPLIT.search(file.name) or kind_of(file) == first_kind[stems[file]]]


def _split_of(name: str, other_split: re.Pattern[str]) -> str | None:
    """Return the split that a path names, if any. The innermost part that names one decides."""
    for part in reversed(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().split("/")):
        if TRAIN_SPLIT.search(part):
            return "train"
        if other_split.search(part):
            return "other"
    return None


def _saved(folder: Path, splits: Sequence[str]) -> list[Path]:
    """Return these splits' files, in a folder that `save_to_disk` wrote."""
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
    except (OSError, ValueError, LookupError) as error:
        raise UserError(f"{folder} cannot be read ({first_line(error)}). Check that it is whole.") from None
    tables = _of_splits(folder, saved if isinstance(saved, dict) else {"train": saved}, splits)
    return [folder / os.path.relpath(file["filename"], folder) for table in tables for file in table.cache_files]


def card_configs(folder: Path) -> Any:
    """Return the data set card's configs by name, as a `MetadataConfigs`, or an empty dict if it has none."""
    card = folder / "README.md"
    if not card.is_file() or not re.search(rb"(?m)^configs:", card.read_bytes()):
        return {}
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    try:
        configs = MetadataConfigs.from_dataset_card_data(DatasetCard.load(card).data)
        configs.get_default_config_name()  # which raises if there are two
    except Exception as error:  # YAML, the hub's client and `datasets` each have their own kinds
        raise UserError(f"the `configs` in {card} cannot be read ({first_line(error)}). Fix them.") from None
    return configs


def card_patterns(folder: Path, subset: str | None, splits: Sequence[str]) -> list[str]:
    """Return the file patterns that the data set card gives for these splits of a config, or of its default one."""
    if not (configs := card_configs(folder)):
        return []
    from datasets.data_files import sanitize_patterns

    name = subset or configs.get_default_config_name()
    require(name, f"{folder} has the subsets {', '.join(configs)}. Choose one, as in NAME:{next(iter(configs))}.")
    patterns = []
    wanted = list(configs) if name == "all" and "all" not in configs else [name]
    for config in (configs[key] for key in wanted if key in configs):
        within = Path(config.get("data_dir") or "")
        files = config.get("data_files") or (WHOLE_FOLDER if config.get("data_dir") else [])
        for of_split in _of_splits(folder, sanitize_patterns(files), splits):
            patterns += [(within / pattern).as_posix() for pattern in of_split]
    return list(dict.fromkeys(patterns))


def _of_splits(folder: Path, by_split: dict[str, Any], splits: Sequence[str]) -> list[Any]:
    """Return the values of the requested splits. A lone split serves as the training split, whatever its name."""
    if len(by_split) == 1 and "train" in splits:
        return list(by_split.values())
    found = [by_split[split] for split in splits if split in by_split]
    alike = [name for name in by_split if name.startswith(splits[0])]  # such as train_sft
    found = found or [by_split[name] for name in alike if len(alike) == 1]
    choice = next(iter(alike or by_split), "NAME")
    require(found, f"{folder} has the splits {', '.join(by_split)}. Choose one, as in {folder}:{choice}.")
    return found
