"""Restores settings from a checkpoint's args.json, whether swiftrl or ms-swift wrote it.

A checkpoint may be untrusted, so no setting is restored that would run code or read a file of its choosing.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from swiftrl.checkpoints import MANIFEST, missing_file, read_record
from swiftrl.errors import UserError, first_line, require
from swiftrl.options import environment
from swiftrl.options.config_file import as_text
from swiftrl.options.groups.tasks import TaskFlags
from swiftrl.options.method_table import TASKS
from swiftrl.options.options import COMMON, Options, flags_in

PROMPTING = "system use_chat_template enable_thinking response_prefix max_pixels processor_kwargs norm_bbox"
BASE = "model_revision quant_method quant_bits bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_compute_dtype"
TASK = " ".join(flags_in(TaskFlags))
DATA = "val_dataset columns disable_auto_column_mapping dataset_encoding dataset_dir model_name model_author"


def checkpoint_of(options: Options) -> Path | None:
    """The local folder of the last adapter, or else of the model. Its settings are those that the model expects."""
    name = options.adapters[-1] if options.adapters else options.model
    return Path(name).expanduser().resolve() if isinstance(name, str) and Path(name).expanduser().is_dir() else None


def own_checkpoint(options: Options) -> Path | None:
    """Like `checkpoint_of`, but None for a download in the hub's cache, where results must not be written."""
    return None if options.downloaded.keys() & options.adapters[-1:] else checkpoint_of(options)


def stored_args(folder: Path | None) -> dict[str, Any]:
    if not folder or not (path := folder / "args.json").is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Fix it, or add --load_args false.") from None


def adapter_config(folder: str, flag: str = "--adapters") -> dict[str, Any]:
    path = Path(folder, "adapter_config.json")
    if not path.is_file():
        if Path(folder, "config.json").is_file():
            raise UserError(f"{flag} {folder} holds a full model. Pass it as {flag.replace('adapters', 'model')}.")
        raise UserError(f"{flag} {folder} has no adapter_config.json. Give a LoRA run's checkpoint-N folder.")
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Give another checkpoint.") from None


def recorded_base(adapter: str) -> str | None:
    """The base model that an adapter records. A local folder is preferred, then the name that its user gave."""
    args = read_record(Path(adapter, "args.json"))
    names = [read_record(Path(adapter, MANIFEST)).get("base_model"), args.get("model"), args.get("model_dir")]
    names.append(adapter_config(adapter).get("base_model_name_or_path"))
    known = [name for name in names if name and isinstance(name, str)]
    return next(filter(os.path.isdir, known), next(iter(known), None))


def require_complete(folder: str) -> None:
    """Stop if the checkpoint lacks a weights file. Its optimizer state may be missing: users delete that."""
    reason = Path(folder, MANIFEST).exists() and missing_file(Path(folder), "*model*.safetensors")
    require(not reason, f"{folder} is not whole: {reason}. Copy it again, or give another checkpoint.")


def restore(options: Options) -> Options:
    if not options.load_args:
        return options
    args = stored_args(checkpoint_of(options))
    options = _take(options, args, f"torch_dtype {PROMPTING}")
    options = _take_thinking(options, args)
    if _has_task(args):
        cuts_texts = args.get("truncation_strategy") in ("left", "right", "proportional")
        options = _take(options, args, f"{TASK} {'max_length truncation_strategy' * cuts_texts}")
    if isinstance(variables := args.get("env"), dict):
        media = {name: variables[name] for name in environment.MEDIA.split() if name in variables}
        environment.export(media, "args.json", overwrite=False)
    if not options.adapters:
        return options
    first = stored_args(Path(options.adapters[0]))
    if first.get("quant_method") != "bnb" or options.given & {"quant_method", "quant_bits"}:
        first = {name: value for name, value in first.items() if not name.startswith("quant_")}
    if "model" in options.given and options.model != first.get("model"):
        first.pop("model_revision", None)
    options = _take(options, first, BASE)
    if "swiftrl_version" in first:  # ms-swift defaults to ModelScope, which says little about where the model is
        options = _take(options, first, "use_hf")
    return take_rope_scaling(_take_swift_tokens(options, args))


def _has_task(args: dict[str, Any]) -> bool:
    return args.get("task_type") in TASKS and not args.get("rlhf_type")  # ms-swift calls a reward model seq_cls


def take_task_type(options: Options) -> Options:
    """Training that starts from a checkpoint goes on with its task."""
    args = read_record(folder / "args.json") if (folder := checkpoint_of(options)) else {}
    return _take(options, args, "task_type") if _has_task(args) else options


