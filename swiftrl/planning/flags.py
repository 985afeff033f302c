"""A layout as what a user types."""

import shlex
from typing import Any

from swiftrl.planning.hardware import Cluster
from swiftrl.planning.job import Job
from swiftrl.planning.layout import KNOBS, PLAIN, Layout
from swiftrl.planning.search import BATCH, Estimate

WIDTH, SHARE = "vllm_tensor_parallel_size", "vllm_gpu_memory_utilization"


def settings(found: Estimate, given: Layout, cluster: Cluster) -> dict[str, Any]:
    """The flags that make `given` this layout. Those that save memory are there even if they are given already."""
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
    """What sets `layout` apart from `other`, in short."""
    values = layout.differences(other)
    place = ""
    if values.keys() & {"ranks", "servers"}:
        sampling = f" and {layout.servers} sampling" * bool(layout.servers)
        place = f"{layout.ranks} GPU{'s' * (layout.ranks > 1)} training{sampling}"
    flags = as_text({name: value for name, value in values.items() if name in KNOBS})
    return ", ".join(filter(None, [place, flags]))


def variables(layout: Layout, cluster: Cluster) -> dict[str, int]:
    nodes = -(-layout.ranks // cluster.per_node)
    return {"NPROC_PER_NODE": layout.ranks // nodes} | ({"NNODES": nodes} if nodes > 1 else {})


def rollout_command(job: Job, layout: Layout, cluster: Cluster) -> str | None:
    """For each node that samples."""
    if not layout.servers:
        return None
    width, prompt = layout.vllm_tensor_parallel_size, job.lengths.longest.prompt
    values = {"model": job.options.model, WIDTH: width}
    values["vllm_data_parallel_size"] = max(1, min(layout.servers, cluster.per_node) // width)
    values["vllm_max_model_len"] = job.options.vllm_max_model_len or prompt + job.reply(prompt)
    return f"swiftrl rollout {as_text(values)}"


def as_text(values: dict[str, Any]) -> str:
    spelt = {name: str(value).lower() if type(value) is bool else str(value) for name, value in values.items()}
    return shlex.join(word for name, value in spelt.items() for word in (f"--{name}", value))
