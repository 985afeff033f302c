"""The time model: the seconds of a step in each phase, from the work in it and the hardware's rates.

docs/planning.md lists the assumptions, which are the constants here, and how far they are from measured times.
"""

import math
from dataclasses import dataclass

from swiftrl.kernels import tiled_mlp
from swiftrl.planning.hardware import Cluster
from swiftrl.planning.job import Job, as_run, has_tuned_head, is_fully_sharded, zero_of
from swiftrl.planning.layout import Layout
from swiftrl.planning.memory import OFFLOAD_FLAG_OF, Memory, cache_token_bytes
from swiftrl.planning.passes import Pass, mean_pass
from swiftrl.planning.sizes import Sizes
from swiftrl.planning.states import (
    gradient_bytes,
    held,
    kept_whole,
    moment_bytes,
    optimizer_shard,
    trained_count,
    trained_models,
)

EFFICIENCY = 0.6  # the share of the rated FLOPS and memory bandwidth that is reached
CALL = 12e-6  # seconds of Python for each kernel
DRAIN = 5e-3  # seconds that a GPU waits in each micro-batch, while the host packs it and reads its metrics
HOOK = 250e-6  # seconds of Python for each weight that ZeRO-3 gathers or reduces
FSDP_HOOK = 40e-6  # the same under FSDP2, which makes one collective call for a whole layer
WAITING = 0.05  # the share of a pass that is added if ranks wait for each other in every layer
LATENCY = 20e-6  # of a collective inside a node, and five times that across nodes
CPU_LATENCY = 2e-3  # between CPU ranks
HOST_LINK = 12e9  # bytes a second, to or from a GPU
HOST_UPDATE = 0.5e9  # parameters a second that a rank's share of the host's cores updates
ENGINE_STEP = 3e-3  # vLLM's minimum seconds per decoding step
SLEEP = 0.5  # to unmap and map vLLM's memory, or to free the allocator's cache


@dataclass(frozen=True)
class Machine:
    """A cluster's rates for one job and layout, in bytes and operations a second."""

    flops: float
    bandwidth: float
    inside: float  # between a node's devices
    across: float  # between all ranks
    latency: float
    drain: float  # seconds that the device waits in each micro-batch
    cpu: bool
    node: int  # its devices

    @property
    def exchange_latency(self) -> float:
        """Of a collective call on activations, with the copies around it. The next layer must wait for it."""
        return self.latency if self.cpu else LATENCY + 4 * CALL

    def work(self, flops: float, traffic: float, calls: float) -> float:
        """The seconds that this work takes. On a GPU, kernels run while Python queues the next ones."""
        busy = flops / self.flops + traffic / self.bandwidth
        return busy + calls * CALL if self.cpu else max(busy, calls * CALL)


def seconds(job: Job, layout: Layout, cluster: Cluster, memory: Memory) -> dict[str, float]:
    options, machine = job.options, _machine(job, layout, cluster)
    micro_batch, passes = mean_pass(job, layout)
    # What is done once a rollout, or once for each completion, is spread over the steps that use it.
    uses = options.num_iterations if options.has_rewards else 1
    rollouts = options.lmbda if options.spec.has_teacher else job.batch / (job.rollout * uses)
    phases = {}
    if options.has_sampler and layout.use_vllm:
        phases["sync"] = rollouts * _weight_sync(job, layout, machine)
        phases["generation"] = rollouts * _engine(job, layout, machine, memory.cached_tokens)
    elif options.has_sampler:
        phases["generation"] = rollouts * _sampler(job, layout, machine, memory.sampler_rows)
    if scorers := _scorers(job):
        each = sum(_scoring_pass(job, layout, sizes, micro_batch, machine) for sizes in scorers)
        phases["reference"] = passes * each / uses + rollouts * _offloading(job, layout, machine)
    phases["training"] = passes * sum(_trained_pass(job, layout, s, micro_batch, machine) for s in trained_models(job))
    if layout.model_parallel_size > 1 or layout.splits_layers:
        phases["training"] *= 1 + WAITING
    phases["training"] += _reduce(job, layout, machine, passes) + _update(job, layout, machine)
    if options.async_generate and "generation" in phases:
        phases["generation"] = max(0, phases["generation"] - phases["training"] - phases.get("reference", 0))
    return phases


