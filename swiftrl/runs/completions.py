"""The trainer callback behind --log_completions."""

import os
from collections.abc import Sequence
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerState

from swiftrl.console import quoted, say
from swiftrl.runs.folder import RunFolder

COMPLETIONS_SHOWN = 3


class CompletionLog(TrainerCallback):
    """At each log, writes the latest training rollout, or all of an evaluation, as one object of parallel lists."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._records: list[dict[str, Any]] = []

    def add(self, records: Sequence[dict[str, Any]], split: str) -> None:
        earlier = [record for record in self._records if record["split"] == split == "eval"]
        self._records = earlier + [record | {"split": split} for record in records]

    def on_log(self, args: object, state: TrainerState, control: object, logs: dict[str, Any], **_: object) -> None:
        records, self._records = gather_object(self._records), []
        if not records:
            return
        names = dict.fromkeys(name for record in records for name in record if name != "question")
        lists = {name: [record.get(name) for record in records] for name in names}
        self.folder.append("completions.jsonl", [{"step": [str(state.global_step)] * len(records), **lists}])
        if records[0]["split"] == "eval":
            firsts = {(record["prompt"], *record.get("media", [])): record for record in reversed(records)}
            for prompt in sorted(firsts)[:: max(1, len(firsts) // COMPLETIONS_SHOWN)][:COMPLETIONS_SHOWN]:
                record = firsts[prompt]
                shown = "".join(f" {quoted(os.path.basename(label), 40)}" for label in record.get("media", [])[:3])
                say(f"    {quoted(record['question'], 160)}{shown}")
                say(f"      -> {quoted(record['completion'])}  reward {record['reward']:.2f}")
