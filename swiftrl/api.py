"""The Python entry point. A command runs in a process of its own, just as from a shell."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from swiftrl import outcome
from swiftrl.scratch import Scratch

COMMANDS = ("sft", "pt", "rlhf", "train", "infer", "compare", "eval", "sample", "export", "merge-lora")


@dataclass(frozen=True)
class Result:
    folder: Path  # the run folder, the folder of infer's results, or the exported model
    metrics: dict[str, float]  # the last logged value of each metric, or infer's summary
    checkpoint: Path | None  # the last checkpoint, or the exported model


class Failed(RuntimeError):
    """The command ended early. `exit_code` is the command line's, and `folder` the run's, if it got that far."""

    def __init__(self, message: str, exit_code: int = 1, folder: Path | None = None) -> None:
        super().__init__(message)
        self.exit_code, self.folder = exit_code, folder


def run(command: str, /, *words: str | Path, env: Mapping[str, object] | None = None, **flags: object) -> Result:
    """Run `swiftrl COMMAND WORDS --flag value ...` with `env` added to the environment. None flags are left out."""
    from swiftrl.child import supervised
    from swiftrl.options.config_file import as_words
    from swiftrl.report.logs import last_values

    if command not in COMMANDS:
        raise Failed(f"swiftrl.run takes {', '.join(COMMANDS)}, not {command!r}.", 2)
    listed = {name: list(value) if isinstance(value, tuple) else value for name, value in flags.items()}
    line = [sys.executable, "-P", "-m", "swiftrl", command, *map(str, words), *as_words(listed, {})]
    with Scratch() as directory:
        (file := Path(directory, "outcome")).touch()
        variables = os.environ | {name: str(value) for name, value in (env or {}).items()} | {outcome.FILE: str(file)}
        code = supervised(line, env=variables)
        facts = outcome.told(file)
    folder, checkpoint = (Path(facts[name]) if facts.get(name) else None for name in ("folder", "checkpoint"))
    if code == 130:
        raise KeyboardInterrupt(facts.get("error"))
    if code or not folder:
        message = facts.get("error") or f"swiftrl {command} ended with exit code {code}, and no result."
        raise Failed(message, code, folder)
    if not checkpoint and (last := folder / "last-checkpoint").exists() and "metrics" not in facts:
        checkpoint = last.resolve()
    return Result(folder, facts["metrics"] if "metrics" in facts else last_values(folder), checkpoint)
