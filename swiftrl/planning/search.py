"""The search: every layout that learns the same, ranked by the time model among those that the memory model passes."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from swiftrl.options.groups.scale import ZERO_PRESETS
from swiftrl.planning.hardware import Cluster
from swiftrl.planning.job import Job, zero_of
from swiftrl.planning.layout import KNOBS, PLAIN, Layout
from swiftrl.planning.memory import RESTING, Memory, memory
from swiftrl.planning.passes import MOST_TOKENS, token_budgets
from swiftrl.planning.time_model import seconds

EVERYTHING = frozenset({"ranks", *KNOBS})
BATCH = {"per_device_train_batch_size", "gradient_accumulation_steps"}
OLDEST_FOR_VLLM = 7.5
ELEMENTWISE = re.compile(r"(paged_|schedule_free_)?(adamw|radam|sgd|lion|rmsprop|adagrad|ademamix)\w*")

Choice = dict[str, Any]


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
        """Of a step, to three figures: the model knows no more, so closer layouts tie."""
        return float(f"{sum(self.phases.values()):.3g}")


def estimate(job: Job, layout: Layout, cluster: Cluster) -> Estimate:
    used = memory(job, layout, cluster)
    return Estimate(layout, used, seconds(job, layout, cluster, used.cached_tokens))


def ranked(job: Job, given: Layout, cluster: Cluster, free: Collection[str] = EVERYTHING) -> list[Estimate]:
    """The layouts that differ from `given` in `free` alone: those that fit, fastest first, then the leanest first."""

    def key(found: Estimate) -> tuple[Any, ...]:
        layout = found.layout
        if not found.fits:
            return True, found.memory.peak, found.seconds
        return False, found.seconds, len(layout.differences(PLAIN).keys() - BATCH), len(layout.differences(given))

    return sorted(
        (estimate(job, layout, cluster) for layout in {given: 0} | layouts(job, given, cluster, free)), key=key
    )


def fastest(job: Job, given: Layout, cluster: Cluster, free: Collection[str]) -> Estimate:
    """Or the leanest, if none fits."""
    return ranked(job, given, cluster, free)[0]


def can_fit(job: Job, given: Layout, cluster: Cluster, free: Collection[str]) -> bool:
    """Quicker than `ranked`, since it tries only the smallest passes."""
    return any(not memory(job, layout, cluster).obstacle for layout in layouts(job, given, cluster, free, lean=True))


def layouts(job: Job, given: Layout, cluster: Cluster, free: Collection[str], lean: bool = False) -> dict[Layout, int]:
    def choices(**values: Collection[Any]) -> list[Choice]:
        """Every combination. A knob that is not free keeps its value."""
        own = [options if name in free else [getattr(given, name)] for name, options in values.items()]
        return [dict(zip(values, picked, strict=True)) for picked in product(*own)]

    found = {}
    passing = choices(gradient_checkpointing=[True] if lean else [False, True])
    resting = choices(**{flag: _resting(job, cluster, role) for role, flag in RESTING.items()})
    for ranks, servers in _splits(job, given, cluster, free):
        batches = _batches(job, given, ranks, free)[: 1 if lean else None]
        for sharding in _shardings(job, ranks, cluster, choices):
            samplers = _samplers(job, replace(given, ranks=ranks, servers=servers, **sharding), cluster, choices)
            for a, b, c, d in product(batches, passing, resting, samplers):
                found[Layout(ranks, servers, **sharding, **a, **b, **c, **d)] = 0
    return found


def _splits(job: Job, given: Layout, cluster: Cluster, free: Collection[str]) -> Iterator[tuple[int, int]]:
    """Ranks that train and GPUs that only sample. Across nodes, each kind takes whole nodes."""
    if "ranks" not in free or cluster.is_cpu:
        yield given.ranks, given.servers
        return
    unit, options = cluster.per_node if cluster.nodes > 1 else 1, job.options
    even = math.gcd(job.batch, job.rollout)
    counts = [ranks for ranks in range(cluster.devices, 0, -unit) if even % ranks == 0]
    if options.has_rewards and options.has_validation:
        counts = [n for n in counts if n * options.per_device_eval_batch_size % options.num_generations_eval == 0]
    if keeps_micro_batch(job) or options.packing:
        counts = [given.ranks]
    if not options.async_generate:
        yield from ((ranks, 0) for ranks in counts[:1])
    if options.has_sampler and _can_use_vllm(job, cluster):
        spare = [ranks for ranks in counts if ranks < cluster.devices]
        yield from ((ranks, cluster.devices - ranks) for ranks in spare[:3])


def keeps_micro_batch(job: Job) -> bool:
    """Whether another size would change the loss, the rollout or the rows that an epoch drops."""
    options = job.options
    drops = options.dataloader_drop_last and not options.has_rewards
    return bool(options.micro_batch_term or drops or options.group_by_length or "steps_per_generation" in options.given)


def _batches(job: Job, given: Layout, ranks: int, free: Collection[str]) -> list[Choice]:
    """Smallest micro-batches first. Where a token budget sizes them, the batch size changes only to suit the ranks."""
    count, row = job.batch // ranks, job.lengths.longest
    limit = "max_tokens_per_micro_batch"
    tokens = row.longest + job.reply(row.prompt) * job.options.has_sampler
    sizes, limits = [given.per_device_train_batch_size], [given.max_tokens_per_micro_batch]
    if limit in free and job.options.has_token_budget:
        limits = [*token_budgets(job, count)]
    if not BATCH - set(free) and not keeps_micro_batch(job):
        even = math.gcd(count, job.rollout // ranks)
        sizes = [math.gcd(even, given.per_device_train_batch_size)]
        if limits == [None]:
            sizes = [s for s in range(1, even + 1) if even % s == 0 and (s == 1 or s * tokens <= MOST_TOKENS)]
            sizes = list({size.bit_length(): size for size in sizes}.values())
    return [
        {"per_device_train_batch_size": size, "gradient_accumulation_steps": count // size, limit: most}
        for size, most in product(sizes, limits)
    ]


def _shardings(job: Job, ranks: int, cluster: Cluster, choices: Any) -> Iterator[Choice]:
    options = job.options
    presets = [name for name in ZERO_PRESETS[1:] if ("offload" in name and not cluster.is_cpu) or ranks > 1]
    presets = [name for name in presets if not (cluster.is_cpu and "offload" in name)]
    if options.quant_method or options.init_weights.startswith(("pissa", "olora")):
        presets = [name for name in presets if "zero3" not in name]
    pure_half = options.torch_dtype != "float32" and not (options.bf16 or options.fp16)
    if pure_half or (options.save_only_model and options.load_best_model_at_end):
        presets = []
    candidates: list[str | None] = [None, *presets]
    if not ELEMENTWISE.fullmatch(options.optim):  # ZeRO hands an optimizer flat shards
        candidates = [options.deepspeed]
    elif options.deepspeed and job.policy.trained_bytes < 4 * job.policy.trained:
        # Only DeepSpeed keeps float32 copies of half-precision weights, and without them small updates round away.
        candidates = list(dict.fromkeys(["zero1", *presets]))
    for choice in choices(deepspeed=candidates):
        zero = zero_of(job, choice["deepspeed"])
        in_node = [cluster.per_node] * bool(zero and zero.stage == 3 and ranks > cluster.per_node > 1)
        yield from (choice | other for other in choices(zero_hpz_partition_size=[None, *in_node]))


def _resting(job: Job, cluster: Cluster, role: str) -> list[bool]:
    can = any(name.startswith(role) for name in job.frozen) and job.options.method in ("grpo", "ppo", "gkd")
    return [False, True] if can and not cluster.is_cpu else [False]


def _can_use_vllm(job: Job, cluster: Cluster) -> bool:
    return cluster.card.capability >= OLDEST_FOR_VLLM


def _samplers(job: Job, layout: Layout, cluster: Cluster, choices: Any) -> list[Choice]:
    if not job.options.has_sampler:
        return [{}]
    zero = zero_of(job, layout.deepspeed)
    sharded, lends = bool(zero and zero.stage == 3), not layout.servers and not cluster.is_cpu
    engines = [layout.use_vllm] if cluster.is_cpu else [False, True] if _can_use_vllm(job, cluster) else [False]
    devices = math.gcd(layout.servers or layout.ranks, cluster.per_node if cluster.nodes > 1 else 0)
    widths = [w for w in (1, 2, 4, 8) if devices % w == job.policy.heads % w == 0 and _shares_heads(job, w)]
    found = []
    for engine in [{"use_vllm": True}] if layout.servers else choices(use_vllm=engines):
        if engine["use_vllm"]:
            knobs = choices(
                vllm_tensor_parallel_size=widths,
                vllm_gpu_memory_utilization=[None],
                sleep_level=[0, 1, 2] if lends else [0],
                offload_optimizer=[False, True][: 1 + (lends and not (zero and zero.offloads_optimizer))],
                offload_model=[False, True][: 1 + (lends and not (zero and zero.offloads_weights))],
                move_model_batches=[None, 4][: 1 + sharded],
            )
        else:
            knobs = choices(ds3_gather_for_generation=[True, False][: 1 + sharded], sampler_merge_weights=[True, False])
        found += [engine | choice for choice in knobs]
    return found


def _shares_heads(job: Job, width: int) -> bool:
    """vLLM deals key heads out evenly, or copies each equally often."""
    return job.policy.key_heads % width == 0 or width % job.policy.key_heads == 0
