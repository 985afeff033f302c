"""What a rank carries from one step to the next, such as a rollout, as a file of plain values and tensors."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from swiftrl.console import notice
from swiftrl.data.media.inputs import Media, MediaTensors
from swiftrl.options.options import Options
from swiftrl.rollout.engine import Completion

KINDS: dict[str, Any] = {"item": MediaTensors, "media": Media, "completion": Completion}
UNSAVED = ("kept", "positions")  # the model computes them again


def save(checkpoint: Path, state: dict[str, Any], options: Options) -> None:
    if state:
        _file(checkpoint).parent.mkdir(parents=True, exist_ok=True)
        torch.save({"layout": _layout(options), "state": _plain(state, {})}, _file(checkpoint))


def load(checkpoint: Path, options: Options) -> dict[str, Any]:
    """Empty if there is none, or if it was dealt out otherwise. No code in the file can run."""
    if not _file(checkpoint).is_file() or options.ignore_data_skip:
        return {}
    stored = torch.load(_file(checkpoint), map_location="cpu", weights_only=True)
    if stored["layout"] != _layout(options):
        if stored["state"].get("rollout"):
            notice("the checkpoint's rollout was cut for other batch sizes, so it is sampled anew.")
        return {}
    return dict(_built(stored["state"], {}))


def _file(checkpoint: Path) -> Path:
    return checkpoint / "carried" / f"rank{os.environ.get('RANK', 0)}.pt"


def _layout(options: Options) -> list[Any]:
    names = "method world_size per_device_train_batch_size gradient_accumulation_steps steps_per_generation"
    return [getattr(options, name) for name in f"{names} num_iterations num_generations has_reference".split()]


def _plain(value: Any, seen: dict[int, Any]) -> Any:
    """What was one object stays one, since a group's rows share their pictures."""
    if kind := next((name for name, known in KINDS.items() if type(value) is known), None):
        if id(value) not in seen:
            names = [field.name for field in fields(value) if field.name not in UNSAVED]
            seen[id(value)] = {"kind": kind} | {name: _plain(getattr(value, name), seen) for name in names}
        return seen[id(value)]
    if isinstance(value, dict):
        return {name: _plain(item, seen) for name, item in value.items()}
    return [_plain(item, seen) for item in value] if isinstance(value, list) else value


def _built(value: Any, seen: dict[int, Any]) -> Any:
    if isinstance(value, dict) and id(value) not in seen:
        own = {name: _built(item, seen) for name, item in value.items()}
        seen[id(value)] = KINDS[own.pop("kind")](**own) if "kind" in own else own
    if isinstance(value, list):
        return [_built(item, seen) for item in value]
    return seen[id(value)] if isinstance(value, dict) else value
