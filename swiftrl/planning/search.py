"""Enumerates the layouts that give the same training result, and ranks those that fit by estimated time."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from swiftrl.planning.hardware import Cluster
from swiftrl.planning.job import Job, is_fully_sharded, zero_of
from swiftrl.planning.layout import KNOBS, PLAIN, Layout
from swiftrl.planning.memory import OFFLOAD_FLAG_OF, Memory, memory
from swiftrl.planning.passes import MAX_TOKENS, token_budgets
from swiftrl.planning.shardings import Choice, choices, keeps_micro_batch, shardings
from swiftrl.planning.time_model import seconds

EVERYTHING = frozenset({"ranks", *KNOBS})
BATCH = {"per_device_train_batch_size", "gradient_accumulation_steps"}
OLDEST_FOR_VLLM = 7.5
TRIED_IN_FULL = 3


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    memory: Memory
    phases: dict[str, float]  # seconds

    @property
    def fits(self) -> bool:
        return not self.memory.obstacle

    @property
    def seconds(self) -> float:
        """Seconds per step, to three significant figures. The model is no more exact, so closer layouts tie."""
        return float(f"{sum(self.phases.values()):.3g}")


def estimate(job: Job, layout: Layout, cluster: Cluster) -> Estimate:
    used = memory(job, layout, cluster)
    return Estimate(layout, used, seconds(job, layout, cluster, used))


def ranked(job: Job, given: Layout, cluster: Cluster, free: Collection[str] = EVERYTHING) -> list[Estimate]:
    """Estimate each layout that changes only the `free` flags: those that fit by time, then the others by memory."""

    def key(found: Estimate) -> tuple[float, ...]:
        layout = found.layout
        if not found.fits:
            return True, found.memory.peak, found.seconds
        return False, found.seconds, len(layout.differences(PLAIN).keys() - BATCH), len(layout.differences(given))

    candidates = dict.fromkeys([given, *layouts(job, given, cluster, free)])
    return sorted((estimate(job, layout, cluster) for layout in candidates), key=key)


def fastest(job: Job, given: Layout, cluster: Cluster, free: Collection[str]) -> Estimate:
    """Return the fastest layout that fits, or the leanest if none does."""
    return ranked(job, given, cluster, free)[0]


def can_fit(job: Job, given: Layout, cluster: Cluster, free: Collection[str]) -> bool:
    """Whether any layout fits. This is quicker than `ranked`, since it tries only the smallest micro-batches."""
    return any(not memory(job, layout, cluster).obstacle for layout in layouts(job, given, cluster, free, lean=True))


def layouts(job: Job, given: Layout, cluster: Cluster, free: Collection[str], lean: bool = False) -> list[Layout]:
    """Of the many that split rows or layers, only those that do best with the leanest sampler are tried in full."""
    offloading = choices(given, free, **{f: _offload_choices(job, cluster, r) for r, f in OFFLOAD_FLAG_OF.items()})

    def variants(start: Layout, only_leanest_sampler: bool) -> list[Layout]:
        batches = _batches(job, given, start, free)[: 1 if lean else None]
        checkpointing = choices(given, free, gradient_checkpointing=[True] if lean else [False, True])
        samplers = _samplers(job, start, cluster, partial(choices, given, free))
        others = list(product(offloading, samplers))[-1 if only_leanest_sampler else 0 :]
        return [replace(start, **a, **b, **c, **d) for a, b, (c, d) in product(batches, checkpointing, others)]

    def best_rank(start: Layout) -> tuple[bool, float]:
        estimates = [estimate(job, layout, cluster) for layout in variants(start, only_leanest_sampler=True)]
        return min((not each.fits, each.seconds if each.fits else each.memory.peak) for each in estimates)

    found: list[Layout] = []
    for ranks, servers in _splits(job, given, cluster, free):
        starts = [Layout(ranks, servers, **sharding) for sharding in shardings(job, given, ranks, cluster, free)]
        split = [start for start in starts if start.model_parallel_size > 1 or start.splits_layers]
        dropped = sorted(split, key=best_rank)[TRIED_IN_FULL:] if job.options.has_sampler else []
        for start in starts:
            found += [] if start in dropped else variants(start, only_leanest_sampler=False)
    return found


def _splits(job: Job, given: Layout, cluster: Cluster, free: Collection[str]) -> Iterator[tuple[int, int]]:
    """Yield the ways to split the GPUs into (training ranks, server GPUs). Across nodes, each takes whole nodes."""
    if "ranks" not in free or cluster.is_cpu:
        yield given.ranks, given.servers
        return
    options = job.options
    unit = cluster.per_node if cluster.nodes > 1 else 1
    even = math.gcd(job.batch, job.rollout) * given.ranks // job.loading_ranks(given)
    counts = [ranks for ranks in range(cluster.devices, 0, -unit) if even % ranks == 0]
    if options.has_rewards and options.has_validation:
        counts = [n for n in counts if n * options.per_device_eval_batch_size % options.num_generations_eval == 0]
    if keeps_micro_batch(job) or options.packing:
        counts = [given.ranks]
    if not options.async_generate:
        yield from ((ranks, 0) for ranks in counts[:1])
    if options.has_sampler and cluster.gpu.capability >= OLDEST_FOR_VLLM:
        spare = [ranks for ranks in counts if ranks < cluster.devices]
        yield from ((ranks, cluster.devices - ranks) for ranks in spare[:3])


def _batches(job: Job, given: Layout, layout: Layout, free: Collection[str]) -> list[Choice]:
    """List the batch settings, smallest first. With a token budget, the batch size changes only to suit the ranks."""
    ranks = job.loading_ranks(layout)
    count, row = job.batch // ranks, job.lengths.longest
    limit = "max_tokens_per_micro_batch"
    tokens = row.longest + job.completion_length(row.prompt) * job.options.has_sampler
    sizes, limits = [given.per_device_train_batch_size], [given.max_tokens_per_micro_batch]
    if limit in free and job.options.has_token_budget:
        limits = [*token_budgets(job, job.batch // layout.data_parallel_size)]
    if not BATCH - set(free) and not keeps_micro_batch(job):
        even = math.gcd(count, job.rollout // ranks)
        sizes = [math.gcd(even, given.per_device_train_batch_size)]
        if limits == [None]:
            sizes = [s for s in range(1, even + 1) if even % s == 0 and (s == 1 or s * tokens <= MAX_TOKENS)]
            sizes = list({size.bit_length(): size for size in sizes}.values())
    return [
        {"per_device_train_batch_size": size, "gradient_accumulation_steps": count // size, limit: most}
        for size, most in product(sizes, limits)
    ]


def _offload_choices(job: Job, cluster: Cluster, role: str) -> list[bool]:
    can = any(name.startswith(role) for name in job.frozen) and job.options.spec.has_sampler
    return [False, True] if can and not cluster.is_cpu else [False]


def _samplers(job: Job, layout: Layout, cluster: Cluster, choices: Callable[..., list[Choice]]) -> list[Choice]:
    if not job.options.has_sampler:
        return [{}]
    zero = zero_of(job, layout.sharding)
    can_offload = not layout.servers and not cluster.is_cpu
    has_vllm = cluster.gpu.capability >= OLDEST_FOR_VLLM
    engines = [bool(job.options.engine)] if cluster.is_cpu else [False, True] if has_vllm else [False]
    devices = math.gcd(layout.servers or layout.ranks, cluster.per_node if cluster.nodes > 1 else 0)
    widths = [w for w in (1, 2, 4, 8) if devices % w == job.policy.heads % w == 0 and _shares_heads(job, w)]
    found = []
    for engine in [{"use_vllm": True}] if layout.servers else choices(use_vllm=engines):
        if engine["use_vllm"]:
            knobs = choices(
                vllm_tensor_parallel_size=widths,
                vllm_gpu_memory_utilization=[None],
                sleep_level=[0, 1, 2] if can_offload else [0],
                offload_optimizer=[False, True] if can_offload and not (zero and zero.offloads_optimizer) else [False],
                offload_model=[False, True] if can_offload and not (zero and zero.offloads_weights) else [False],
                move_model_batches=[None, 4] if is_fully_sharded(job, layout) else [None],
            )
        else:
            gathering = [True, False] if is_fully_sharded(job, layout) else [True]
            knobs = choices(ds3_gather_for_generation=gathering, sampler_merge_weights=[True, False])
        found += [engine | choice for choice in knobs]
    return found


def _shares_heads(job: Job, width: int) -> bool:
    """Whether vLLM can split the KV heads evenly over `width` GPUs, or replicate each equally often."""
    return job.policy.key_heads % width == 0 or width % job.policy.key_heads == 0
