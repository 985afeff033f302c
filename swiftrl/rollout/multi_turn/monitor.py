"""Telling the user of episodes and tools that fail, and stopping a run in which most do."""

from collections import deque
from collections.abc import Sequence

from swiftrl.console import notice
from swiftrl.distributed.mesh import Mesh
from swiftrl.rollout.multi_turn.results import PlayedEpisode
from swiftrl.runs.meter import Meter

WINDOW = 32  # episodes; a larger rollout is judged by itself


class EpisodeMonitor:
    def __init__(self) -> None:
        self._recent: deque[bool] = deque()  # whether each failed
        self._failed = 0
        self._next_notice = 1
        self._said: set[str] = set()

    def reason_to_stop(self, own: Sequence[PlayedEpisode], mesh: Mesh | None) -> str | None:
        """Every rank must call it, and gets the same answer."""
        reports = [(each.episode.location, each.error, each.first_tool_failure) for each in own]
        reports = mesh.concatenate(reports)[0] if mesh else reports
        self._notice_unequal_tasks(own)
        if failures := [f"{location}, in {failure}" for location, _, failure in reports if failure]:
            self._once("tool", f"a tool call failed, and the model got the error. These are counted. For {failures[0]}")
        errors = [f"{location}: {error}" for location, error, _ in reports if error]
        self._recent += [bool(error) for _, error, _ in reports]
        while len(self._recent) > max(WINDOW, len(reports)):
            self._recent.popleft()
        failed, count = sum(self._recent), len(self._recent)
        if errors and (failed == count or (count >= WINDOW and failed > count / 2)):
            return f"{failed} of the last {count} episodes failed. The first here, for {errors[0]}"
        self._failed += len(errors)
        if errors and self._failed >= self._next_notice:
            self._next_notice = 10 * self._failed
            notice(f"episodes that fail are left unscored; {self._failed} so far. For {errors[0]}")
        return None

    def _notice_unequal_tasks(self, own: Sequence[PlayedEpisode]) -> None:
        prompts: dict[object, list[int]] = {}
        for each in own:
            key, prompt = (each.episode.location, each.group_seed), each.episode.prompt
            if not each.error and prompts.setdefault(key, prompt) != prompt:
                self._once(
                    "tasks",
                    f"the episodes of one group start differently, for {each.episode.location}, so their rewards may "
                    "not compare. Draw the task from the `seed` that the environment's reset is given.",
                )

    def _once(self, kind: str, text: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            notice(text)


def add_episode_metrics(meter: Meter, played: Sequence[PlayedEpisode]) -> None:
    for each in played:
        for name, value in each.metrics.items():
            is_share_of_calls = name.endswith(("failure_frequency", "timeout_frequency"))
            meter.add({name: value}, each.metrics["tools/call_frequency"] if is_share_of_calls else 1)
        meter.add({"episodes/wait_seconds_max": each.metrics["episodes/wait_seconds"]}, 1)
