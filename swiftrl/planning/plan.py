"""The answer to "what should I run?": the best layout, the user's own, and why the nearest others lost."""

from dataclasses import dataclass
from typing import Any

from swiftrl.model.source import ModelSource
from swiftrl.planning import flags
from swiftrl.planning.hardware import GIB, Cluster
from swiftrl.planning.job import Job
from swiftrl.planning.layout import Layout
from swiftrl.planning.memory import usable
from swiftrl.planning.micro_batches import Chooser
from swiftrl.planning.search import BATCH, EVERYTHING, Estimate, ranked
from swiftrl.planning.suggestions import minimum_gpus, suggestions

RUNNERS_UP = 3  # of each kind: slower, and too large
MINOR = {*BATCH, "max_tokens_per_micro_batch", "move_model_batches", "vllm_gpu_memory_utilization"}


@dataclass(frozen=True)
class Plan:
    job: Job
    cluster: Cluster
    best: Estimate  # or the leanest, if nothing fits
    given: Estimate
    runners_up: list[tuple[Estimate, str]]
    cards: tuple[int, int] | None  # the fewest that would do, and the global batch on them
    suggestions: list[str]
    resident_gpus: tuple[int, int] | None = None  # the fewest without DeepSpeed's offloading, if those are more

    @property
    def notes(self) -> list[str]:
        """Where the plan is for something else than the flags ask for."""
        asked, context = self.job.options.max_length or 0, self.job.policy.context
        beyond = (
            f"--max_length {asked} is beyond the model's context, so the plan and the run are for {context} tokens."
        )
        return [beyond] if asked > context else []

    def as_dict(self) -> dict[str, Any]:
        """docs/planning.md describes it."""

        def record(found: Estimate) -> dict[str, Any]:
            return {
                **measures(found),
                "flags": flags.as_text(flags.settings(found, self.given.layout, self.cluster)),
                "env": flags.variables(found.layout, self.cluster),
                "rollout_command": flags.rollout_command(self.job, found.layout, self.cluster),
            }

        return {
            **record(self.best),
            "hardware": str(self.cluster),
            "usable_gib": round(usable(self.cluster) / GIB, 3),
            "fewest_cards": self.cards and self.cards[0],
            "longest_row_tokens": self.job.lengths.longest.longest,
            "notes": self.notes,
            "cures": self.suggestions,
            "given": record(self.given),
            "runners_up": [record(found) | {"lost_because": why} for found, why in self.runners_up],
        }


def measures(found: Estimate) -> dict[str, Any]:
    memory = found.memory
    return {
        "fits": found.fits,
        "obstacle": memory.obstacle,
        "peak_gib": round(memory.peak / GIB, 3),
        "host_gib": round(memory.host / GIB, 3),
        "memory_gib": {
            phase: {name: round(size / GIB, 3) for name, size in parts.items() if size}
            for phase, parts in memory.phases.items()
        },
        "max_tokens_per_micro_batch": found.layout.max_tokens_per_micro_batch,
        "gradient_checkpointing": found.layout.gradient_checkpointing,
        "step_seconds": found.seconds,
        "phase_seconds": {phase: float(f"{seconds:.3g}") for phase, seconds in found.phases.items()},
    }


def make_plan(job: Job, source: ModelSource, given: Layout, cluster: Cluster) -> Plan:
    chooser = Chooser(job, given, cluster)
    as_run = chooser.estimate(chooser.choose())
    best, *others = ranked(job, as_run.layout, cluster)
    cards, resident = (minimum_gpus(job, given, cluster, offloading) for offloading in (True, False))
    return Plan(
        job, cluster, best, as_run, runners_up(best, others) if best.fits else [],
        cards, [] if best.fits else suggestions(job, source, given, cluster, EVERYTHING),
        resident if cards and resident and resident > cards else None,
    )  # fmt: skip


def runners_up(best: Estimate, others: list[Estimate]) -> list[tuple[Estimate, str]]:
    """The next fastest, then the faster ones that came nearest to fitting. Each is for other knobs."""
    slower = [found for found in others if found.fits]
    larger = [found for found in others if not found.fits and found.seconds < best.seconds]
    chosen: list[tuple[Estimate, str]] = []
    for candidates in (slower, larger):
        seen: list[set[str]] = []
        for found in candidates:
            turned = found.layout.differences(best.layout).keys() - MINOR or {"passes"}
            if len(seen) < RUNNERS_UP and not any(earlier <= turned for earlier in seen):
                seen.append(turned)
                chosen.append((found, why_lost(found, best)))
    return chosen


def why_lost(found: Estimate, best: Estimate) -> str:
    if not found.fits:
        return f"does not fit: {found.memory.obstacle}"
    if found.seconds <= best.seconds:
        return "as fast, and less simple"
    phase = max(found.phases, key=lambda phase: found.phases[phase] - best.phases.get(phase, 0))
    more = found.seconds / best.seconds - 1
    return f"takes {f'{more:.0%}' if more >= 0.01 else 'under 1%'} longer, most of that in {phase}"
