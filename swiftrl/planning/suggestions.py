"""What would make a job fit: more GPUs, shorter rows, adapters or quantisation."""

import math
from collections.abc import Collection
from dataclasses import replace

from swiftrl.model.source import ModelSource
from swiftrl.options.options import Options
from swiftrl.planning.build_job import build_job
from swiftrl.planning.hardware import GIB, Cluster
from swiftrl.planning.job import Job
from swiftrl.planning.layout import KNOBS, Layout
from swiftrl.planning.lengths import capped
from swiftrl.planning.memory import memory, usable
from swiftrl.planning.search import can_fit
from swiftrl.planning.shardings import keeps_micro_batch

GPU_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
SHORTEST = 128
LONG_ROW_SHARE = 0.4  # of the memory in training; a row whose activations take more is the cause of an OOM


def minimum_gpus(job: Job, given: Layout, cluster: Cluster, offloading: bool = True) -> tuple[int, int] | None:
    """Return the fewest training GPUs that fit, and the global batch, which grows if they do not divide it."""
    if cluster.is_cpu:
        return None
    unit = given.per_device_train_batch_size if keeps_micro_batch(job) else 1
    free = set(KNOBS) if offloading else set(KNOBS) - {"deepspeed", "fsdp"}
    given = replace(given, sequence_parallel_size=1, deepspeed_autotp_size=1, expert_parallel_size=1)
    given = given if offloading else replace(given, deepspeed="zero3", fsdp=None)
    for count in GPU_COUNTS:
        batch = math.lcm(job.batch, count * unit)
        layout = replace(
            given, ranks=count, per_device_train_batch_size=unit, gradient_accumulation_steps=batch // count // unit
        )
        if can_fit(replace(job, batch=batch), layout, cluster.of_size(count), free):
            return count, batch
    return None


def suggestions(job: Job, source: ModelSource, given: Layout, cluster: Cluster, free: Collection[str]) -> list[str]:
    """List changes that would each be enough to make the job fit."""

    def fits(other: Job) -> bool:
        return can_fit(other, given, cluster, free)

    def tuned(options: Options) -> Job:
        return replace(build_job(options, source), lengths=job.lengths)

    options, found = job.options, []
    if can_fit(job, given, cluster, KNOBS):
        found.append("leaving out the layout's flags that were given, which `swiftrl plan` searches too")
    elif minimum := minimum_gpus(job, given, cluster):
        count, batch = minimum
        grown = f", with a global batch of {batch}" if batch != job.batch else ""
        found.append(f"{count} x {cluster.gpu.name}{grown}")
    if shorter := shorter_rows(job, given, cluster, free):
        found.append(shorter)
    adapters = replace(options, tuner_type="lora", sync_ref_model=False)
    flags = "--tuner_type lora " if options.tuner_type == "full" else ""
    if flags and fits(tuned(adapters)):
        found.append(flags.strip())
    elif options.quant_bits != 4 and fits(tuned(replace(adapters, quant_method="bnb", quant_bits=4))):
        found.append(f"{flags}--quant_method bnb --quant_bits 4")
    return found or ["GPUs with more memory, or a smaller model"]


def splitting_rows(job: Job, layout: Layout, cluster: Cluster) -> str | None:
    """Advice for an OOM whose cause is the length of one row, which no sharding of the weights can help."""
    single = replace(layout, max_tokens_per_micro_batch=1, gradient_checkpointing=True)
    parts = memory(job, single, cluster).phases["training"]
    size, tensor, now = parts.get("activations", 0), layout.deepspeed_autotp_size, layout.sequence_parallel_size
    larger = [each for each in GPU_COUNTS if each > now and job.policy.divisors.allow(each, tensor, 1)]
    if size < LONG_ROW_SHARE * sum(parts.values()) or not larger or not job.packing.packed:
        return None
    room = usable(cluster) - (sum(parts.values()) - size)
    ranks = next((each for each in larger if size * now / each <= room), larger[0])
    needs = "" if layout.ranks % (ranks * tensor) == 0 else f", so it needs a multiple of {ranks * tensor}"
    advice = (
        f"One row of {job.lengths.longest.longest:,} tokens needs {size / GIB:.1f} GiB of activations, which ZeRO does "
        f"not shard. --sequence_parallel_size {ranks} splits each row over {ranks} GPUs{needs}."
    )
    steps = layout.gradient_accumulation_steps * ranks // now
    keeps_batch = f" --gradient_accumulation_steps {steps} then keeps the global batch."
    return advice if needs or job.options.has_rewards else advice + keeps_batch


def shorter_rows(job: Job, given: Layout, cluster: Cluster, free: Collection[str]) -> str | None:
    """Return the length flags, as a power of two, for the longest rows that would fit."""
    sizes = {"max_length": job.lengths.longest.longest}
    sizes["max_completion_length"] = job.options.max_completion_length * job.options.has_sampler
    for power in range(math.ceil(math.log2(max(sizes.values()))) - 1, int(math.log2(SHORTEST)) - 1, -1):
        if can_fit(_shortened(job, 2**power), given, cluster, free):
            return " ".join(f"--{name} {2**power}" for name, size in sizes.items() if size > 2**power)
    return None


def _shortened(job: Job, limit: int) -> Job:
    completion = min(limit, job.options.max_completion_length)
    options = replace(job.options, max_length=limit, max_completion_length=completion)
    return replace(job, options=options, lengths=capped(job.lengths, limit))
