"""The run folder, laid out as ms-swift's. docs/runs.md describes the format."""

import base64
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from swiftrl import __version__
from swiftrl.checkpoints import set_aside
from swiftrl.console import is_first_rank, notice
from swiftrl.errors import UserError, require
from swiftrl.options.options import Options
from swiftrl.redact import redacted_settings
from swiftrl.runs import lock
from swiftrl.runs.model_files import MODEL_FILE, has_weights, require_replaceable

FORMAT_VERSION = 1
LOGS = (
    "logging.jsonl", "completions.jsonl", "predict.jsonl", "skipped_rows.jsonl", "skipped_steps.jsonl",
    "val_dataset.jsonl",
)  # fmt: skip
FACTS = ("data_fingerprint", "target_fingerprint", "template_time", "trained_on_reasoning")  # in args.json
FINISHED = "finished"  # an empty file, written last of all


def check_folder(options: Options) -> None:
    """Check that a run which reuses a folder would destroy nothing in it."""
    if options.add_version and not options.continued_run:
        return
    folder = Path(options.continued_run or options.output_dir).expanduser().resolve()
    lock.require_idle(folder)
    if options.save_final_model:
        _check_inputs(options, folder)
    if _continues(options, folder):
        return
    if options.save_final_model:
        require_replaceable(folder)
    holds_weights = has_weights(folder) or any(folder.glob("checkpoint-*")) or any(folder.glob("*.safetensors"))
    require(
        not holds_weights or options.overwrite_output_dir,
        f"{folder} holds weights that this run could overwrite. Give another --output_dir, go on from the run there "
        "with --resume_from_checkpoint auto, or add --overwrite_output_dir true.",
    )


def _check_inputs(options: Options, folder: Path) -> None:
    """A model may be replaced by its own further training, but not by an adapter that needs it, or by another model."""
    base = options.model if options.has_adapters else None
    for name in filter(None, [base, options.ref_model, options.teacher_model, *options.reward_model]):
        require(
            Path(name).expanduser().resolve() != folder,
            f"the final weights would replace {name}, which this run uses. Give another --output_dir.",
        )


def _continues(options: Options, folder: Path) -> bool:
    start = options.resume_from_checkpoint
    return bool(options.continued_run or (start and Path(start).resolve().parent == folder))


def claim_run_path(options: Options) -> Path:
    """Make this run's folder, or take over the one that it continues, and keep other runs out."""
    root = Path(options.continued_run or options.output_dir).expanduser().resolve()
    try:
        root.mkdir(parents=True, exist_ok=True)
        if options.continued_run or not options.add_version:
            check_folder(options)  # again, since reading the data took a while
            lock.hold(root)
            (root / FINISHED).unlink(missing_ok=True)
            if not _continues(options, root):
                for name in (*LOGS, "args.json"):
                    if (root / name).exists():
                        set_aside(root / name)
            return root
        while True:
            numbers = [int(found[1]) for entry in root.iterdir() if (found := re.match(r"v(\d+)", entry.name))]
            path = root / f"v{max(numbers, default=-1) + 1}-{datetime.now():%Y%m%d-%H%M%S}"
            try:
                path.mkdir()
            except FileExistsError:  # another run started in the same second
                continue
            lock.hold(path)
            return path
    except OSError as error:
        raise UserError(f"--output_dir {root} cannot be written to: {error.strerror}. Give another folder.") from None


@dataclass(frozen=True)
class RunFolder:
    """Writes a run's files, on rank 0 only."""

    path: Path

    def args_text(self, options: Options) -> str:
        record = {"format_version": FORMAT_VERSION, "swiftrl_version": __version__, **options.as_dict()}
        record |= {"output_dir": str(self.path), **{name: getattr(options, name) for name in FACTS}}
        return json.dumps(record, indent=2, ensure_ascii=False)

    def write_args(self, options: Options) -> None:
        self.replace("args.json", [self.args_text(options)])
        name = Path(options.config_file or "").name
        name = f"flags-{name}" if MODEL_FILE.fullmatch(name) else name
        if options.config_file and not (self.path / name).exists():
            data = Path(options.config_file).expanduser().read_bytes()
            self.replace(name, [redacted_settings(data.decode(json.detect_encoding(data), "replace"))])

    def append(self, name: str, records: Iterable[dict[str, Any]], mode: str = "a") -> None:
        self._write(name, map(json_line, records), mode)

    def replace(self, name: str, lines: Iterable[str]) -> None:
        """Replace a file atomically, so that a killed run leaves either the old one or the new one."""
        self._write(f".{name}", lines, "w")
        if is_first_rank():
            (self.path / f".{name}").replace(self.path / name)

    def cut_logs(self, step: int) -> None:
        """Truncate the logs to what they held at `step`. A closing row and a half-written line are dropped too."""

        def kept(lines: Iterable[str]) -> Iterator[str]:
            for line in lines:
                with suppress(ValueError, LookupError, TypeError, AttributeError):
                    if line.endswith("\n") and _step_of(json.loads(line)) <= step:
                        yield line

        for name in ("logging.jsonl", "completions.jsonl", "predict.jsonl", "skipped_steps.jsonl"):
            if is_first_rank() and (self.path / name).exists():
                with (self.path / name).open(encoding="utf-8", errors="replace") as lines:
                    self.replace(name, kept(lines))

    def _write(self, name: str, lines: Iterable[str], mode: str) -> None:
        try:
            if is_first_rank():
                with (self.path / name).open(mode, encoding="utf-8", errors="backslashreplace") as stream:
                    stream.writelines(lines)
        except OSError as error:
            raise UserError(
                f"{self.path / name} cannot be written: {error.strerror}. Free disk space, then resume with "
                "--resume_from_checkpoint auto."
            ) from None

    def link(self, name: str, checkpoint: Path) -> None:
        if is_first_rank():
            try:
                (self.path / name).unlink(missing_ok=True)
                (self.path / name).symlink_to(os.path.relpath(checkpoint, self.path))
            except OSError as error:  # some mounted stores have no links
                notice(f"{self.path / name} could not be made: {error.strerror}.")


def _step_of(record: dict[str, Any]) -> float:
    if "train_runtime" in record:
        return math.inf
    step = record.get("global_step/max_steps") or record["step"]
    return int(step[0] if isinstance(step, list) else str(step).partition("/")[0])


def json_line(record: dict[str, Any]) -> str:
    """Return a record as a JSON line. Bytes, as from Parquet, are written in base64, and dates and decimals as text."""

    def as_text(value: object) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    return json.dumps(_finite(record), ensure_ascii=False, default=as_text) + "\n"


def _finite(value: object) -> object:
    """Replace NaN and infinity with None at any depth, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