def take_rope_scaling(options: Options) -> Options:
    """An adapter needs the scaling that it was trained with. A full checkpoint has its own in its config."""
    args = read_record(Path(options.adapters[-1], "args.json")) if options.adapters else {}
    is_wanted = args.get("rope_scaling") and "rope_scaling" not in options.given
    if not is_wanted:
        return options
    if "max_model_len" in options.given and isinstance(trained := args.get("max_model_len"), int):
        require(
            (options.max_model_len or 0) <= trained,
            f"the adapter was trained for {trained} tokens. To go beyond, give --rope_scaling too.",
        )
        # The factor follows from the trained length, so a shorter one only limits the rows.
        options = replace(options, context_limit=options.max_model_len, given=options.given - {"max_model_len"})
    return _take(options, args, "rope_scaling max_model_len")


def _take_swift_tokens(options: Options, args: dict[str, Any]) -> Options:
    """Restore `new_special_tokens` from ms-swift's args.json, since it saves no tokenizer with an adapter."""
    tokens = args.get("new_special_tokens")
    if options.adapters and "swiftrl_version" not in args and isinstance(tokens, list):
        stored = [str(token) for token in tokens if not str(token).endswith(".txt")]
        return replace(options, new_special_tokens=list(dict.fromkeys([*stored, *options.new_special_tokens])))
    return options


def inherit(options: Options) -> Options:
    """When training starts from a checkpoint, restore the prompt settings that it was trained with."""
    folder = checkpoint_of(options)
    args = read_record(folder / "args.json") if folder else {}
    options = _take(options, args, "system norm_bbox")
    if options.has_task and args.get("task_type") == options.task_type:
        options = _take(options, args, "pooling use_chat_template")
        options = replace(options, template_for_media=False)
    options = take_rope_scaling(_take_swift_tokens(options, args))
    if options.has_sampler:
        options = _take(options, args, "enable_thinking")
        options = _take_thinking(options, args)
    return options


def restore_resumed(options: Options) -> Options:
    """Restore a resumed run's template settings, so that it renders rows as before even if defaults changed."""
    start = options.resume_from_checkpoint or options.continued_run
    args = read_record(Path(start, "args.json")) if start else {}
    if "swiftrl_version" not in args:
        return options
    unset: dict[str, Any] = dict.fromkeys(
        {"system", "norm_bbox", "enable_thinking", "preserve_thinking"} - options.given
    )
    options = replace(options, template_time=_template_time(args) or options.template_time, **unset)
    options = _take(options, args, "system norm_bbox enable_thinking preserve_thinking add_non_thinking_prefix")
    if not _has_template_defaults(args):
        return replace(options, template_decides_thinking=False)
    adds_prefix = options.add_non_thinking_prefix and "add_non_thinking_prefix" in options.given
    return replace(
        options, template_decides_thinking=True, add_non_thinking_prefix=adds_prefix, system=options.system or None
    )


def _template_time(args: dict[str, Any]) -> str | None:
    """The time that the run's chat template saw. If args.json lacks it, it is read from the run folder's name."""
    with suppress(ValueError):
        started = args.get("template_time") or str(args.get("output_dir"))[-15:].replace("-", "T")
        return datetime.fromisoformat(str(started)).isoformat()
    return None


def _has_template_defaults(args: dict[str, Any]) -> bool:
    """In an args.json without `preserve_thinking`, no thinking flag and an empty system prompt meant the template's."""
    return "swiftrl_version" in args and "preserve_thinking" not in args


def _take_thinking(options: Options, args: dict[str, Any]) -> Options:
    reasons = args.get("trained_on_reasoning") is True
    return replace(options, template_decides_thinking=_has_template_defaults(args), trained_on_reasoning=reasons)


def restore_data(options: Options) -> Options:
    """For --load_data_args, use the run's saved validation rows. A new split could include rows it trained on."""
    folder = checkpoint_of(options)
    if not options.load_data_args or options.val_dataset or not folder:
        return options
    if (args := stored_args(folder)).get("val_dataset"):
        options = _take(options, args, DATA)
    if not options.val_dataset:
        files = [folder / "val_dataset.jsonl", folder.parent / "val_dataset.jsonl"]
        options = replace(options, val_dataset=[str(file) for file in files if file.is_file()][:1])
    return options


def _take(options: Options, args: dict[str, Any], names: str) -> Options:
    flags, taken = flags_in(*COMMON), {}
    for name in names.split():
        value = args.get(name)
        is_no_system_turn = (name, value) == ("system", "") and not _has_template_defaults(args)
        if name not in options.given and (value not in (None, "", [], {}) or is_no_system_turn):
            flag = flags[name]
            text = str(value).removeprefix("torch.") if "dtype" in name else as_text(value)
            with suppress(UserError) if "dtype" in name else _explained(name):  # ms-swift also writes "auto"
                require(flag.kind is not dict or isinstance(value, dict), "it is no JSON object.")
                texts = list(map(as_text, value)) if isinstance(value, list) else [text]
                taken[name] = flag.read(texts if flag.is_list else text)
    return replace(options, **taken)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"`{name}` in the checkpoint's args.json: {error} Fix it, or add --load_args false.") from None
