"""The memory model: the bytes on one device in each phase of a step. docs/planning.md has its assumptions."""

import math
from dataclasses import dataclass, replace

from swiftrl.planning.activations import ByteCounts, engine_tower_bytes, sampling_parts, scoring_parts, training_moments
from swiftrl.planning.hardware import GIB, Cluster
from swiftrl.planning.job import Job, holds_part
from swiftrl.planning.layout import Layout
from swiftrl.planning.passes import largest_pass
from swiftrl.planning.rank_share import share_of
from swiftrl.planning.states import gathered, held, trained_states, update_bytes
from swiftrl.rollout.vllm.settings import BATCHED_TOKENS

MARGIN = 0.1  # of a device, for the allocator's waste and for what the model misses
RUNTIME = 1 * GIB  # CUDA's context and NCCL's buffers, or on a CPU the libraries
PROCESS = 3 * GIB  # of the host's memory, for each rank on a GPU
GRAPHS = GIB // 2  # vLLM's CUDA graphs
AMPLE_CACHE = 2 * GIB  # the least KV cache if there is room: vLLM fails to start if its needs were underestimated
FEWEST_ROWS = 4  # that the built-in sampler decodes at once, unless a flag says fewer
MAX_SHARE = 0.9
SHARE_STEP = 0.001  # a share is rounded down to this
OFFLOAD_FLAG_OF = {
    "reference": "offload_ref_model",
    "teacher": "offload_teacher_model",
    "reward": "offload_reward_model",
}


@dataclass(frozen=True)
class Memory:
    phases: dict[str, ByteCounts]
    host: float  # bytes of RAM per node
    share: float | None  # vLLM's share of a device's memory
    cached_tokens: float  # the capacity of vLLM's KV cache
    obstacle: str | None  # why it does not fit
    fits_device: bool  # true even if the host's RAM is too small
    sampler_rows: int | None = None  # the completions that the built-in sampler decodes at once, if not all

    @property
    def fullest(self) -> str:
        return max(self.phases, key=lambda phase: sum(self.phases[phase].values()))

    @property
    def peak(self) -> float:
        return sum(self.phases[self.fullest].values())


def usable(cluster: Cluster) -> float:
    return (1 - MARGIN) * cluster.free


def memory(job: Job, layout: Layout, cluster: Cluster) -> Memory:
    phases, host = _trainer(job, layout, cluster)
    rows = _add_sampler(job, layout, cluster, phases) if job.options.has_sampler and not layout.use_vllm else None
    share, tokens, obstacle = None, 0.0, None
    if layout.use_vllm and job.options.has_sampler:
        share, tokens, obstacle = _add_engine(job, layout, cluster, phases)
        if layout.colocated and layout.sleep_level == 1:
            host += job.policy.parameters * job.itemsize / layout.vllm_tensor_parallel_size
    totals = {phase: sum(parts.values()) for phase, parts in phases.items()}
    fullest = max(totals, key=totals.__getitem__)
    is_sharded = holds_part(job, layout)
    saving = job.policy.parameters * job.itemsize * is_sharded  # gathered on rank 0 to save
    ranks = min(layout.ranks, cluster.per_node)
    host = ranks * (totals[fullest] if cluster.is_cpu else host + PROCESS) + saving
    if layout.fsdp or layout.splits_layers:
        # Each rank loads a whole model. The ranks share the pages of its files, but each fuses the experts for itself.
        fused = (job.policy.in_experts + getattr(job.frozen.get("reference"), "in_experts", 0)) * job.itemsize
        host = max(host, ranks * (fused + PROCESS * (not cluster.is_cpu)))
    if totals[fullest] > usable(cluster) + 1:
        obstacle = f"{fullest} needs {totals[fullest] / GIB:,.1f} GiB"
    fits_device = not obstacle
    if fits_device and host > cluster.host_gib * GIB:
        obstacle = f"the host needs {host / GIB:,.0f} GiB"
    return Memory(phases, host, share, tokens, obstacle, fits_device, rows)


def _trainer(job: Job, layout: Layout, cluster: Cluster) -> tuple[dict[str, ByteCounts], float]:
    """The phases without the engine that samples, and the bytes that a rank keeps on the host."""
    options, cpu = job.options, cluster.is_cpu
    micro_batch = largest_pass(job, layout)
    always, host = trained_states(job, layout, cpu)
    always["runtime"] = RUNTIME
    on_device: ByteCounts = {}
    for role, sizes in job.frozen.items():
        on_device[role], away = held(job, _layout_of(role, job, layout), sizes, cpu)
        is_offloaded = getattr(layout, OFFLOAD_FLAG_OF[role.split()[0]]) and not cpu
        always[role] = 0 if is_offloaded else on_device[role]
        host += away + (on_device[role] if is_offloaded else 0)
    if options.precomputes_reference and "reference" in always:
        always["reference"] = 0

    phases: dict[str, ByteCounts] = {}
    if options.has_sampler and layout.use_vllm:
        can_offload = layout.colocated and not cpu
        offloaded = ["optimizer", "gradients"] if can_offload and layout.offload_optimizer else []
        phases["sync"] = _joined(always | dict.fromkeys(offloaded, 0), _sync_parts(job, layout))
        if can_offload and layout.offload_model:
            offloaded += ["weights", "reference", "critic", "teacher"]
        phases["generation"] = {name: size for name, size in always.items() if name not in offloaded}
        if layout.colocated:  # vLLM's vision tower allocates these outside its share
            phases["generation"]["activations"] = engine_tower_bytes(job)
        host += sum(always.get(name, 0) for name in offloaded)
    elif options.has_sampler:
        phases["generation"] = always

    scorers = job.frozen | ({"reference": job.policy} if options.has_reference and "reference" not in on_device else {})
    scorings = [
        _joined(
            always | {name: size for name, size in on_device.items() if name.split()[0] == role.split()[0]},
            scoring_parts(job, share_of(sizes, _layout_of(role, job, layout)), micro_batch, role, cpu),
            {"gathered": gathered(job, _layout_of(role, job, layout), sizes, trains=False)},
        )
        for role, sizes in scorers.items()
    ]
    if scorings:
        phases["reference"] = _largest(scorings)
    moments = [*training_moments(job, layout, micro_batch, cpu), update_bytes(job, layout, cpu)]
    phases["training"] = _joined(always, _largest(moments))
    return phases, host


