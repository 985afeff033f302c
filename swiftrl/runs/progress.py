"""The trainer callback that draws the progress bar and prints one line a log."""

import time
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerState

from swiftrl.console import is_first_rank, say
from swiftrl.runs.memory import PeakMemory
from swiftrl.runs.metric_names import BENCHMARK, ONE_REWARD, set_labels
from swiftrl.runs.recorder import duration

# The metrics that are printed, and their short names.
SHOWN = {
    "reward": "reward",
    "teacher_kl": "teacher_kl",
    "acc": "acc",
    **{name: name for name in ("f1", "mse", "mrr", "ndcg", "spearman_cosine")},
    "rouge-l": "rouge-l",
    "loss": "loss",
    "token_acc": "token_acc",
    "seq_acc": "seq_acc",
    "rewards/accuracies": "accuracy",
    "rewards/margins": "margin",
    "completions/mean_length": "length",
    "completions/clipped_ratio": "truncated",
    "num_turns": "turns",
    "tools/call_frequency": "calls",
    "kl": "kl",
    "critic/explained_variance": "explained",
    "ptx_loss": "ptx_loss",
    "chord_sft_loss": "sft_loss",
    "grad_norm": "grad_norm",
}


class Progress(TrainerCallback):
    def __init__(self, with_bar: bool, peak_memory: PeakMemory) -> None:
        self.with_bar, self.peak_memory = with_bar, peak_memory

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self._first_step = state.global_step
        # In a file or a pipe a bar is only noise, and the step lines tell the same.
        hidden = None if self.with_bar and is_first_rank() else True
        self.bar = tqdm(
            total=state.max_steps, initial=state.global_step, unit="step", dynamic_ncols=True, disable=hidden
        )

    def on_step_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        if state.global_step == self._first_step:
            self._started = time.perf_counter()

    def on_step_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self.bar.update()

    def on_log(self, args: object, state: TrainerState, control: object, logs: dict[str, Any], **_: object) -> None:
        if "train_runtime" not in logs:
            step, last = state.global_step, state.max_steps
            first, *others = _lines(logs, step, last)
            if "eval_runtime" not in logs and self.bar.disable and self._first_step < step < last:
                pace = (time.perf_counter() - self._started) / (step - self._first_step)
                first += f"  | {duration(pace * (last - step))} left"
            say("\n".join([first, *others]))

    def on_train_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self.bar.close()
        took = duration(state.log_history[-1]["train_runtime"])
        planned = f", against {self.peak_memory.planned_gib} planned" if self.peak_memory.planned_gib else ""
        say(f"\nTrained to step {state.global_step} in {took}; peak memory {self.peak_memory.gib} GiB{planned}.")
        evaluations = [row for row in state.log_history if "eval_runtime" in row]
        for name in _headline(evaluations[-1]) if evaluations else ():
            key = f"eval_{name}"
            ends = {row["step"]: row[key] for row in (evaluations[0], evaluations[-1]) if key in row}
            changes = " -> ".join(f"{value:.3f} at step {step}" for step, value in ends.items())
            say(f"Held-out {SHOWN.get(name, name)}: {changes}")


def _headline(logs: dict[str, Any]) -> list[str]:
    """The metrics of an evaluation that say most: what the model wrote, its preferences, or else its loss."""
    names = [name for name in ("reward", "teacher_kl", "acc", "rouge-l") if f"eval_{name}" in logs][:1]
    names += [name for name in ("rewards/accuracies", "rewards/margins") if f"eval_{name}" in logs]
    names = names or ["loss"] * ("eval_loss" in logs)
    return names + [name.removeprefix("eval_") for name in logs if name.startswith(BENCHMARK)]


def _lines(logs: dict[str, Any], step: int, steps: int) -> list[str]:
    prefix = "eval_" if "eval_runtime" in logs else ""
    words = [f"{'eval' if prefix else 'step'} {step:>{len(str(steps))}}/{steps}", *_values(logs, prefix)]
    words += [f"{name.removeprefix(BENCHMARK)} {logs[name]:#.3g}" for name in logs if name.startswith(BENCHMARK)]
    times = {name.removeprefix("time/"): value for name, value in logs.items() if name.startswith("time/")}
    if total := sum(times.values()):
        large = [f"{name} {value / total:.0%}" for name, value in times.items() if value >= 0.05 * total]
        words.append(f"| {total:.1f}s: {', '.join(large)}")
    labels = set_labels(logs)
    width = max(map(len, labels), default=0)
    sets = ["  ".join([f"  {label:<{width}}", *_values(logs, f"eval_{label}_")]) for label in labels]
    return ["  ".join(words), *sets]


def _values(logs: dict[str, Any], prefix: str) -> list[str]:
    own = {name.removeprefix(prefix): value for name, value in logs.items() if name.startswith(prefix)}
    if "completions/max_length" in own:  # in GRPO and PPO the loss is near zero by construction, and only misleads
        own.pop("loss", None)
    words = {name: f"{short} {own[name]:#.3g}".removesuffix(".") for name, short in SHOWN.items() if name in own}
    rewards = [
        f"{found[2]} {own[name]:#.3g}"
        for name in own
        if name.startswith("rewards/") and (found := ONE_REWARD.fullmatch(name))
    ]
    if "reward" in words and len(rewards) > 1:
        words["reward"] += f" ({', '.join(rewards)})"
    if "completions/clipped_ratio" in words:
        words["completions/clipped_ratio"] = f"truncated {own['completions/clipped_ratio']:.0%}"
    return list(words.values())
