"""The value of --rope_scaling: the name of a kind, or transformers' `rope_parameters` as JSON."""

from typing import Any

from swiftrl.errors import did_you_mean, require
from swiftrl.options.flag import json_object
from swiftrl.options.options import Options

KINDS = ("yarn", "linear", "default", "llama3")


def parse_rope_scaling(text: str) -> dict[str, Any]:
    require(text.isidentifier() or text.startswith("{"), "--rope_scaling takes a name such as yarn, or inline JSON.")
    given: dict[str, Any] = {"type": text} if text.isidentifier() else json_object("rope_scaling", text)
    kind = given.get("rope_type") or given.get("type") or "default"
    scaling = {name: value for name, value in given.items() if name != "type" and value is not None}
    for name in ("factor", "original_max_position_embeddings"):
        value = scaling.get(name, 1)
        require(type(value) in (int, float) and value >= 1, f"`{name}` in --rope_scaling must be a number from 1 up.")
    return scaling | {"rope_type": "default" if kind == "mrope" else kind}


def check_rope_scaling(options: Options) -> None:
    """An adapter of ms-swift may bring another kind, which is applied as it was trained."""
    if not options.rope_scaling or "rope_scaling" not in options.given:
        return
    scaling = parse_rope_scaling(options.rope_scaling)
    kind = str(scaling["rope_type"])
    require(
        kind not in ("dynamic", "longrope"),
        f"--rope_scaling {kind} changes with a batch's length, so training and sampling would differ. Use yarn.",
    )
    require(kind in KINDS, f"--rope_scaling {kind} is unknown.{did_you_mean(kind, KINDS)} Use yarn or linear.")
    require(
        kind != "llama3" or {"low_freq_factor", "high_freq_factor"} <= scaling.keys(),
        "--rope_scaling llama3 needs all its settings. Give them as JSON, as in the model's config, or use yarn.",
    )
    require(
        options.max_model_len or "factor" in scaling or kind == "default",
        "--rope_scaling needs a length. Add --max_model_len, or a `factor` in its JSON.",
    )
