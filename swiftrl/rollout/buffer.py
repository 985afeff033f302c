"""The part of a rollout that later steps will train on. It is saved with each checkpoint."""

from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from typing import Any

from swiftrl.data.media.inputs import MediaTensors
from swiftrl.options.options import Options
from swiftrl.rollout.engine import Completion
from swiftrl.rollout.episodes import Episode


@dataclass
class RolloutBuffer:
    """A micro-step is one of the user's micro-batches. Each rollout serves `period` of them in a row."""

    options: Options
    micro_step: int = 0  # since the start of the run
    episodes: list[Episode] = field(default_factory=list)
    next_completions: Future[list[Completion]] | None = None  # with --async_generate, the next rollout's

    @property
    def period(self) -> int:
        return self.options.steps_per_generation * self.options.num_iterations

    @property
    def is_used_up(self) -> bool:
        return not self.episodes or self.micro_step % self.period == 0

    def next_micro_batch(self) -> list[Episode]:
        """Episodes are taken in the order in which they were sampled, so groups stay together."""
        size = self.options.per_device_train_batch_size
        start = self.micro_step % self.options.steps_per_generation * size
        self.micro_step += 1
        return self.episodes[start : start + size]

    def state_dict(self) -> dict[str, object]:
        ahead = self.next_completions.result() if self.next_completions else []
        return {
            "micro_step": self.micro_step,
            "episodes": [] if self.is_used_up else [episode.state_dict() for episode in self.episodes],
            "next_completions": list(map(asdict, ahead)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        items: dict[int, MediaTensors] = {}
        self.micro_step = state["micro_step"]
        self.episodes = [Episode.from_state_dict(episode, items) for episode in state["episodes"]]
        if state["next_completions"] and self.options.async_generate:
            self.next_completions = Future()
            self.next_completions.set_result([Completion(**completion) for completion in state["next_completions"]])
