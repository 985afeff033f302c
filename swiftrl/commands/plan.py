"""`swiftrl plan`, and --auto_parallel."""

import io
import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace

from swiftrl.commands.encoding import open_encoder
from swiftrl.commands.llama_factory import equivalent_words
from swiftrl.commands.memory_estimate import adjustable, this_machine
from swiftrl.console import notice, printable, say
from swiftrl.data.sources import is_local
from swiftrl.data.splits import read_splits
from swiftrl.data.tokenised import tokenise
from swiftrl.errors import UserError, require
from swiftrl.model.device import choose_precision, computes_bfloat16
from swiftrl.model.parts import placeholder_ids
from swiftrl.model.source import ModelSource, open_config
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.options.parser import parse, split_hardware
from swiftrl.planning import flags, micro_batches
from swiftrl.planning.build_job import build_job
from swiftrl.planning.hardware import Cluster, cluster_of
from swiftrl.planning.job import Job
from swiftrl.planning.layout import Layout
from swiftrl.planning.lengths import Lengths, sampled
from swiftrl.planning.plan import confidence, make_plan, runners_up
from swiftrl.planning.report import report
from swiftrl.planning.search import ranked
from swiftrl.planning.suggestions import suggestions
from swiftrl.rewards.plugins import load_plugins

MAX_ROWS = 10_000  # the rows of each data set that `plan` reads


def plan(words: list[str]) -> int:
    hardware, words = split_hardware(words)
    require(
        words[:1] in (["sft"], ["pt"], ["rlhf"], ["train"]) and words[1:],
        "plan takes a training command, as in `swiftrl plan sft --model MODEL --gpus 8xA100`.",
    )
    cluster = cluster_of(hardware)
    with redirect_stdout(sys.stderr):
        options = options_on(cluster, words)
        job, source = job_on(cluster, options, MAX_ROWS)
    given = Layout.of(options, servers=max(1, cluster.devices - options.world_size))
    made = make_plan(job, source, given, cluster)
    print(json.dumps(made.as_dict(), indent=2) if hardware.json else printable(report(made)))
    return 0


def auto_parallel(options: Options) -> str:
    """Return, as flags, the fastest values that fit for the layout flags that the user left unset."""
    cluster = this_machine(options)
    job, source = job_on(cluster, options, None)
    given = Layout.of(options)
    free = adjustable(options) - options.given
    best, *others = ranked(job, given, cluster, free)
    if not best.fits:
        raise UserError(
            f"no layout fits {cluster}: even in the leanest, {best.memory.obstacle}. Any one of these would fit:\n"
            + "\n".join(f"  {suggestion}" for suggestion in suggestions(job, source, given, cluster, free))
        )
    settled = free - set(micro_batches.FLAGS)  # the run chooses those, and can lower them after an OOM
    chosen = flags.as_text({name: v for name, v in flags.settings(best, given, cluster).items() if name in settled})
    say(f"Layout   {chosen or 'as given'}")
    for found, why in runners_up(best, others):
        say(f"         not {flags.changes(found.layout, best.layout)}, which {why.replace('as fast', 'is as fast')}")
    say(f"         {confidence(best, others, cluster)}")
    return chosen


def options_on(cluster: Cluster, words: list[str]) -> Options:
    """Parse the command for this cluster. Without NPROC_PER_NODE it uses every GPU, or half of them with a server."""
    asked = os.environ.get("NPROC_PER_NODE") and environment.count("NPROC_PER_NODE")
    require(
        (asked or 0) <= cluster.per_node,
        f"NPROC_PER_NODE={asked} is more than a node's {cluster.per_node} GPUs. Lower it, or name others with --gpus.",
    )
    os.environ.pop("LOCAL_RANK", None)
    os.environ.update(NPROC_PER_NODE=str(asked or cluster.per_node), NNODES=str(cluster.nodes))
    words = (equivalent_words(words[1:]) if words[0] == "train" else words) + ["--use_cpu", str(cluster.is_cpu)]
    options = parse(words, planning=True)
    if options.engine == "server" and not asked and not cluster.is_cpu:
        halved = "NNODES" if cluster.nodes > 1 else "NPROC_PER_NODE"
        os.environ[halved] = str(max(1, environment.count(halved) // 2))
        with redirect_stderr(io.StringIO()):
            options = parse(words, planning=True)
    return options


def job_on(cluster: Cluster, options: Options, most_rows: int | None) -> tuple[Job, ModelSource]:
    options = replace(options, needs_weights=False, use_cpu=cluster.is_cpu)
    source = open_config(options)
    require(
        not source.is_encoder, "the planner does not model BERT-like models. A run tries out its own micro-batches."
    )
    has_bfloat16 = computes_bfloat16(cpu=True) if cluster.is_cpu else cluster.gpu.capability >= 8
    options = choose_precision(options, source.config.dtype, has_bfloat16)
    job = build_job(options, source)
    try:
        return replace(job, lengths=_lengths(job, most_rows)), source
    except UserError as error:
        if not most_rows:  # the run would stop on it too
            raise
        notice(f"planning for the flags' limits, not for the data: {printable(str(error)).splitlines()[0]}")
        return job, source


def _lengths(job: Job, most_rows: int | None) -> Lengths:
    """Measure the data's lengths. `plan` reads only the first local rows, so unread ones may be --max_length long."""
    options = replace(job.options, val_dataset=[], split_dataset_ratio=0, val_size=0)
    if not options.dataset:
        return job.lengths
    load_plugins([file for file in options.external_plugins if os.path.isfile(file) or not most_rows])
    if most_rows:
        for spec in options.dataset:
            require(is_local(spec, options), f"{spec} is not on this machine.")
    options = replace(options, max_samples=min(filter(None, [options.max_samples, most_rows]), default=None))
    with redirect_stderr(io.StringIO()):  # the run gives the notices about its data
        splits = read_splits(options)
        options, source, encoder = open_encoder(options, splits)
        rows = tokenise(splits.train, encoder, options, splits.skipped, shuffle=False, mix=True)
    lengths = sampled(rows.dataset, rows.sizes, placeholder_ids(source.config), job.options)
    unread = options.streaming or any(part.file.stats.kept >= 0.9 * (most_rows or sys.maxsize) for part in splits.train)
    if unread and job.options.max_length:
        return replace(lengths, longest=job.lengths.longest, origin=job.lengths.origin)
    return replace(lengths, origin="in the data's first rows") if unread else lengths
