"""Weights that transformers skips as it loads a model, but that other engines read, such as Qwen3.5's `mtp.*`."""

import json
import re
import shutil
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from swiftrl.checkpoints import MANIFEST, read_record
from swiftrl.console import notice, say
from swiftrl.errors import first_line
from swiftrl.model.source import ModelSource
from swiftrl.options.options import Options

FIRST_SHARD, EXTRA_SHARD = "model-00001-of-00001.safetensors", "model-extra.safetensors"
VOICES = "spk_dict.pt"  # of Qwen2.5-Omni
# Old checkpoints' buffers and their copy of a tied LM head are skipped too, and no engine needs those.
LEFTOVERS = re.compile(r"(attn\.bias|attention\.bias|masked_bias|inv_freq|position_ids|^lm_head\.weight)$")


def copy_unloaded_weights(options: Options, source: ModelSource, model: PreTrainedModel, folder: Path) -> None:
    """Add them, unchanged, to the model that was saved in `folder`."""
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    patterns = {pattern for part in parts for pattern in part._keys_to_ignore_on_load_unexpected or ()}
    if not patterns or source.quantisation:  # an export is not quantised
        return
    written = _weight_map(str(folder), None)
    origin = _origin(source)
    try:
        tensors = _skipped_tensors(origin, options.model_revision, patterns, written)
    except OSError as error:
        notice(f"weights that transformers does not load, if {origin} has any, are left out: {first_line(error)}")
        return
    if not tensors:
        return
    save_file(tensors, folder / EXTRA_SHARD, {"format": "pt"})
    if (folder / SAFE_WEIGHTS_NAME).is_file():  # loaders would read that file alone
        (folder / SAFE_WEIGHTS_NAME).rename(folder / FIRST_SHARD)
        written = dict.fromkeys(written, FIRST_SHARD)
    weight_map = written | dict.fromkeys(tensors, EXTRA_SHARD)
    size = sum((folder / file).stat().st_size for file in set(weight_map.values()))
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2), encoding="utf-8")
    say(f"Copied   {len(tensors)} weights that transformers does not load, such as {min(tensors)}")


def restore_omni(options: Options, source: ModelSource, folder: Path) -> None:
    """A thinker's weights keep their names in the whole model, so with that model's config it is the whole again."""
    origin, revision = _origin(source), options.model_revision
    try:
        config = read_record(Path(cached_file(origin, CONFIG_NAME, revision=revision)))
        voices = cached_file(origin, VOICES, revision=revision, _raise_exceptions_for_missing_entries=False)
    except OSError as error:
        return notice(f"only the thinker is written, since {origin} cannot be opened: {first_line(error)}")
    if "thinker_config" in config and any(name.startswith("thinker.") for name in _weight_map(str(folder), None)):
        config["thinker_config"] = read_record(folder / CONFIG_NAME)
        (folder / CONFIG_NAME).write_text(json.dumps(config, indent=2), encoding="utf-8")
        if voices:
            shutil.copyfile(voices, folder / VOICES)


def _origin(source: ModelSource) -> str:
    """A full checkpoint lacks what was not loaded, so that comes from the model that its run began with."""
    return str(read_record(Path(source.path, MANIFEST)).get("base_model") or source.path)


def _skipped_tensors(
    model: str, revision: str | None, patterns: set[str], written: dict[str, str]
) -> dict[str, Tensor]:
    tensors = {}
    for name, file in _weight_map(model, revision).items():
        is_skipped = any(re.search(pattern, name) for pattern in patterns) and not LEFTOVERS.search(name)
        # A pattern may also match a weight that was loaded, and that was then saved with a prefix.
        if is_skipped and not any(key.endswith(name) for key in written):
            with safe_open(cached_file(model, file, revision=revision), "pt") as shard:
                tensors[name] = shard.get_tensor(name)
    return tensors


def _weight_map(model: str, revision: str | None) -> dict[str, str]:
    """Each weight's file in a folder or on the hub. It is empty for a model without safetensors."""
    single, index = (
        cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)
        for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)
    )
    if not single:
        return dict(read_record(Path(index))["weight_map"]) if index else {}
    with safe_open(single, "pt") as shard:
        return dict.fromkeys(shard.keys(), SAFE_WEIGHTS_NAME)
