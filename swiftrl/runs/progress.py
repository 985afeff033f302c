"""The trainer callback that draws the progress bar and prints one line a log."""

from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerState

from swiftrl.console import is_first_rank, say
from swiftrl.runs.memory import PeakMemory
from swiftrl.runs.recorder import duration

# The metrics that are printed, and their short names. The first that an evaluation has is the run's headline.
SHOWN = {
    "reward": "reward",
    "loss": "loss",
    "token_acc": "token_acc",
    "seq_acc": "seq_acc",
    "rewards/accuracies": "accuracy",
    "rewards/margins": "margin",
    "completions/mean_length": "length",
    "num_turns": "turns",
    "tools/call_frequency": "calls",
    "kl": "kl",
    "critic/explained_variance": "explained",
    "ptx_loss": "ptx_loss",
    "grad_norm": "grad_norm",
}


class Progress(TrainerCallback):
    def __init__(self, with_bar: bool, peak_memory: PeakMemory) -> None:
        self.with_bar, self.peak_memory = with_bar, peak_memory

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        # In a file or a pipe a bar is only noise, and the step lines tell the same.
        hidden = None if self.with_bar and is_first_rank() else True
        self.bar = tqdm(
            total=state.max_steps, initial=state.global_step, unit="step", dynamic_ncols=True, disable=hidden
        )

    def on_step_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self.bar.update()

    def on_log(self, args: object, state: TrainerState, control: object, logs: dict[str, Any], **_: object) -> None:
        if "train_runtime" not in logs:
            say(_line(logs, state.global_step, state.max_steps))

    def on_train_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self.bar.close()
        took = duration(state.log_history[-1]["train_runtime"])
        planned = f", against {self.peak_memory.planned_gib} planned" if self.peak_memory.planned_gib else ""
        say(f"\nTrained to step {state.global_step} in {took}; peak memory {self.peak_memory.gib} GiB{planned}.")
        if evaluations := [row for row in state.log_history if "eval_loss" in row]:
            name = next(name for name in SHOWN if f"eval_{name}" in evaluations[-1])
            key = f"eval_{name}"
            ends = {row["step"]: row[key] for row in (evaluations[0], evaluations[-1]) if key in row}
            say(f"Held-out {name}: " + " -> ".join(f"{value:.3f} at step {step}" for step, value in ends.items()))


def _line(logs: dict[str, Any], step: int, steps: int) -> str:
    prefix = "eval_" if "eval_loss" in logs else ""
    # With rewards, the loss is near zero by construction, and only misleads.
    names = [name for name in SHOWN if prefix + name in logs and (name != "loss" or prefix + "reward" not in logs)]
    words = [f"{'eval' if prefix else 'step'} {step:>{len(str(steps))}}/{steps}"]
    words += [f"{SHOWN[name]} {logs[prefix + name]:#.3g}".removesuffix(".") for name in names]
    times = {name.removeprefix("time/"): value for name, value in logs.items() if name.startswith("time/")}
    if total := sum(times.values()):
        large = [f"{name} {value / total:.0%}" for name, value in times.items() if value >= 0.05 * total]
        words.append(f"| {total:.1f}s: {', '.join(large)}")
    return "  ".join(words)