def _machine(job: Job, layout: Layout, cluster: Cluster) -> Machine:
    gpu = cluster.gpu
    spans = layout.ranks > cluster.per_node
    tflops = gpu.tflops if job.itemsize < 4 else gpu.tflops / 2 if job.options.tf32 else gpu.tflops_float32
    across = min(gpu.link, cluster.network) if spans else gpu.link
    latency = CPU_LATENCY if cluster.is_cpu and layout.ranks > 1 else LATENCY * (5 if spans else 1)
    rates = tflops * 1e12 * EFFICIENCY, gpu.bandwidth * 1e9 * EFFICIENCY, gpu.link * 1e9, across * 1e9
    return Machine(*rates, latency, 0 if cluster.is_cpu else DRAIN, cluster.is_cpu, cluster.per_node)


def _scorers(job: Job) -> list[Sizes]:
    """List the model of each forward pass without gradients that a micro-batch needs."""
    options = job.options
    models = [sizes for role, sizes in job.frozen.items() if role != "reference"]
    if options.has_reference and not options.precomputes_reference:
        models.append(job.frozen.get("reference", job.policy))
    moves = options.has_rewards and (job.rollout * options.num_iterations > job.batch or options.kl_in_reward)
    if options.method == "kto":
        models += [job.policy, job.policy]
    elif moves or job.critic:
        models.append(job.policy)
    return [*models, job.critic] if job.critic else models


def _layers(sizes: Sizes, micro_batch: Pass, machine: Machine, backward: bool) -> float:
    stack, tower, patches = sizes.language, sizes.tower, micro_batch.images * sizes.patches
    attention = 2 * micro_batch.pairs * stack.attention
    if not backward:
        flops = micro_batch.tokens * stack.flops + attention + patches * tower.flops
        traffic = micro_batch.tokens * stack.traffic + patches * tower.traffic + sizes.weight_bytes
        return machine.work(flops, traffic, stack.calls + tower.calls * bool(patches))
    patches *= sizes.tower_trains
    flops = micro_batch.tokens * (stack.flops + stack.trained_flops) + 2.5 * attention
    flops += patches * (tower.flops + tower.trained_flops)
    traffic = 1.5 * (micro_batch.tokens * stack.traffic + patches * tower.traffic) + sizes.weight_bytes
    return machine.work(flops, traffic + 3 * sizes.trained_bytes, stack.calls + tower.calls * bool(patches))


def _head(job: Job, sizes: Sizes, micro_batch: Pass, machine: Machine, backward: bool) -> float:
    """The LM head's seconds, with its backward pass if asked. TRL's LM head recomputes the logits there."""
    logits, trains = micro_batch.scored * sizes.vocabulary, backward and sizes.head_trains
    if has_tuned_head(job, sizes, machine.cpu, backward):
        return machine.work(2 * (1 + backward) * logits * sizes.hidden, 4 * logits, 0)
    traffic = (1 + backward) * logits * (60 if machine.cpu else 4)
    return machine.work(2 * (1 + 2 * backward + trains) * logits * sizes.hidden, traffic, 0)


def _scoring_pass(job: Job, layout: Layout, sizes: Sizes, micro_batch: Pass, machine: Machine) -> float:
    layers = _layers(as_run(job, layout, sizes), micro_batch, machine, backward=False)
    head = _head(job, sizes, micro_batch, machine, backward=False)
    exchanges = _exchanges(job, layout, sizes, micro_batch, machine, backward=False)
    return machine.drain + layers + head + exchanges + _gather(job, layout, sizes, machine)


def _trained_pass(job: Job, layout: Layout, sizes: Sizes, micro_batch: Pass, machine: Machine) -> float:
    forward, backward = (_layers(as_run(job, layout, sizes), micro_batch, machine, back) for back in (False, True))
    gathers = _gather(job, layout, sizes, machine) + _gather(job, layout, sizes, machine, again=True)
    head = _head(job, sizes, micro_batch, machine, backward=True)
    if layout.gradient_checkpointing and layout.sequence_parallel_size > 1 and micro_batch.tokens > tiled_mlp.TOKENS:
        tiles = 6 * micro_batch.tokens * sizes.layers * sizes.hidden * sizes.mlp_width / layout.deepspeed_autotp_size
        backward += machine.work(tiles, 0, 0)  # each tile of an MLP runs a third time
    forward += _exchanges(job, layout, sizes, micro_batch, machine, backward=False)
    backward += _exchanges(job, layout, sizes, micro_batch, machine, backward=True)
    return machine.drain + forward * (1 + layout.gradient_checkpointing) + backward + head + gathers


