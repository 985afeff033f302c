"""What an adapter of ms-swift or LLaMA-Factory needs beyond its weights."""

from pathlib import Path
from typing import Any

from swiftrl.checkpoints import read_record
from swiftrl.console import notice
from swiftrl.errors import require
from swiftrl.options.options import Options


def _swift_args(options: Options) -> dict[str, Any]:
    args = read_record(Path(options.adapters[-1], "args.json")) if options.adapters and options.load_args else {}
    return {} if "swiftrl_version" in args else args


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
