"""Checkpoints on disk. Each is written under a hidden name, and renamed once it is complete. No torch."""

import fnmatch
import json
import os
import shutil
import zlib
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
FSDP_SHARDS = "fsdp_shards"  # a folder, with each rank's float32 weights and optimizer state
DRAFTS, DISCARDED = ".saving", ".discarded"
RECORDS = (
    "trainer_state.json", "args.json", "config.json", "adapter_config.json", "tokenizer.json", "tokenizer_config.json",
)  # fmt: skip
BLOCK = 2**18
MAX_CHECKED = 2**29  # bytes; of a larger checkpoint, only evenly spaced blocks are checksummed


def checkpoints_in(run: Path) -> list[Path]:
    """List a run's checkpoints, oldest first. After a restart from an earlier step, higher steps may be older."""
    found = [path for path in run.glob("checkpoint-*") if path.name.partition("-")[2].isdecimal() and path.is_dir()]
    return sorted(found, key=lambda path: (_serial(path), step_of(path)))


def _serial(checkpoint: Path) -> int:
    serial = read_record(checkpoint / MANIFEST).get("serial")
    return serial if isinstance(serial, int) else 0


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def read_record(path: Path) -> dict[str, Any]:
    """Read a JSON object. Return an empty one if the file is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def flaw(checkpoint: Path) -> str | None:
    """Return why a run cannot resume from the checkpoint, such as a partial copy or a disk fault, or None."""
    if not (checkpoint / MANIFEST).exists():
        return f"it has no {MANIFEST}"
    if problem := missing_file(checkpoint) or damaged_record(checkpoint):
        return problem
    manifest = read_record(checkpoint / MANIFEST)
    recorded = manifest.get("checksums")
    found = _checksums(checkpoint, manifest["files"]) if isinstance(recorded, dict) else {}
    for name in manifest["files"]:
        with (checkpoint / name).open("rb") as file:
            if not any(file.read(8)) or (isinstance(recorded, dict) and recorded.get(name) != found[name]):
                return f"its {name} is damaged"
    return None


def newest_intact(run: Path, flaw_of: Callable[[Path], str | None], report: Callable[[str], None]) -> Path | None:
    """Return the run's newest checkpoint that has no flaw, and report each newer one."""
    for checkpoint in reversed(checkpoints_in(run)):
        if not (problem := flaw_of(checkpoint)):
            return checkpoint
        report(f"passing over {checkpoint}: {problem}.")
    return None


def resume_flaw(checkpoint: Path) -> str | None:
    """Like `flaw`, for a checkpoint that the user named. It may be another tool's, with no manifest."""
    return flaw(checkpoint) if (checkpoint / MANIFEST).exists() else damaged_record(checkpoint)


def missing_file(checkpoint: Path, pattern: str = "*") -> str | None:
    if not isinstance(files := read_record(checkpoint / MANIFEST).get("files"), dict):
        return f"its {MANIFEST} is damaged"
    for name in fnmatch.filter(files, pattern):
        if not os.path.isfile(checkpoint / name) or (checkpoint / name).stat().st_size != files[name]:
            return f"its {name} is missing, or has another size"
    return None


def damaged_record(checkpoint: Path) -> str | None:
    """Return which JSON file is missing or damaged, if any. Users edit these by hand, so they need only parse."""
    for name in RECORDS:
        if (name == "trainer_state.json" or (checkpoint / name).exists()) and not read_record(checkpoint / name):
            return f"its {name} is missing or damaged"
    return None


def _checksums(checkpoint: Path, sizes: dict[str, int]) -> dict[str, int]:
    stride = BLOCK * (1 + sum(sizes.values()) // MAX_CHECKED)
    checksums = dict.fromkeys(sizes, 0)
    for name, size in sizes.items():
        with (checkpoint / name).open("rb") as file:
            for start in range(0, size, stride):
                checksums[name] = zlib.crc32(os.pread(file.fileno(), BLOCK, start), checksums[name])
    return checksums


def set_aside(path: Path) -> None:
    """Rename a path to `NAME.old` instead of deleting it, since it may be the user's."""
    names = (path.with_name(f"{path.name}.old{number or ''}") for number in count())
    path.rename(next(name for name in names if not os.path.lexists(name)))


def publish(draft: Path, manifest: dict[str, Any]) -> None:
    """Write the manifest and rename the draft. Files are synced first, so that a power cut leaves no empty ones."""
    run = draft.parent.parent
    # The small files that users edit by hand are not listed.
    files = [path for path in sorted(draft.rglob("*")) if path.suffix in (".safetensors", ".pt") and path.is_file()]
    sizes = {path.relative_to(draft).as_posix(): path.stat().st_size for path in files}
    serial = 1 + max(map(_serial, checkpoints_in(run)), default=0)
    record = {"format_version": FORMAT_VERSION, "serial": serial, **manifest, "files": sizes}
    record["checksums"] = _checksums(draft, sizes)
    (draft / MANIFEST).write_text(json.dumps(record, indent=2), encoding="utf-8")
    for path in [*draft.rglob("*"), draft]:
        _flush(path)
    if (run / draft.name).exists() and not (run / draft.name / MANIFEST).exists():
        set_aside(run / draft.name)
    earlier = _hidden(run / draft.name)
    draft.rename(run / draft.name)
    _flush(run)
    for path in (earlier, draft.parent):
        shutil.rmtree(path, ignore_errors=True)


def prune(run: Path, limit: int | None, kept: set[Path]) -> None:
    """Delete the oldest checkpoints beyond `limit`, but never those in `kept`, or those that another tool wrote."""
    found = [path for path in checkpoints_in(run) if (path / MANIFEST).exists()]
    spare = [path for path in found if path not in kept]
    for path in spare[: max(0, len(found) - limit) if limit else 0]:
        shutil.rmtree(_hidden(path), ignore_errors=True)


def _hidden(checkpoint: Path) -> Path:
    """Move a checkpoint to a hidden name, so that a half-deleted one never appears under its real name."""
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
