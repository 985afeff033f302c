"""The trainer callback that reports rows whose media failed during training."""

from collections.abc import Iterable

from accelerate.utils import gather_object
from transformers import TrainerCallback

from swiftrl.console import notice
from swiftrl.data.skipped import Skip, Skipped
from swiftrl.runs.folder import RunFolder


class LateSkips(TrainerCallback):
    def __init__(self, folder: RunFolder, skipped: Skipped) -> None:
        self.folder, self.skipped = folder, skipped
        self._waiting: list[Skip] = []

    def add(self, skips: Iterable[Skip]) -> None:
        self._waiting += skips

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self._report("Another row takes its place.")

    def on_evaluate(self, *args: object, **kwargs: object) -> None:
        self._report("It is left out of the evaluation.")

    def _report(self, consequence: str) -> None:
        skips, self._waiting = gather_object(self._waiting), []
        for skip in skips:
            if skip not in self.skipped:
                self.skipped.add([skip])
                self.folder.append("skipped_rows.jsonl", [skip.as_record()])
                notice(f"skipped {skip.place}: {skip.reason}. {consequence}")
