"""Choosing a micro-batch's token budget and gradient checkpointing, where the flags leave them open."""

from dataclasses import dataclass, replace

from swiftrl.options.options import Options
from swiftrl.planning.activations import activation_bytes
from swiftrl.planning.hardware import Cluster
from swiftrl.planning.job import Job
from swiftrl.planning.layout import Layout
from swiftrl.planning.memory import AMPLE_CACHE, cache_token_bytes
from swiftrl.planning.passes import group_tokens, largest_pass, token_budgets
from swiftrl.planning.search import Estimate, estimate

FLAGS = ("max_tokens_per_micro_batch", "gradient_checkpointing")
SPARE = 0.5  # this share of the planned activations is left free, on top of the plan's margin
AS_FAST = 0.03  # no memory is spent to save less than this share of the forward and backward time
STEP_DOWN = 0.7  # after an OOM, the next setting keeps at most this share of the activations


@dataclass(frozen=True)
class MicroBatchSetting:
    max_tokens: int | None  # None is --per_device_train_batch_size times the step's longest row
    checkpointing: bool

    @classmethod
    def of(cls, layout: Layout) -> "MicroBatchSetting":
        return cls(layout.max_tokens_per_micro_batch, layout.gradient_checkpointing)

    def in_layout(self, layout: Layout) -> Layout:
        return replace(layout, max_tokens_per_micro_batch=self.max_tokens, gradient_checkpointing=self.checkpointing)

    def describe(self, batch_size: int) -> str:
        if self.max_tokens is None:
            size = f"the size of {batch_size} row{'s' if batch_size > 1 else ''}"
        else:
            size = "one row" if self.max_tokens == 1 else f"up to {self.max_tokens:,} tokens"
        return f"micro-batches of {size}, {'with' if self.checkpointing else 'no'} gradient checkpointing"


@dataclass(frozen=True)
class _Candidate:
    setting: MicroBatchSetting
    estimate: Estimate
    tokens: float  # in its largest micro-batch
    activations: float  # bytes

    @property
    def seconds(self) -> float:
        return sum(self.estimate.phases.values())


def last_resorts(options: Options) -> list[MicroBatchSetting]:
    """The settings to try last: the batch size with checkpointing, then single rows, as far as the flags allow."""
    by_batch = MicroBatchSetting.of(Layout.of(options))
    if options.max_tokens_per_micro_batch is None and options.has_token_budget:
        return [by_batch, replace(by_batch, max_tokens=1)]
    return [by_batch]


class Chooser:
    """Ranks micro-batch settings."""

    def __init__(self, job: Job, layout: Layout, cluster: Cluster) -> None:
        options = job.options
        self.job, self.layout, self.cluster = job, layout, cluster
        self.last_resorts = last_resorts(options)
        budgets: list[int | None] = [options.max_tokens_per_micro_batch]
        if options.max_tokens_per_micro_batch is None and options.has_token_budget:
            budgets = [*token_budgets(job, job.batch // layout.data_parallel_size)]
        switches = [False, True] if options.gradient_checkpointing is None else [options.gradient_checkpointing]
        if options.streaming and "max_length" not in options.given:  # a row that is still unread may be of any length
            switches = switches[-1:]
        settings = [MicroBatchSetting(budget, switch) for budget in budgets for switch in switches]
        self._candidates = [self._candidate(setting) for setting in dict.fromkeys([*settings, self.last_resorts[0]])]

    def choose(self) -> MicroBatchSetting:
        """Return the fastest setting that fits. If none does, the estimate may be wrong, so try the batch size."""
        fitting = list(filter(self._fits, self._candidates))
        return self._best(fitting).setting if fitting else self.last_resorts[0]

    def estimate(self, setting: MicroBatchSetting) -> Estimate:
        """Estimate a setting, with the spare memory kept out of vLLM's share if there is room for that."""
        with_spare = self._candidate(setting).estimate
        return with_spare if with_spare.fits else estimate(self.job, setting.in_layout(self.layout), self.cluster)

    def activations(self, setting: MicroBatchSetting) -> float:
        return activation_bytes(self.job, setting.in_layout(self.layout), self.cluster.is_cpu)

    def fallbacks(self, setting: MicroBatchSetting) -> list[MicroBatchSetting]:
        """What to try after an OOM, in order. Each needs less memory than the one before."""
        found, size = [], self.activations(setting)
        while leaner := [c for c in self._candidates if c.activations < STEP_DOWN * size]:
            best = self._best(leaner)
            found.append(best.setting)
            size = best.activations
        tried = [setting, *found]
        if self.last_resorts[-1] in tried:
            return found
        # The batch size is left out where it would need more than a setting that has failed.
        batch = [s for s in self.last_resorts[:-1] if s not in tried and self.activations(s) <= size]
        return [*found, *batch, self.last_resorts[-1]]

    def _candidate(self, setting: MicroBatchSetting) -> _Candidate:
        activations = self.activations(setting)
        spare = 0 if setting in self.last_resorts else SPARE * activations
        cluster = replace(self.cluster, taken=self.cluster.taken + spare)
        layout = setting.in_layout(self.layout)
        tokens = setting.max_tokens or largest_pass(self.job, layout).tokens
        return _Candidate(setting, estimate(self.job, layout, cluster), tokens, activations)

    def _fits(self, candidate: _Candidate) -> bool:
        """Whether it fits, and leaves vLLM enough KV cache to start even if vLLM's needs were underestimated."""
        memory = candidate.estimate.memory
        if self.layout.colocated and not self.cluster.is_cpu and candidate.setting not in self.last_resorts:
            cache = memory.cached_tokens * cache_token_bytes(self.job, self.layout.vllm_tensor_parallel_size)
            if cache < 0.99 * AMPLE_CACHE and not self.layout.vllm_gpu_memory_utilization:
                return False
        return memory.fits_device

    def _best(self, candidates: list[_Candidate]) -> _Candidate:
        """Pick the leanest candidate that is about as fast as the fastest, or a larger one that holds a group."""
        fastest = min(candidates, key=lambda candidate: candidate.seconds)
        passes = fastest.estimate.phases["training"] + fastest.estimate.phases.get("reference", 0)
        fast = [candidate for candidate in candidates if candidate.seconds <= fastest.seconds + AS_FAST * passes]
        best = min(fast, key=lambda candidate: (candidate.setting.max_tokens is None, candidate.activations))
        group = group_tokens(self.job, self.job.batch // self.layout.data_parallel_size)
        if best.tokens >= group:
            return best
        whole = [c for c in candidates if c.tokens >= group and c.setting.checkpointing == best.setting.checkpointing]
        return min(whole, key=lambda candidate: candidate.tokens, default=best)
