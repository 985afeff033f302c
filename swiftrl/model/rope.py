"""--rope_scaling and --max_model_len, written into a model's config, from which every engine and export takes them."""

import math
from typing import Any

from transformers import PretrainedConfig

from swiftrl.errors import UserError, require
from swiftrl.options.options import Options
from swiftrl.options.rope import parse_rope_scaling

KEPT = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")  # under any scaling
SCALED = ("linear", "yarn")  # the kinds that have one factor


def rope_parameters(config: PretrainedConfig) -> dict[str, Any]:
    """The config's own dict. Where kinds of layer differ, as in Gemma, only full attention sees a long context."""
    own = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return own.get("full_attention") or own


def apply_rope_scaling(options: Options, config: PretrainedConfig) -> None:
    """A --max_model_len within the model's context changes nothing here, and only limits the rows."""
    text, own, wanted = config.get_text_config(), rope_parameters(config), options.max_model_len
    context, own_kind = getattr(text, "max_position_embeddings", None) or math.inf, own.get("rope_type", "default")
    if not options.rope_scaling and (wanted or 0) <= context:
        return
    require("rope_theta" in own, f"{options.model} has no rotary embedding, so its context cannot be extended.")
    if not options.rope_scaling:
        kind = own_kind if own_kind in SCALED else "yarn"
        raise UserError(
            f"--max_model_len {wanted} is beyond the model's context of {context}. Add --rope_scaling {kind}."
        )
    scaling = parse_rope_scaling(options.rope_scaling)
    require(
        own_kind in ("default", *SCALED) or len(scaling) > 1,
        f"{options.model} has RoPE scaling of its own, {own_kind}, which --rope_scaling would drop. Leave that out, or "
        "give all its settings as JSON.",
    )
    if scaling["rope_type"] == "default":
        scaling = {name: value for name, value in scaling.items() if name in (*KEPT, "rope_type")}
    else:
        trained = own.get("original_max_position_embeddings") or int(context / own.get("factor", 1))
        original = scaling.pop("original_max_position_embeddings", trained)
        require(wanted or "factor" in scaling, "--rope_scaling needs a length. Add --max_model_len.")
        own_factor = own.get("factor", 1) if scaling["rope_type"] == own_kind else 1  # the model was trained with it
        factor = scaling["factor"] = float(
            scaling.get("factor") or max(own_factor, math.ceil((wanted or 0) / original))
        )
        wanted = wanted or int(original * factor)
        require(
            wanted <= original * factor or scaling["rope_type"] not in SCALED,
            f"--max_model_len {wanted} is over the {int(original * factor)} tokens of --rope_scaling. Lower it.",
        )
        if scaling["rope_type"] != "linear":
            scaling["original_max_position_embeddings"] = original
        if scaling["rope_type"] in SCALED:  # so that the original length can be worked out again
            wanted = int(original * factor)
    is_same_kind = scaling["rope_type"] == own_kind
    kept = {name: value for name, value in own.items() if name in KEPT or (is_same_kind and name != "type")}
    own.clear()
    own.update(kept | scaling)
    text.max_position_embeddings = wanted or context


def vllm_config_overrides(config: PretrainedConfig) -> dict[str, Any]:
    """The same for a vLLM server, which reads the model's config itself."""
    text = config.get_text_config()
    values = {"rope_parameters": text.rope_parameters, "max_position_embeddings": text.max_position_embeddings}
    return values if text is config else {"text_config": values}
