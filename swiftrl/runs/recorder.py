"""The trainer callback that keeps the run folder's logs."""

import time
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from swiftrl.checkpoints import checkpoints_in, step_of
from swiftrl.runs.folder import RunFolder
from swiftrl.runs.memory import PeakMemory


class Recorder(TrainerCallback):
    def __init__(self, folder: RunFolder, peak_memory: PeakMemory) -> None:
        self.folder, self.peak_memory = folder, peak_memory
        self._started, self._first_step = time.perf_counter(), 0

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self._started, self._first_step = time.perf_counter(), state.global_step

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step >= state.max_steps:
            control.should_log = args.logging_strategy != "no"
            control.should_evaluate = args.eval_strategy != "no"
            control.should_save = args.save_strategy != "no"

    def on_log(self, args: object, state: TrainerState, control: object, logs: dict[str, Any], **_: object) -> None:
        elapsed = time.perf_counter() - self._started
        pace = elapsed / max(1, state.global_step - self._first_step)
        progress = {
            "global_step/max_steps": f"{state.global_step}/{state.max_steps}",
            "elapsed_time": duration(elapsed),
            "remaining_time": duration(pace * (state.max_steps - state.global_step)),
            "memory(GiB)": self.peak_memory.gib,
            "train_speed(s/it)": round(pace, 4),
        }
        self.folder.append("logging.jsonl", [logs | progress])

    def on_train_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        last = [path for path in checkpoints_in(self.folder.path) if step_of(path) <= state.global_step]
        closing = {
            "last_model_checkpoint": str(last[-1]) if last else None,
            "best_model_checkpoint": state.best_model_checkpoint,
            "best_metric": state.best_metric,
            "global_step": state.global_step,
            "log_history": state.log_history,
            "memory": self.peak_memory.gib,
            "planned_memory": self.peak_memory.planned_gib,
        }
        self.folder.append("logging.jsonl", [closing])


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [f"{count}{unit}" for count, unit in ((days, "d"), (hours, "h"), (minutes, "m")) if count]
    return " ".join([*parts, f"{seconds}s"])
