"""The ways to shard a job over its ranks: a ZeRO stage or FSDP2, with sequence, tensor and expert parallelism."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from swiftrl.checkpoints import read_record
from swiftrl.options.groups.scale import FSDP_PRESETS, ZERO_PRESETS
from swiftrl.options.parallel import SIZES, parallel_problems
from swiftrl.planning.hardware import Cluster
from swiftrl.planning.job import Job, zero_of
from swiftrl.planning.layout import Layout

ELEMENTWISE = re.compile(r"(paged_|schedule_free_)?(adamw|radam|sgd|lion|rmsprop|adagrad|ademamix)\w*")

Choice = dict[str, Any]


def choices(given: Layout, free: Collection[str], **values: Collection[object]) -> list[Choice]:
    """Return every combination of the values. A flag that is not in `free` keeps its given value."""
    own = [options if name in free else [getattr(given, name)] for name, options in values.items()]
    return [dict(zip(values, picked, strict=True)) for picked in product(*own)]


def shardings(job: Job, given: Layout, ranks: int, cluster: Cluster, free: Collection[str]) -> Iterator[Choice]:
    for engine, sizes in product(_engines(job, given, ranks, cluster, free), _sizes(job, given, ranks, cluster, free)):
        if any(parallel_problems(replace(job.options, **engine, **sizes), ranks)):
            continue
        zero = zero_of(job, engine["deepspeed"])
        in_node = [cluster.per_node] if zero and zero.stage == 3 and ranks > cluster.per_node > 1 else []
        yield from (engine | sizes | hpz for hpz in choices(given, free, zero_hpz_partition_size=[None, *in_node]))


def _engines(job: Job, given: Layout, ranks: int, cluster: Cluster, free: Collection[str]) -> Iterator[Choice]:
    options = job.options
    presets = [name for name in ZERO_PRESETS[1:] if (not cluster.is_cpu if "offload" in name else ranks > 1)]
    # Neither ZeRO-3 nor FSDP2 shards weights that are stored quantised, or an adapter's single embedding rows.
    stays_whole = job.policy.divisors.is_quantised or any(
        read_record(Path(folder, "adapter_config.json")).get("trainable_token_indices") for folder in options.adapters
    )
    if stays_whole or options.quant_method or options.init_weights.startswith(("pissa", "olora")):
        presets = [name for name in presets if "zero3" not in name]
    if options.has_adapters and job.policy.divisors.expert.count > 1 and ranks > 1:
        presets.append("zero0")  # for expert parallelism
    pure_half = options.torch_dtype != "float32" and not (options.bf16 or options.fp16)
    if pure_half or (options.save_only_model and options.load_best_model_at_end):
        presets = []
    # Only DeepSpeed and FSDP2 keep float32 copies of half-precision weights, which make updates more exact.
    keeps_copies = (options.deepspeed or options.fsdp) and job.policy.trained_bytes < 4 * job.policy.trained
    stages: list[str | None] = list(dict.fromkeys([None, *["zero1"] * bool(keeps_copies and not pure_half), *presets]))
    if not ELEMENTWISE.fullmatch(options.optim):  # ZeRO hands an optimizer flat shards
        stages = [options.deepspeed]
    fsdp = [None, *FSDP_PRESETS[: 0 if stays_whole else 1 if cluster.is_cpu else 2]]
    for engine in choices(given, free, deepspeed=stages, fsdp=fsdp):
        if any(engine.values()) or not keeps_copies:
            yield engine


def _sizes(job: Job, given: Layout, ranks: int, cluster: Cluster, free: Collection[str]) -> Iterator[Choice]:
    """Ranks that exchange activations in every layer stay inside a node, unless the flags say otherwise."""
    options, node = job.options, math.gcd(ranks, cluster.per_node)
    widths = [width for width in range(1, node + 1) if node % width == 0]
    models = [job.policy, *filter(None, [job.critic, job.frozen.get("reference"), job.frozen.get("teacher")])]
    # The global batch stays as it is, so ranks that take their rows together take more of them.
    may_regroup = options.has_rewards or "gradient_accumulation_steps" in free
    for sizes in choices(given, free, **dict.fromkeys(SIZES, widths)):
        layout = replace(given, ranks=ranks, **sizes)
        together = layout.model_parallel_size
        if together != given.model_parallel_size and (node % together or not may_regroup or _spans_ranks(job)):
            continue
        rows = job.batch / given.per_device_train_batch_size if keeps_micro_batch(job) else job.batch
        divides_batch = ranks % together == 0 and rows % job.loading_ranks(layout) == 0
        if divides_batch and all(model.divisors.allow(*sizes.values()) for model in models):
            yield sizes


def keeps_micro_batch(job: Job) -> bool:
    """Whether the micro-batch size must stay, because it affects the loss, the rollout or an epoch's dropped rows."""
    return bool(job.options.micro_batch_term or _spans_ranks(job) or "steps_per_generation" in job.options.given)


def _spans_ranks(job: Job) -> bool:
    """Whether it matters which rows all the ranks take at once."""
    options = job.options
    drops = options.dataloader_drop_last and not options.has_rewards
    return drops or options.group_by_length or options.method == "kto" or options.top_entropy_quantile < 1
