"""A run's memory estimate, printed before the weights load, and its advice after an OOM."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from accelerate.utils import gather_object

from swiftrl.console import is_debugging, is_first_rank, notice, say
from swiftrl.data.tokenised import Tokenised
from swiftrl.errors import UserError, first_line
from swiftrl.model.oom import is_oom
from swiftrl.model.parts import placeholder_ids
from swiftrl.model.source import ModelSource
from swiftrl.options import environment
from swiftrl.options.groups.scale import ZERO_PRESETS
from swiftrl.options.options import Options
from swiftrl.planning import flags, micro_batches
from swiftrl.planning.build_job import build_job
from swiftrl.planning.hardware import GIB, PCIE, Cluster, detected, like
from swiftrl.planning.job import Job
from swiftrl.planning.layout import KNOBS, PLAIN, Layout
from swiftrl.planning.lengths import sampled
from swiftrl.planning.memory import MARGIN, usable
from swiftrl.planning.passes import mean_pass
from swiftrl.planning.report import in_one_line
from swiftrl.planning.search import BATCH, Estimate, estimate, fastest, ranked
from swiftrl.planning.suggestions import shorter_rows, splitting_rows

WORTH_SAYING = 0.15  # the share of a step's time that another layout must save to be suggested
LEANER = 0.75  # after an OOM, suggest a layout that needs at most this share of the failed peak
SMALLER = "a lower --max_length, --tuner_type lora, --quant_bits 4 or more GPUs; `swiftrl plan` says which would do"


def adjustable(options: Options) -> set[str]:
    """The layout flags that may be changed, given the installed packages."""
    fixed = {knob for knob, package in (("deepspeed", "deepspeed"), ("use_vllm", "vllm")) if not find_spec(package)}
    if options.deepspeed not in (None, *ZERO_PRESETS):  # the file may state the batch
        fixed |= {"deepspeed", *BATCH}
    return set(KNOBS) - fixed - ({"use_vllm"} if options.vllm_mode == "server" else set())


def this_machine(options: Options) -> Cluster:
    """Describe the devices that this run uses. torch is asked if NVML is missing or lists no GPU, as with MIG."""
    ranks = environment.ranks_a_node()
    cluster = replace(detected(options.use_cpu, options.world_size // ranks), per_node=ranks)
    if not cluster.is_cpu or options.use_cpu or not torch.cuda.is_available():
        return cluster
    own = torch.cuda.get_device_properties()
    gpu = replace(like(own.name, own.total_memory / GIB, own.major + own.minor / 10), link=PCIE)
    return Cluster(gpu, ranks, cluster.nodes, cluster.host_gib)


def checked_job(options: Options, source: ModelSource) -> Job | None:
    """Build the planner's job, or give a notice and return None: a model that fails on the meta device may train."""
    try:
        return build_job(options, source)
    except Exception as error:
        if is_debugging():
            raise
        notice(f"this run's memory cannot be estimated: {first_line(error)}")
        return None


def as_free_now(cluster: Cluster) -> Cluster:
    """Set the cluster's free memory to the least of any rank. All ranks must call this before any weights load."""
    free = cluster.free
    if not cluster.is_cpu:
        unused, total = torch.cuda.mem_get_info()
        free = min(unused + torch.cuda.memory_reserved(), torch.cuda.get_per_process_memory_fraction() * total)
    cluster = replace(cluster, taken=max(0, cluster.gpu.gib * GIB - free))
    return min(gather_object([cluster]), key=lambda each: each.free)


@dataclass
class MemoryEstimate:
    job: Job
    cluster: Cluster
    chooser: micro_batches.Chooser
    given: Estimate  # of the run as it is now set

    @classmethod
    def of(cls, job: Job, source: ModelSource, rows: Tokenised) -> "MemoryEstimate":
        options = job.options
        lengths = sampled(rows.dataset, rows.sizes, placeholder_ids(source.config), job.options)
        if options.streaming and "max_length" in options.given:  # a later row may be that long
            lengths = replace(lengths, longest=job.lengths.longest)
        job = replace(job, lengths=lengths)
        cluster = as_free_now(this_machine(options))
        layout = Layout.of(options)
        chooser = micro_batches.Chooser(job, layout, cluster)
        return cls(job, cluster, chooser, estimate(job, layout, cluster))

    @property
    def micro_batch_seconds(self) -> float:
        return self.given.phases["training"] / mean_pass(self.job, self.given.layout)[1]

    def announce(self) -> None:
        given, options = self.given, self.job.options
        say(f"Memory   {in_one_line(given.memory, self.cluster)}")
        memory_savers = given.layout.differences(PLAIN).keys() & options.given - BATCH - {"use_vllm"}
        if not is_first_rank() or (given.fits and not memory_savers):
            return
        free = adjustable(options) & memory_savers if given.fits else adjustable(options)
        best = fastest(self.job, given.layout, self.cluster, free)
        suggestion = flags.changes(best.layout, given.layout)
        if not given.fits:
            notice(f"this run may not fit: {given.memory.obstacle}. Try {suggestion if best.fits else SMALLER}.")
        elif best.seconds <= (1 - WORTH_SAYING) * given.seconds:
            saved, peak = 1 - best.seconds / given.seconds, best.memory.peak / GIB
            notice(f"memory allows {suggestion}: about {peak:.1f} GiB, and an estimated {saved:.0%} less time.")

    def advice(self) -> str:
        """Say what to change after an OOM, even if the estimate was that the run would fit."""
        given = self.given
        fitting = [e for e in ranked(self.job, given.layout, self.cluster, adjustable(self.job.options)) if e.fits]
        wanted = max(LEANER * given.memory.peak, min((found.memory.peak for found in fitting), default=0))
        found = next((e for e in fitting if e.memory.peak <= wanted and e.memory.peak < given.memory.peak), None)
        lines = [f"The plan was {in_one_line(given.memory, self.cluster)}."]
        if given.fits:
            lines.append("That should have fitted, so look for another program that holds memory there.")
        elif (shortfall := given.memory.peak - usable(self.cluster)) > 0:
            lines.append(f"With a margin of {MARGIN:.0%}, that is {shortfall / GIB:.2f} GiB too much.")
        lines += filter(None, [splitting_rows(self.job, given.layout, self.cluster)])
        if not found:
            shorter = not given.fits and shorter_rows(self.job, given.layout, self.cluster, micro_batches.FLAGS)
            return "\n".join([*lines, f"No layout needs less. Try {shorter or SMALLER}."])
        suggestion = flags.changes(found.layout, given.layout)
        lines.append(f"Try {suggestion}, which needs about {found.memory.peak / GIB:.1f} GiB; or {SMALLER}.")
        return "\n".join(lines)


@contextmanager
def explaining_memory(planned: MemoryEstimate | None, doing: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_oom(error):
            raise
        rank = f"rank {os.environ['RANK']} ran " if "RANK" in os.environ else ""
        advice = planned.advice() if planned else f"Try --gradient_checkpointing true, a smaller batch, {SMALLER}."
        raise UserError(f"{rank}out of memory in {doing()}.\n{advice}\n  {first_line(error)}") from None
