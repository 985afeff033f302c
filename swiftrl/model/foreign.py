"""What an adapter of ms-swift or LLaMA-Factory needs beyond its weights."""

import json
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig

from swiftrl.checkpoints import read_record
from swiftrl.console import notice
from swiftrl.errors import UserError, require
from swiftrl.options.options import Options


def _swift_args(options: Options) -> dict[str, Any]:
    args = read_record(Path(options.adapters[-1], "args.json")) if options.adapters and options.load_args else {}
    return {} if "swiftrl_version" in args else args


def apply_rope_scaling(options: Options, config: PretrainedConfig) -> None:
    """Copy RoPE scaling from an ms-swift adapter's args.json to the config, so that an export keeps it too."""
    args = _swift_args(options)
    if not (scaling := args.get("rope_scaling")):
        return
    subject = f"{options.adapters[-1]} was trained with RoPE scaling"
    text = config.get_text_config()
    require(
        not options.trains,
        f"{subject}, which training does not apply. Merge it with `swiftrl export --merge_lora true`, and use that.",
    )
    own = getattr(text, "rope_parameters", None) or {}
    if not (isinstance(scaling, dict) and "rope_theta" in own):
        raise UserError(f"{subject} ({json.dumps(scaling)[:200]}), which cannot be applied. Merge it with ms-swift.")
    kept = {name: own[name] for name in ("rope_theta", "partial_rotary_factor") if name in own}
    given = {name: value for name, value in scaling.items() if name != "type" and value is not None}
    text.rope_parameters = kept | {"rope_type": scaling.get("type", "default")} | given
    text.max_position_embeddings = args.get("max_model_len") or text.max_position_embeddings


def notice_template(options: Options) -> None:
    if (template := _swift_args(options).get("template")) and not options.chat_template:
        notice(
            f"{options.adapters[-1]} was trained with ms-swift's template `{template}`, and is prompted with its "
            "tokenizer's own. If the two differ, give that one as --chat_template."
        )


def refuse_value_head(options: Options) -> None:
    """Stop at LLaMA-Factory's value_head file, unless the log shows a PPO run: then it is only the critic's head."""
    for folder in map(Path, (options.model, *options.adapters)):
        for head in folder.glob("value_head.*"):
            history = read_record(folder / "trainer_state.json").get("log_history")
            require(
                isinstance(history, list) and any("reward" in row for row in history),
                f"{folder} has LLaMA-Factory's {head.name}, which swiftrl cannot load. Train a reward model with "
                "--rlhf_type rm. If this is PPO's policy, move that file out of the folder.",
            )