def _add_sampler(job: Job, layout: Layout, cluster: Cluster, phases: dict[str, ByteCounts]) -> int | None:
    """Add the built-in sampler to `phases`. Return how many completions it decodes at once, or None for all."""
    completions, flag = job.rollout // job.loading_ranks(layout), job.options.sampler_max_num_seqs

    def generation(rows: int) -> ByteCounts:
        return _joined(phases["generation"], sampling_parts(job, layout, cluster.is_cpu, rows))

    def fits(rows: int) -> bool:
        return sum(generation(rows).values()) <= usable(cluster)

    rows = min(completions, flag or completions)
    if not flag and not fits(rows) and fits(FEWEST_ROWS):  # if not even those fit, the rows are not the cause
        while not fits(rows):
            rows = max(FEWEST_ROWS, rows * 3 // 4)
    phases["generation"] = generation(rows)
    return flag or (rows if rows < completions else None)


def _sync_parts(job: Job, layout: Layout) -> ByteCounts:
    policy = job.policy
    layers = math.ceil(policy.layers / (layout.move_model_batches or policy.layers))
    whole = max(layers * policy.largest_layer, policy.vocabulary * policy.hidden) * job.itemsize
    merging = policy.largest_layer * (job.itemsize + 4) if policy.adapted else 0
    return {"gathered": (whole if holds_part(job, layout) else 0) + merging}


def _add_engine(
    job: Job, layout: Layout, cluster: Cluster, phases: dict[str, ByteCounts]
) -> tuple[float, float, str | None]:
    """Add vLLM to `phases`. Return its share of a device, its KV cache's tokens, and why it does not fit, if so."""
    policy, width, total = job.policy, layout.vllm_tensor_parallel_size, cluster.gpu.gib * GIB
    token = cache_token_bytes(job, width)
    rows = job.rollout * width / (layout.servers or layout.ranks)
    prompt = job.lengths.longest.prompt
    weights = policy.parameters * job.itemsize / width
    work = GRAPHS + BATCHED_TOKENS * policy.language.scoring_peak / width + 12 * min(rows, 1024) * policy.vocabulary
    least = token * ((job.options.engine and job.options.vllm_max_model_len) or prompt + job.completion_length(prompt))
    state = policy.language.recurrent_state / width
    least += state
    tokens = math.ceil(rows / job.group) * prompt + rows * job.completion_length(prompt)
    wanted = max(AMPLE_CACHE, 2 * least, token * tokens + rows * state)

    if layout.servers:
        phases["server"] = {"runtime": RUNTIME}
    sleeps = layout.sleep_level and not cluster.is_cpu
    shared = ["server"] if layout.servers else ["generation"] if sleeps else list(phases)
    room = min(MAX_SHARE * total, usable(cluster) - max(sum(phases[phase].values()) for phase in shared))
    cache = max(1.2 * least + SHARE_STEP * total, min(wanted, room - weights - work))
    if cluster.is_cpu:
        work, cache = 0, GIB
    elif layout.vllm_gpu_memory_utilization and not layout.servers:
        cache = layout.vllm_gpu_memory_utilization * total - weights - work
    for phase in shared:
        phases[phase] |= {"vLLM": weights + work, "KV cache": max(0, cache)}
    if sleeps and not layout.servers:
        for phase in phases.keys() - {"generation"}:
            phases[phase]["vLLM"] = GRAPHS + weights * (phase == "sync")
    obstacle = "vLLM's share leaves no room for one row's cache" if cache < least else None
    share = round((weights + work + cache + 1) / total // SHARE_STEP * SHARE_STEP, 3)
    return share, cache / (token + rows * state / tokens or 1), obstacle


def cache_token_bytes(job: Job, width: int) -> float:
    """KV cache bytes per token on each of `width` GPUs. KV heads are replicated if there are fewer than GPUs."""
    stack = job.policy.language
    return (stack.keys + stack.values) * job.itemsize / min(width, job.policy.key_heads)


def _layout_of(role: str, job: Job, layout: Layout) -> Layout:
    if role.startswith("reward") and (layout.fsdp or layout.splits_layers):  # only ZeRO-3 shards a reward model
        return replace(layout, fsdp=None, deepspeed_autotp_size=1, expert_parallel_size=1)
    own = job.options.teacher_deepspeed if role == "teacher" else None
    return replace(layout, deepspeed=own) if own else layout


def _joined(*groups: ByteCounts) -> ByteCounts:
    joined: ByteCounts = {}
    for parts in groups:
        for name, size in parts.items():
            joined[name] = joined.get(name, 0) + size
    return joined


def _largest(moments: list[ByteCounts]) -> ByteCounts:
    return max(moments, key=lambda parts: sum(parts.values()))
