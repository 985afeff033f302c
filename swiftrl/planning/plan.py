"""The result of `swiftrl plan`: the best layout, the user's own, and why the runners-up lost."""

from dataclasses import dataclass
from typing import Any

from swiftrl.model.source import ModelSource
from swiftrl.options.parallel import SIZES
from swiftrl.planning import flags
from swiftrl.planning.hardware import GIB, Cluster
from swiftrl.planning.job import Job
from swiftrl.planning.layout import Layout
from swiftrl.planning.memory import usable
from swiftrl.planning.micro_batches import Chooser
from swiftrl.planning.search import BATCH, EVERYTHING, Estimate, ranked
from swiftrl.planning.suggestions import minimum_gpus, suggestions

RUNNERS_UP = 3  # of each kind: slower, and too large
MEMORY_ERROR, CLEAR_LEAD = 0.15, 0.2  # see Accuracy in docs/planning.md
SHARDING = {"deepspeed", "fsdp", *SIZES}
MINOR = {*BATCH, "max_tokens_per_micro_batch", "move_model_batches", "vllm_gpu_memory_utilization"}


@dataclass(frozen=True)
class TrainingPlan:
    job: Job
    cluster: Cluster
    best: Estimate  # or the leanest, if nothing fits
    given: Estimate
    runners_up: list[tuple[Estimate, str]]
    min_gpus: tuple[int, int] | None  # the minimum number of GPUs, and the global batch on them
    suggestions: list[str]
    confidence: str
    resident_gpus: tuple[int, int] | None = None  # the same without ZeRO offload, if that takes more GPUs

    @property
    def notes(self) -> list[str]:
        """Notes on where the plan departs from the flags."""
        asked, context = self.job.options.max_length or 0, self.job.policy.context
        if asked <= context:
            return []
        return [f"--max_length {asked} is beyond the model's context, so the plan and the run use {context} tokens."]

    def as_dict(self) -> dict[str, Any]:
        """The output of `plan --json`, which docs/planning.md describes."""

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
            "fewest_cards": self.min_gpus and self.min_gpus[0],
            "longest_row_tokens": self.job.lengths.longest.longest,
            "notes": self.notes,
            "confidence": self.confidence,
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


def make_plan(job: Job, source: ModelSource, given: Layout, cluster: Cluster) -> TrainingPlan:
    chooser = Chooser(job, given, cluster)
    as_run = chooser.estimate(chooser.choose())
    best, *others = ranked(job, as_run.layout, cluster)
    gpus, resident = (minimum_gpus(job, given, cluster, offloading) for offloading in (True, False))
    return TrainingPlan(
        job, cluster, best, as_run, runners_up(best, others) if best.fits else [],
        gpus, [] if best.fits else suggestions(job, source, given, cluster, EVERYTHING),
        confidence(best, others, cluster), resident if gpus and resident and resident > gpus else None,
    )  # fmt: skip


def runners_up(best: Estimate, others: list[Estimate]) -> list[tuple[Estimate, str]]:
    """Pick the next fastest layouts, then the faster ones nearest to fitting. Each changes a different set of flags."""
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


def confidence(best: Estimate, others: list[Estimate], cluster: Cluster) -> str:
    """How far the estimates may be off before the choice would be wrong."""
    spare = cluster.free / best.memory.peak - 1
    if not best.fits:
        is_clear = spare < -MEMORY_ERROR or best.memory.fits_device
        return "It is clear that nothing fits." if is_clear else "The leanest layout is close, and may fit after all."
    memory = "It should fit" if spare >= MEMORY_ERROR else "It may not fit"
    memory += f": {spare:.0%} more memory is free, and estimates have been up to {MEMORY_ERROR:.0%} off."
    rivals = [found for found in others if found.fits and found.layout.differences(best.layout).keys() & SHARDING]
    slower = [found.seconds / best.seconds - 1 for found in rivals]
    if not slower:
        return f"{memory} No other sharding fits."
    if (lead := min(slower)) >= CLEAR_LEAD:
        return f"{memory} Its sharding is likely the fastest: the next takes an estimated {lead:.0%} longer."
    return f"{memory} Its sharding is not clearly the fastest: another is within {max(0.01, lead):.0%}."


def why_lost(found: Estimate, best: Estimate) -> str:
    if not found.fits:
        return f"does not fit: {found.memory.obstacle}"
    if found.seconds <= best.seconds:
        return "as fast, and less simple"
    phase = max(found.phases, key=lambda phase: found.phases[phase] - best.phases.get(phase, 0))
    more = found.seconds / best.seconds - 1
    return f"takes {f'{more:.0%}' if more >= 0.01 else 'under 1%'} longer, most of that in {phase}"
