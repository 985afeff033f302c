"""The run folder, laid out as ms-swift's. docs/runs.md describes the format."""

import json
import math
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


def new_run_path(options: Options) -> Path:
    """Make the folder of a new run."""
    root = Path(options.output_dir).expanduser().resolve()
    try:
        root.mkdir(parents=True, exist_ok=True)
        if not options.add_version:
            if any(root.glob("checkpoint-*")) and not options.resume_from_checkpoint:
                raise UserError(
                    f"{root} holds checkpoints that this run could overwrite. "
                    "Give another --output_dir, or leave out --add_version false."
                )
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

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        if is_first_rank():
            with (self.path / name).open("a", encoding="utf-8") as stream:
                stream.writelines(json.dumps(_finite(record), ensure_ascii=False) + "\n" for record in records)

    def finish_checkpoint(self, step: int) -> Path:
        checkpoint, link = self.path / f"checkpoint-{step}", self.path / "last-checkpoint"
        if is_first_rank():
            shutil.copy(self.path / "args.json", checkpoint)
            try:
                link.unlink(missing_ok=True)
                link.symlink_to(checkpoint.name)
            except OSError as error:  # some mounted stores have no links
                notice(f"{link} could not be made: {error.strerror}.")
        return checkpoint


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
