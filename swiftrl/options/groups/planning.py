"""Flags about planning a run."""

from swiftrl.options.flag import flag, flag_group


@flag_group
class AutoFlags:
    """Planning"""

    auto_parallel: bool = flag(False, "Set the layout's flags that are not given to the fastest values that fit.")


@flag_group
class PlanFlags:
    """The hardware to plan for"""

    gpus: str | None = flag(None, "A node's GPUs, such as 8xV100-16GB, 4xA100-pcie or 2x48GB. Default: this machine's.")
    nodes: int | None = flag(None, "Number of nodes. Default: NNODES, or 1.", least=1, most=4096)
    gpu_tflops: float | None = flag(None, "A GPU's dense half-precision TFLOPS, in place of the table's.", above=0)
    gpu_bandwidth: float | None = flag(None, "A GPU's memory bandwidth in GB/s.", above=0)
    link_bandwidth: float | None = flag(None, "GB/s that a collective reaches inside a node.", above=0)
    network_bandwidth: float | None = flag(None, "The same across nodes. Default: 25.", above=0)
    host_memory: float | None = flag(
        None, "A node's RAM in GiB. Default: twice its GPU memory, and at least 64 per GPU.", above=0
    )
    json: bool = flag(False, "Print the plan as one JSON object.")
