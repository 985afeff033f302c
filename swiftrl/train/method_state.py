"""A method's `state_dict` in a checkpoint, with one file for each rank. Loading it can run no code."""

from pathlib import Path
from typing import Any

import torch

from swiftrl.console import notice
from swiftrl.options.options import Options

FOLDER = "method_state"
VERSION_1_FOLDER = "carried"
# A state fits only a run that deals its rows to the ranks and steps in the same way.
LAYOUT = (
    "method", "world_size", "per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation",
    "num_iterations", "num_generations", "has_reference",
)  # fmt: skip


def save(checkpoint: Path, rank: int, state: dict[str, object], options: Options) -> None:
    if state:
        (checkpoint / FOLDER).mkdir(parents=True, exist_ok=True)
        torch.save({"layout": _layout(options), "state": state}, checkpoint / FOLDER / f"rank{rank}.pt")


def load(checkpoint: Path, rank: int, options: Options) -> dict[str, Any]:
    """Empty if the checkpoint has none that fits this run."""
    files = [checkpoint / folder / f"rank{rank}.pt" for folder in (FOLDER, VERSION_1_FOLDER)]
    file = next(filter(Path.is_file, files), None)
    if file is None or options.ignore_data_skip:
        return {}
    stored = torch.load(file, map_location="cpu", weights_only=True)
    if file.parent.name == VERSION_1_FOLDER:
        stored = _from_version_1(stored)
    if stored["layout"] != _layout(options):
        if stored["state"].get("episodes"):
            notice("the checkpoint's rollout was split for other batch sizes, so it is sampled anew.")
        return {}
    return dict(stored["state"])


def _layout(options: Options) -> dict[str, object]:
    return {name: getattr(options, name) for name in LAYOUT}


def _from_version_1(stored: dict[str, Any]) -> dict[str, object]:
    """The migration of format version 1. Its media have the same keys as today's."""
    layout, old = dict(zip(LAYOUT, stored["layout"], strict=True)), stored["state"]
    if layout["method"] == "kto":
        return {"layout": layout, "state": {"previous_response": old["latest"].get("train")}}
    completions = layout["world_size"] * layout["per_device_train_batch_size"] * layout["steps_per_generation"]
    episodes = [
        {
            "prompt": each["prompt"],
            "completion": each["completion_ids"].tolist(),
            "media": each["media"],
            "location": each["place"],
            "truncated": False,  # not stored, and not read once the advantages are known
            "sampler_log_probs": each["sampling_per_token_logps"],
            "scores": each["scores"],
            "is_masked": not each["live"],
            "old_log_probs": each.get("old_per_token_logps"),
            "ref_log_probs": each.get("ref_per_token_logps"),
            "advantages": each["advantages"],
            "old_values": each.get("old_values"),
            "returns": each.get("returns"),
            "mean_loss_tokens": each.get("rollout_tokens", 0) / completions,
        }
        for each in old["rollout"]
    ]
    ahead = [{name: each[name] for name in ("token_ids", "log_probs", "truncated")} for each in old["ahead"] or ()]
    return {
        "layout": layout,
        "state": {"micro_step": old["micro_step"], "episodes": episodes, "next_completions": ahead},
    }
