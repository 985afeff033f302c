"""Named data sets: popular ones on ModelScope, those that plugins register, and those in info files."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swiftrl.data.preprocessors import AutoPreprocessor, Preprocessed, Record, ResponsePreprocessor
from swiftrl.errors import UserError, first_line, require

Preprocess = Callable[..., Preprocessed]  # it takes a row, or else a whole table (see hooks.py)


@dataclass
class SubsetDataset:
    name: str | None = None
    subset: str = "default"
    split: list[str] | None = None
    preprocess_func: Preprocess | None = None
    is_weak_subset: bool = False  # left out of `:all`


@dataclass
class DatasetMeta:
    ms_dataset_id: str | None = None
    hf_dataset_id: str | None = None
    dataset_path: str | None = None
    dataset_name: str | None = None
    ms_revision: str | None = None
    hf_revision: str | None = None
    subsets: Sequence[str | SubsetDataset] = field(default_factory=lambda: ["default"])
    split: list[str] = field(default_factory=lambda: ["train"])
    preprocess_func: Preprocess | None = None
    load_function: Callable[..., Any] | None = None
    tags: list[str] = field(default_factory=list)
    help: str | None = None
    huge_dataset: bool = False
    rows: int | None = None  # the number of rows to use, like `#N` after a name
    folder: str | None = None  # within a hub repository

    @property
    def names(self) -> list[str]:
        if self.dataset_name:
            return [self.dataset_name]
        return [name for name in (self.ms_dataset_id, self.hf_dataset_id, self.dataset_path) if name]


registered: list[DatasetMeta] = []


def register_dataset(meta: DatasetMeta, *, exist_ok: bool = False) -> None:
    registered.insert(0, meta)  # the latest wins


def read_info_file(file: str | Path, kind: type) -> Any:
    try:
        info = json.loads(Path(file).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{file} cannot be read ({first_line(error)}). Check the path and the JSON.") from None
    if not isinstance(info, kind):
        raise UserError(
            f"{file} is in the other format. A list of data sets goes in --custom_dataset_info; "
            "an object keyed by name is LLaMA-Factory's, and its folder goes in --dataset_dir."
        )
    return info


def require_text(file: str | Path, entry: dict[str, Any], keys: str) -> None:
    for key in keys.split():
        require(isinstance(entry.get(key) or "", str), f"`{key}` in {file} is not text. Put it in quotes.")


def custom_entries(file: str) -> list[DatasetMeta]:
    """Read a file of ms-swift's --custom_dataset_info. A relative path may start at the file's own folder."""

    def with_columns(settings: dict[str, Any]) -> dict[str, Any]:
        rest = {key: value for key, value in settings.items() if key != "columns"}
        if "columns" in settings:
            rest["preprocess_func"] = AutoPreprocessor(columns=settings["columns"])
        return rest

    try:
        entries = [DatasetMeta(**with_columns(entry)) for entry in read_info_file(file, list)]
        for meta in entries:
            meta.subsets = [meta.subsets] if isinstance(meta.subsets, str) else meta.subsets
            meta.subsets = [SubsetDataset(**with_columns(s)) if isinstance(s, dict) else s for s in meta.subsets]
            meta.split = [meta.split] if isinstance(meta.split, str) else meta.split
            require_text(file, vars(meta), "ms_dataset_id hf_dataset_id dataset_path dataset_name")
    except (TypeError, AttributeError) as error:
        raise UserError(f"{file} has an entry that cannot be used ({first_line(error)}). Fix it.") from None
    for meta in entries:
        if meta.dataset_path and not Path(meta.dataset_path).exists():
            meta.dataset_name = meta.dataset_name or meta.dataset_path
            meta.dataset_path = str(Path(file).parent / meta.dataset_path)
    return entries


def _editing(**edits: Callable[[str], str]) -> Preprocess:
    return lambda row: row | {name: edit(row[name]) for name, edit in edits.items() if isinstance(row.get(name), str)}


def _without_answer_mark(text: str) -> str:
    return text.removeprefix("Answer: ").strip() if text.startswith("Answer: ") else text


def _emoji_pair(row: Record) -> Preprocessed:
    row = {name: value.replace("\ufe0f", "") if isinstance(value, str) else value for name, value in row.items()}
    return ResponsePreprocessor(columns={"answer_zh": "response", "answer_en": "rejected_response"})(row)


def _not_thinking(suffix: str) -> Preprocess:
    return _editing(query=lambda text: text + suffix, response=lambda text: f"<think>\n\n</think>\n\n{text}")


# These two prompts are part of their data sets, so rewording them would change the task.
OCR_PROMPT = "Using LaTeX to perform OCR on the image."
CLEVR_SUFFIX = " Output the thinking process in <think> </think> and final answer (number) in <answer> </answer> tags."
SELF_COGNITION: list[str | SubsetDataset] = [
    "default",
    SubsetDataset("qwen3", preprocess_func=_not_thinking(" /no_think")),
    SubsetDataset("empty_think", preprocess_func=_not_thinking("")),
]
FREQUENT = [
    DatasetMeta("swift/self-cognition", "modelscope/self-cognition", subsets=SELF_COGNITION),
    DatasetMeta(
        "AI-ModelScope/alpaca-gpt4-data-zh",
        "llm-wizard/alpaca-gpt4-data-zh",
        preprocess_func=_editing(input=lambda text: text.removeprefix("\u8f93\u5165\uff1a")),  # "Input:"
    ),
    DatasetMeta("AI-ModelScope/alpaca-gpt4-data-en", "vicgalle/alpaca-gpt4"),
    DatasetMeta("AI-MO/NuminaMath-TIR", "AI-MO/NuminaMath-TIR"),
    DatasetMeta(
        "AI-ModelScope/LongAlpaca-12k", "Yukang/LongAlpaca-12k", preprocess_func=_editing(output=_without_answer_mark)
    ),
    DatasetMeta(
        "AI-ModelScope/LaTeX_OCR",
        "linxy/LaTeX_OCR",
        subsets=["default", "human_handwrite", "human_handwrite_print", "synthetic_handwrite", "small"],
        split=["train", "validation", "test"],
        preprocess_func=lambda row: row | {"query": OCR_PROMPT},
    ),
    DatasetMeta("swift/RLAIF-V-Dataset", "openbmb/RLAIF-V-Dataset"),
    DatasetMeta("hjh0119/shareAI-Llama3-DPO-zh-en-emoji", "shareAI/DPO-zh-en-emoji", preprocess_func=_emoji_pair),
    DatasetMeta(
        "AI-ModelScope/clevr_cogen_a_train",
        "leonardPKU/clevr_cogen_a_train",
        preprocess_func=_editing(problem=lambda text: text + CLEVR_SUFFIX),
    ),
]