def _exchanges(job: Job, layout: Layout, sizes: Sizes, micro_batch: Pass, machine: Machine, backward: bool) -> float:
    """The seconds in which the ranks of a pass exchange activations, or their gradients."""
    sequence, tensor, expert = layout.sequence_parallel_size, layout.deepspeed_autotp_size, layout.expert_parallel_size
    stack, states = sizes.language, sizes.layers * sizes.hidden
    recurrent = 12 * sizes.hidden * max(0, sizes.layers - stack.attention_layers)
    sums = 5 if backward else 2  # AutoTP sums the gradient of each of a layer's five column-parallel inputs

    def seconds_among(ranks: int, spread: int, elements: float, calls: float) -> float:
        """`elements` is for each token. The ranks are among `spread` consecutive ones."""
        speed = machine.inside if spread <= machine.node else machine.across
        travel = micro_batch.tokens * elements * job.itemsize * (1 - 1 / ranks) / speed
        return travel + calls * sizes.layers * machine.exchange_latency * (ranks > 1)

    return (
        seconds_among(
            sequence, sequence * tensor, (stack.attention + stack.keys + stack.values + recurrent) / tensor, 4
        )
        + seconds_among(tensor, tensor, 2 * sums * states, sums)
        + seconds_among(expert, expert, 2 * sizes.experts_a_token * states, 3)
    )


def _gather(job: Job, layout: Layout, sizes: Sizes, machine: Machine, again: bool = False) -> float:
    """The seconds to all-gather a model under ZeRO-3 or FSDP2. With hpZ, the backward pass gathers within the node."""
    if not (zero := zero_of(job, layout.sharding)) or zero.stage < 3:
        return 0
    whole = max(0, sizes.parameters - kept_whole(job, layout) * again) * job.itemsize
    near = again and (layout.zero_hpz_partition_size or 1) > 1
    fetched = whole / layout.ranks / HOST_LINK if zero.offloads_weights and not near else 0
    travel = whole * (1 - 1 / layout.ranks) / (machine.inside if near else machine.across)
    if layout.fsdp:  # it copies into a buffer and out of it
        return (
            fetched
            + travel
            + 2 * whole / machine.bandwidth
            + sizes.tensors * FSDP_HOOK
            + sizes.layers * machine.latency
        )
    return fetched + travel + whole / machine.bandwidth + sizes.tensors * (HOOK + machine.latency)


def _join_layers(job: Job, layout: Layout, machine: Machine) -> float:
    """The seconds to gather the weights that tensor or expert parallelism has split."""
    return (job.policy.parameters - as_run(job, layout, job.policy).parameters) * job.itemsize / machine.inside


def _reduce(job: Job, layout: Layout, machine: Machine, passes: float) -> float:
    zero, whole = zero_of(job, layout.sharding), gradient_bytes(job, layout)
    once = whole * (1 - layout.deepspeed_autotp_size / layout.ranks) / machine.across
    if not zero:
        return 2 * once
    hooks = whole / machine.bandwidth + job.policy.tensors * HOOK / 4
    if layout.fsdp:  # in float32
        to_host = optimizer_shard(job, layout) * 4 / HOST_LINK * (zero.offloads_optimizer and not machine.cpu)
        return passes * ((once + 2 * whole / machine.bandwidth) * 4 / job.itemsize + to_host)
    if zero.stage == 3:
        return passes * (once + hooks)
    hooks += machine.cpu * 5 * zero.bucket * job.itemsize / machine.bandwidth  # a CPU maps the bucket anew each time
    return (2 * once + hooks) * (passes if zero.stage == 2 else 1) + once * bool(zero.stage)


def _update(job: Job, layout: Layout, machine: Machine) -> float:
    zero, count = zero_of(job, layout.sharding), trained_count(job)
    if not zero:
        return 9 * gradient_bytes(job, layout) / machine.bandwidth
    shard = optimizer_shard(job, layout) if zero.stage else count
    if zero.offloads_optimizer and not machine.cpu:
        return shard * (1 / HOST_UPDATE + 2 * job.itemsize / HOST_LINK) + 50 * CALL
    return 56 * shard / machine.bandwidth


def _offloading(job: Job, layout: Layout, machine: Machine) -> float:
    offloaded = [sizes for role, sizes in job.frozen.items() if getattr(layout, OFFLOAD_FLAG_OF[role.split()[0]])]
    return sum(SLEEP / 5 + 2 * held(job, layout, sizes, machine.cpu)[0] / HOST_LINK for sizes in offloaded)


def _prefill(job: Job, machine: Machine, rows: float) -> float:
    prompts, prompt = math.ceil(rows / job.group), job.mean_prompt
    images = prompts * job.lengths.longest.images
    return _layers(job.policy, Pass(prompts * prompt, 0, 0, prompts * prompt**2 / 2, images), machine, backward=False)


