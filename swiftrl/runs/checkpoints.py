"""Checkpoints on disk. Each is written under a hidden name, and takes its own only when it is whole. No torch."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
DRAFTS, DISCARDED = ".saving", ".discarded"


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first. A run that went back, or started over, may have left later steps that are older."""
    found = [path for path in run.glob("checkpoint-*") if path.name.partition("-")[2].isdecimal() and path.is_dir()]
    return sorted(found, key=lambda path: (_serial(path), step_of(path)))


def _serial(checkpoint: Path) -> int:
    serial = read_record(checkpoint / MANIFEST).get("serial")
    return serial if isinstance(serial, int) else 0


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def read_record(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def flaw(checkpoint: Path) -> str | None:
    """What it lacks, as after a copy that was cut short. Before there was a manifest, args.json was written last."""
    if not (checkpoint / MANIFEST).exists():
        return None if (checkpoint / "args.json").is_file() else f"it has no {MANIFEST}"
    if not isinstance(files := read_record(checkpoint / MANIFEST).get("files"), dict):
        return f"its {MANIFEST} is damaged"
    for name, size in files.items():
        if not os.path.isfile(checkpoint / name) or (checkpoint / name).stat().st_size != size:
            return f"its {name} is missing, or has another size"
    return None


def publish(draft: Path, manifest: dict[str, Any]) -> None:
    """The files reach the disk before the name does, so that a power cut leaves no empty ones."""
    run = draft.parent.parent
    # The small files that users edit by hand are not listed.
    files = [path for path in sorted(draft.rglob("*")) if path.suffix in (".safetensors", ".pt") and path.is_file()]
    sizes = {path.relative_to(draft).as_posix(): path.stat().st_size for path in files}
    serial = 1 + max(map(_serial, checkpoints_in(run)), default=0)
    record = {"format_version": FORMAT_VERSION, "serial": serial, **manifest, "files": sizes}
    (draft / MANIFEST).write_text(json.dumps(record, indent=2), encoding="utf-8")
    for path in [*draft.rglob("*"), draft]:
        _flush(path)
    earlier = _hidden(run / draft.name)
    draft.rename(run / draft.name)
    _flush(run)
    for path in (earlier, draft.parent):
        shutil.rmtree(path, ignore_errors=True)


def prune(run: Path, limit: int | None, kept: set[Path]) -> None:
    """The oldest go first, and never those that are to be `kept`."""
    found = checkpoints_in(run)
    spare = [path for path in found if path not in kept]
    for path in spare[: max(0, len(found) - limit) if limit else 0]:
        shutil.rmtree(_hidden(path), ignore_errors=True)


def _hidden(checkpoint: Path) -> Path:
    """Deleting takes a while, and half of a checkpoint must never go by its name."""
    hidden = checkpoint.with_name(DISCARDED)
    shutil.rmtree(hidden, ignore_errors=True)
    if checkpoint.exists():
        checkpoint.rename(hidden)
    return hidden


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some mounted stores cannot flush a folder
            raise
    finally:
        os.close(descriptor)
