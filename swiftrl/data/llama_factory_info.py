"""LLaMA-Factory's dataset_info.json. It declares each data set's columns, so no format detection is needed."""

from pathlib import Path
from typing import Any

from swiftrl.data.catalog import DatasetMeta, Preprocess, read_info_file, require_text
from swiftrl.data.cells import structured
from swiftrl.data.columns import KNOWN
from swiftrl.data.preprocessors import MessagesPreprocessor, Record
from swiftrl.data.rows import BadRow
from swiftrl.errors import UserError, did_you_mean, require

ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}
OUR_NAMES = ALPACA | {"kto_tag": "label"}
ROLE_TAGS = {role: role for role in ("user", "assistant", "system")} | {"observation": "tool", "function": "tool_call"}


def llama_factory_entry(folder: str, name: str) -> DatasetMeta:
    file = Path(folder, "dataset_info.json")
    info = read_info_file(file, dict)
    entry = info.get(name)
    if not isinstance(entry, dict):
        raise UserError(f"{file} has no data set {name!r}.{did_you_mean(name, info) or ' Add it there.'}")
    require_text(file, entry, "file_name hf_hub_url ms_hub_url subset split folder formatting")
    for key in ("columns", "tags"):
        require(isinstance(names := entry.get(key) or {}, dict), f"`{key}` in {file} is not an object. Fix it.")
        require_text(file, names, " ".join(names))
    require(entry.get("ranking") in (None, True, False), f"`ranking` in {file} is not true or false, without quotes.")
    rows = entry.get("num_samples")
    require(rows is None or str(rows).isdecimal(), f"`num_samples` in {file} is not a whole number. Give one.")
    on_hub = entry.get("hf_hub_url") or entry.get("ms_hub_url")
    if not on_hub and "file_name" not in entry:
        raise UserError(f"{name} in {file} has no `file_name`, `hf_hub_url` or `ms_hub_url`. Give it one.")
    return DatasetMeta(
        dataset_name=name,
        dataset_path=None if on_hub else str(Path(folder, entry["file_name"])),
        hf_dataset_id=entry.get("hf_hub_url"),
        ms_dataset_id=entry.get("ms_hub_url"),
        subsets=[entry.get("subset") or "default"],
        split=[entry.get("split") or "train"],
        preprocess_func=_declared_columns(entry),
        rows=int(rows) if rows else None,
        folder=entry.get("folder"),
    )


def _declared_columns(entry: dict[str, Any]) -> Preprocess:
    sharegpt, tags = entry.get("formatting", "alpaca") != "alpaca", entry.get("tags") or {}
    declared = ({"messages": "conversations"} if sharegpt else ALPACA) | (entry.get("columns") or {})
    if entry.get("formatting") == "openai" and "messages" not in (entry.get("columns") or {}):
        declared["messages"] = "messages"
    unread = {"response"} if entry.get("ranking") else {"chosen", "rejected"}
    sources = {OUR_NAMES.get(key, key): column for key, column in declared.items() if column and key not in unread}
    roles: dict[str, Any] = {f"{role}_role": tags.get(f"{tag}_tag") for tag, role in ROLE_TAGS.items()}
    tagger = MessagesPreprocessor(role_key=tags.get("role_tag"), content_key=tags.get("content_tag"), **roles)
    # For pre-training, LLaMA-Factory declares the text as the prompt, and the rows have no response.
    response_expected = sharegpt or entry.get("ranking") or "response" in (entry.get("columns") or {})

    def preprocess(row: Record) -> Record:
        found = {name.lower(): value for name, value in row.items()}
        record = {name: found[column.lower()] for name, column in sources.items() if column.lower() in found}
        needed = "messages" if sharegpt else "instruction"
        if needed not in record:
            raise BadRow(f"the column `{sources.get(needed)}`, which dataset_info.json names, is missing")
        if not response_expected and "output" not in record and sources["instruction"] != "instruction":
            return {"text": record["instruction"]}
        if sharegpt:
            for name in {"messages", "chosen", "rejected"} & record.keys():
                turns = structured(record[name])
                record[name] = list(map(tagger.retagged, turns)) if isinstance(turns, list) else tagger.retagged(turns)
        used = {column.lower() for column in sources.values()}
        return {name: value for name, value in row.items() if name not in KNOWN and name.lower() not in used} | record

    return preprocess