def _token(job: Job, machine: Machine, rows: float, width: int, calls: float, traffic: float = 0) -> float:
    """The seconds to decode one token for each row, on one of `width` devices."""
    policy, prompt = job.policy, job.mean_prompt
    flops = rows * (policy.language.flops + 2 * policy.vocabulary * policy.hidden)
    # A mixture of experts reads only those that its rows are routed to.
    weights = min(policy.parameters, flops / 2) * job.itemsize
    cached = (math.ceil(rows / job.group) * prompt + rows * job.completion_length(prompt) / 2) * cache_token_bytes(
        job, width
    )
    cached += 2 * rows * policy.language.recurrent_state / width  # it is read and written
    return machine.work(flops / width, weights / width + cached + traffic + 24 * rows * policy.vocabulary, calls)


def _sampler(job: Job, layout: Layout, machine: Machine, at_once: int | None) -> float:
    policy, completions = job.policy, job.rollout / job.loading_ranks(layout)
    rows = min(completions, at_once or completions)
    gather = _gather(job, layout, policy, machine)
    lockstep = bool(gather) and not layout.ds3_gather_for_generation
    gather += _join_layers(job, layout, machine)
    merges = layout.sampler_merge_weights and not lockstep
    # Merging leaves a layer fewer kernels, and attending to a shared prompt adds some.
    calls = (min(policy.language.calls, 20 * policy.layers) if merges else policy.language.calls) + 15 * policy.layers
    # Each layer writes its results and its float32 attention scores, and reads them again.
    keys = job.mean_prompt + job.completion_length(job.mean_prompt) / 2
    scores = 20 * policy.language.attention_layers * policy.heads * keys
    traffic = rows * (scores + policy.language.traffic * (0.5 if merges and policy.adapted else 1))
    token = _token(job, machine, rows, 1, calls, traffic) * (2 if machine.cpu and not merges else 1) + gather * lockstep
    merging = 14 * (policy.linear if machine.cpu else policy.adapted) / machine.bandwidth * merges
    steps = completions / rows * job.completion_length(job.mean_prompt)
    return gather + merging + _prefill(job, machine, completions) + steps * token


def _engine(job: Job, layout: Layout, machine: Machine, cached_tokens: float) -> float:
    """The seconds that vLLM takes for a rollout. Rows that do not fit in the KV cache wait for the others."""
    policy, width, completion = job.policy, layout.vllm_tensor_parallel_size, job.completion_length(job.mean_prompt)
    rows = max(1, job.rollout * width / (layout.servers or layout.ranks))
    at_once = min(rows, max(1, cached_tokens / (job.mean_prompt / job.group + completion)))
    calls = policy.language.calls / 2 if job.options.vllm_enforce_eager or machine.cpu else ENGINE_STEP / CALL
    talk = 2 * policy.layers * (width > 1) * (LATENCY + 2 * at_once * policy.hidden * job.itemsize / machine.inside)
    prefill = _prefill(job, machine, rows) / width
    prefill += talk / at_once * rows * job.mean_prompt / job.group * (width > 1)
    return prefill + rows / at_once * completion * (_token(job, machine, at_once, width, calls) + talk)


def _weight_sync(job: Job, layout: Layout, machine: Machine) -> float:
    """The seconds to send vLLM the weights, to put it to sleep, and to offload the trainer."""
    policy, options, zero = job.policy, job.options, zero_of(job, layout.sharding)
    changed = policy.trained + policy.adapted * (not options.vllm_enable_lora)
    sent = (policy.parameters if layout.colocated and layout.sleep_level == 2 else changed) * job.itemsize
    total = machine.work(0, 3 * sent + 14 * (changed - policy.trained), 10 * policy.tensors)
    total += sent / machine.across * bool(layout.servers)
    total += _join_layers(job, layout, machine) * sent / (policy.parameters * job.itemsize)
    if is_fully_sharded(job, layout):
        batches = layout.move_model_batches or policy.layers
        total += _gather(job, layout, policy, machine) * sent / (policy.parameters * job.itemsize) + batches * 4 * HOOK
    if not layout.colocated or machine.cpu:
        return total
    moves: list[float] = []  # the bytes of each transfer to the host and back
    if layout.sleep_level:
        engine = policy.parameters * job.itemsize / layout.vllm_tensor_parallel_size
        moves.append(engine if layout.sleep_level == 1 else 0)
    if layout.offload_model:
        moves.append(sum(held(job, layout, s, machine.cpu)[0] for s in (*trained_models(job), *job.frozen.values())))
    if layout.offload_optimizer:
        shards = layout.ranks if zero and zero.stage else 1
        state = trained_count(job) * (moment_bytes(options, 4) + 4 * bool(zero)) / shards
        moves.append(0 if zero and zero.offloads_optimizer else state)
    return total + sum(SLEEP + 2 * size / HOST_LINK for size in moves)
