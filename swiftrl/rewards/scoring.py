"""A rollout's scores, from the reward functions' workers and the reward models. All ranks agree on any failure."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future

from accelerate.utils import gather_object
from transformers import TrainerState

from swiftrl.console import notice, quoted, say
from swiftrl.rewards.extras import Extras
from swiftrl.rewards.pool import Pool, RewardResult
from swiftrl.rewards.styles import Sample
from swiftrl.seeds import seeded

SKIPPING = "A reward does that if it cannot read the row's solution, or does not apply to the row. These are counted."


class Scoring:
    def __init__(self, functions: Pool, models: Pool) -> None:
        self.functions = functions
        self.models = models
        self.labels = functions.labels + models.labels
        self.unscored = 0  # completions of all ranks, since this process started
        self.skipped: Counter[str] = Counter()  # for each reward, the completions that it returned None for
        self._reported: set[str] = set()  # the rewards whose first None has had its notice
        self._jobs: dict[int, Future[RewardResult]] = {}
        self._next_notice = 1
        self.extras = Extras()  # of the latest rollout

    def start(self, first: int, samples: Sequence[Sample], state: TrainerState, *seed_key: object) -> None:
        """Start the reward functions on these samples. `first` is the index of the first in this rank's rollout."""
        self._jobs[first] = self.functions.submit(samples, state, seeded((*seed_key, first)).getrandbits(32))

    def finish(self, samples: Sequence[Sample], state: TrainerState) -> tuple[list[list[float]], list[RewardResult]]:
        """Each completion's scores, and the calls that they came from."""
        jobs, self._jobs = self._jobs, {}
        self.extras = Extras()
        if not samples:
            return [], []
        from_models = self.models.submit(samples, state, 0).result()
        parts, failed = [from_models], set(from_models.failed)
        scores: list[list[float]] = []
        for first in sorted(jobs):
            parts.append(part := jobs[first].result())
            if part.is_fatal:
                return [], parts
            scores += part.scores
            self.extras.add(part.extras, range(first, len(scores)))
            failed |= {first + index for index in part.failed}
        # A sum without the reward that failed would pass for a low score.
        blank = [math.nan] * len(self.labels)
        return [
            blank if index in failed else own + from_models.scores[index] for index, own in enumerate(scores)
        ], parts

    def count_skipped(self, samples: Sequence[Sample], scores: list[list[float]], failed: int) -> None:
        """Every rank must call it. `failed` counts the completions of all ranks that a failure left unscored."""
        own = [
            (label, f"{sample.row.file}:{sample.row.line}")
            for sample, values in zip(samples, scores, strict=True)
            for label, value in zip(self.labels, values, strict=True)
            if math.isnan(value)
        ]
        skipped = gather_object(own)
        self.skipped += Counter(label for label, _ in skipped) - Counter(dict.fromkeys(self.labels, failed))
        for label, location in skipped:
            if self.skipped[label] and label not in self._reported:
                self._reported.add(label)
                notice(f"the reward {label} gave no score for {location}. {SKIPPING}")

    def report_totals(self) -> None:
        if self.unscored:
            notice(f"{self.unscored:,} completions were left unscored, since a reward failed on them.")
        for label, count in self.skipped.items():
            notice(f"the reward {label} left {count:,} completions unscored.")

    def verdict(self, parts: list[RewardResult]) -> tuple[str | None, int]:
        """Every rank must call it. Returns any reason to stop the run, and how many completions are unscored."""
        lost = len({id(part.samples[index]) for part in parts for index in part.failed})
        worst = max(parts, key=lambda part: (part.is_fatal, bool(part.failed)), default=RewardResult([], []))
        reports = gather_object([(worst.is_fatal, lost, _report(worst))])
        is_fatal, _, report = max(reports, key=lambda found: found[:2])
        if is_fatal:
            return report, 0
        lost = sum(count for _, count, _ in reports)
        self.unscored += lost
        if self.unscored >= self._next_notice:
            self._next_notice = 10 * self.unscored
            say(f"note: {lost} completions are left unscored, {self.unscored} so far: {report}", sys.stderr)
        return None, lost

    def close(self, patience: float) -> None:
        self.functions.close(patience)


def _report(part: RewardResult) -> str:
    if not (error := part.error):
        return ""
    sample, lines = part.samples[error.sample or 0], [str(error)]
    if error.details:
        lines += ["Traceback (most recent call last):", error.details]
    title = "The completion" if error.sample is not None else f"The first of the call's {len(part.samples)} completions"
    lines += [f"{title}, for {sample.row.file}:{sample.row.line}:", f"  {quoted(sample.text, 2000)}"]
    if part.is_fatal and error.kind != "returned":
        lines.append("To leave such completions unscored, and go on, add --reward_on_error skip.")
    return "\n".join(lines)
