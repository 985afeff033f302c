"""The trainer callback that times each step, from fetching its rows to its update, and advises on the result."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback

from swiftrl.console import say
from swiftrl.options.options import Options
from swiftrl.runs.advice import TITLES, advice
from swiftrl.runs.clock import PhaseClock
from swiftrl.runs.gpu import Utilisation
from swiftrl.runs.memory import PeakMemory

FIRST_ADVICE = 4  # steps; the first is left out of it, since it pays for what is done once


@dataclass
class Tally:
    steps: int = 0
    tokens: int = 0
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, seconds: dict[str, float], tokens: int) -> None:
        self.steps, self.tokens = self.steps + 1, self.tokens + tokens
        for name, value in seconds.items():
            self.seconds[name] += value

    def mean_step(self) -> dict[str, float]:
        """Over steps and ranks. Every rank must call it."""
        ranks = gather_object([dict(self.seconds)])
        names = [name for name in TITLES if name != "tools" or name in self.seconds]
        return {name: fmean(seconds.get(name, 0.0) for seconds in ranks) / max(1, self.steps) for name in names}


class Timing(TrainerCallback):
    """Times each step by phase. Evaluation and saving fall between steps, and are not counted."""

    def __init__(self, current_options: Callable[[], Options], peak_memory: PeakMemory) -> None:
        self.current_options, self.peak_memory, self.device = current_options, peak_memory, peak_memory.device
        self.clock = PhaseClock(self._now)
        self.tokens = 0  # of the step that is running, on all ranks
        self._since_log, self._run = Tally(), Tally()
        self._steps, self.is_stepping = 0, False
        self._gpu: Utilisation | None = None
        self._busy: list[float] = []

    def begin_step(self) -> None:
        if not self.is_stepping:
            self.clock.start("other")
        self.clock.take()
        self.is_stepping, self.tokens = True, 0
        if self._gpu:
            self._gpu.take()

    def take(self) -> dict[str, float]:
        """Metrics of the steps since the last call."""
        tally, busy, self._since_log, self._busy = self._since_log, gather_object(self._busy), Tally(), []
        seconds = tally.mean_step()
        total = sum(seconds.values())
        metrics = {f"time/{name}": value for name, value in seconds.items()}
        metrics |= {"step_time": total, "tokens_per_second": tally.tokens / (total * tally.steps)}
        return metrics | ({"gpu_utilization": fmean(busy)} if busy else {})

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._gpu = Utilisation.of(self.device)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.clock.start("optimizer")

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.clock.stop()

    def on_step_end(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
        self.clock.stop()
        seconds, self.is_stepping, self._steps = self.clock.take(), False, self._steps + 1
        if self._steps == 2:
            self._run = Tally()
        for tally in (self._since_log, self._run):
            tally.add(seconds, self.tokens)
        self._busy += self._gpu.take() if self._gpu else []
        if self._steps == FIRST_ADVICE and state.max_steps > state.global_step + FIRST_ADVICE:
            self._advise()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self._gpu:
            self._gpu.stop()
        if self._steps:
            self._advise()

    def _advise(self) -> None:
        say(f"Speed    {advice(self._run.mean_step(), self.current_options())}")

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()  # or a phase's queued kernels would be charged to the next
            self.peak_memory.sample()
        return time.perf_counter()
