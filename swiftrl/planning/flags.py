"""Converts a layout to the flags, variables and commands that a user types."""

import shlex
from collections.abc import Mapping

from swiftrl.planning.hardware import Cluster
from swiftrl.planning.job import Job
from swiftrl.planning.layout import KNOBS, PLAIN, Layout
from swiftrl.planning.search import BATCH, Estimate

WIDTH, SHARE = "vllm_tensor_parallel_size", "vllm_gpu_memory_utilization"


def settings(found: Estimate, given: Layout, cluster: Cluster) -> dict[str, object]:
    """The flags that turn `given` into the found layout. Memory-saving flags are included even if already given."""
    layout = found.layout
    names = {*BATCH, "gradient_checkpointing", *layout.differences(given), *layout.differences(PLAIN)}
    values = {name: getattr(layout, name) for name in KNOBS if name in names}
    if layout.colocated and found.memory.share and not cluster.is_cpu:
        values[SHARE] = layout.vllm_gpu_memory_utilization or found.memory.share
    if layout.servers:
        values = {name: value for name, value in values.items() if name not in (WIDTH, SHARE)}
    if layout.servers or (given.servers and layout.use_vllm):
        values["vllm_mode"] = "server" if layout.servers else "colocate"
    return values


def changes(layout: Layout, other: Layout) -> str:
    """Describe briefly how `layout` differs from `other`."""
    values = layout.differences(other)
    parts = []
    if values.keys() & {"ranks", "servers"}:
        sampling = f" and {layout.servers} sampling" if layout.servers else ""
        parts.append(f"{layout.ranks} GPU{'s' if layout.ranks > 1 else ''} training{sampling}")
    if flags := {name: value for name, value in values.items() if name in KNOBS}:
        parts.append(as_text(flags))
    return ", ".join(parts)


def variables(layout: Layout, cluster: Cluster) -> dict[str, int]:
    nodes = -(-layout.ranks // cluster.per_node)
    return {"NPROC_PER_NODE": layout.ranks // nodes} | ({"NNODES": nodes} if nodes > 1 else {})


def rollout_command(job: Job, layout: Layout, cluster: Cluster) -> str | None:
    """The `swiftrl rollout` command to run on each sampling node, or None if the layout has no server."""
    if not layout.servers:
        return None
    width, prompt = layout.vllm_tensor_parallel_size, job.lengths.longest.prompt
    values = {"model": job.options.model, WIDTH: width}
    values["vllm_data_parallel_size"] = max(1, min(layout.servers, cluster.per_node) // width)
    values["vllm_max_model_len"] = job.options.vllm_max_model_len or prompt + job.completion_length(prompt)
    values |= {name: value for name in ("rope_scaling", "max_model_len") if (value := getattr(job.options, name))}
    return f"swiftrl rollout {as_text(values)}"


def as_text(values: Mapping[str, object]) -> str:
    texts = {name: str(value).lower() if type(value) is bool else str(value) for name, value in values.items()}
    return shlex.join(word for name, value in texts.items() for word in (f"--{name}", value))
