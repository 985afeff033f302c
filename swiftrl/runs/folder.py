"""The run folder, laid out as ms-swift's. docs/runs.md describes the format."""

import base64
import json
import math
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from swiftrl import __version__
from swiftrl.console import is_first_rank, notice
from swiftrl.errors import UserError
from swiftrl.options.options import Options

FORMAT_VERSION = 1
LOGS = ("logging.jsonl", "completions.jsonl", "skipped_rows.jsonl", "val_dataset.jsonl")


def new_run_path(options: Options) -> Path:
    """Make the folder of a new run."""
    root = Path(options.output_dir).expanduser().resolve()
    try:
        root.mkdir(parents=True, exist_ok=True)
        if not options.add_version:
            has_weights = any(root.glob("checkpoint-*")) or any(root.glob("*.safetensors"))
            if has_weights and not (options.resume_from_checkpoint or options.overwrite_output_dir):
                raise UserError(
                    f"{root} holds weights that this run could overwrite. "
                    "Give another --output_dir, or add --overwrite_output_dir true."
                )
            for name in () if options.resume_from_checkpoint else LOGS:
                if (root / name).exists():
                    (root / name).replace(root / f"{name}.old")
            return root
        while True:
            numbers = [int(found[1]) for entry in root.iterdir() if (found := re.match(r"v(\d+)", entry.name))]
            path = root / f"v{max(numbers, default=-1) + 1}-{datetime.now():%Y%m%d-%H%M%S}"
            try:
                path.mkdir()
            except FileExistsError:  # another run started in the same second
                continue
            return path
    except OSError as error:
        raise UserError(f"--output_dir {root} cannot be written to: {error.strerror}. Give another folder.") from None


@dataclass(frozen=True)
class RunFolder:
    """Only the first rank writes."""

    path: Path

    def write_args(self, options: Options) -> None:
        record = {"format_version": FORMAT_VERSION, "swiftrl_version": __version__, **options.as_dict()}
        record["output_dir"] = str(self.path)
        if is_first_rank():
            (self.path / "args.json").write_text(json.dumps(record, indent=2, ensure_ascii=False), encoding="utf-8")
            if options.config_file and not (copy := self.path / Path(options.config_file).name).exists():
                shutil.copy(Path(options.config_file).expanduser(), copy)

    def append(self, name: str, records: Iterable[dict[str, Any]], mode: str = "a") -> None:
        if is_first_rank():
            with (self.path / name).open(mode, encoding="utf-8") as stream:
                stream.writelines(map(json_line, records))

    def finish_checkpoint(self, step: int) -> Path:
        checkpoint = self.path / f"checkpoint-{step}"
        if is_first_rank():
            shutil.copy(self.path / "args.json", checkpoint)
        self.link("last-checkpoint", checkpoint)
        return checkpoint

    def link(self, name: str, checkpoint: Path) -> None:
        if is_first_rank():
            try:
                (self.path / name).unlink(missing_ok=True)
                (self.path / name).symlink_to(os.path.relpath(checkpoint, self.path))
            except OSError as error:  # some mounted stores have no links
                notice(f"{self.path / name} could not be made: {error.strerror}.")


def json_line(record: dict[str, Any]) -> str:
    """Parquet can hold what JSON cannot: bytes are written in base64, and dates and decimals as text."""

    def as_text(value: Any) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    return json.dumps(_finite(record), ensure_ascii=False, default=as_text) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
