"""The bytes of weights, gradients and optimizer state on one rank, with and without sharding."""

from swiftrl.options.options import Options
from swiftrl.planning.job import Job, is_fully_sharded, zero_of
from swiftrl.planning.layout import Layout
from swiftrl.planning.rank_share import share_of
from swiftrl.planning.sizes import Sizes
from swiftrl.train.half_precision import BUCKET

ByteCounts = dict[str, float]  # bytes by component, such as weights or activations


def trained_models(job: Job) -> list[Sizes]:
    return [job.policy, job.critic] if job.critic else [job.policy]


def trained_count(job: Job) -> int:
    return job.policy.trained + (job.critic.trained if job.critic else 0)


def optimizer_shard(job: Job, layout: Layout) -> float:
    """The parameters whose optimizer state one rank holds, if that is sharded."""
    if (ranks := layout.deepspeed_autotp_size) > 1:  # each of these ranks updates the weights that are not split
        return share_of(job.policy, layout).trained * ranks / layout.ranks
    return trained_count(job) / layout.ranks


def gradient_bytes(job: Job, layout: Layout) -> int:
    """The bytes of a rank's gradients before ZeRO or FSDP2 shards them. Both compute them in one dtype."""
    models = [share_of(sizes, layout) for sizes in trained_models(job)]
    return sum(sizes.trained * job.itemsize if layout.sharding else sizes.trained_bytes for sizes in models)


def held(job: Job, layout: Layout, sizes: Sizes, cpu: bool) -> tuple[float, float]:
    """The bytes of a model's weights that one rank keeps on the device, and on the host."""
    if not (zero := zero_of(job, layout.sharding)):
        return sizes.weight_bytes, 0
    if job.options.quant_method:
        return sizes.weight_bytes - sizes.trained_bytes + sizes.trained * job.itemsize, 0
    whole = share_of(sizes, layout).parameters * job.itemsize
    if zero.stage < 3:
        return whole, 0
    if layout.fsdp:  # the shards that train are in float32, and there is no other copy of them
        whole += sizes.trained * (4 - job.itemsize)
    second = whole / group if (group := layout.zero_hpz_partition_size or 1) > 1 else 0
    return (second, whole / layout.ranks) if zero.offloads_weights and not cpu else (second + whole / layout.ranks, 0)


def kept_whole(job: Job, layout: Layout) -> int:
    """The parameters that ZeRO-3 keeps from a forward pass for the backward pass.

    It keeps none unless each pass runs the modules in the order of the one before. Sampling on shards breaks that
    order, and so does a reference that is the policy without its adapters, if it scores beside each training pass.
    """
    options, zero = job.options, zero_of(job, layout.sharding)
    on_shards = options.has_sampler and not (layout.ds3_gather_for_generation or layout.use_vllm)
    beside = options.has_reference and not options.has_rewards and not options.precomputes_reference
    return zero.kept if zero and not on_shards and not (beside and "reference" not in job.frozen) else 0


def gathered(job: Job, layout: Layout, sizes: Sizes, trains: bool) -> float:
    """The bytes that are gathered at once. Under ZeRO-3: the LM head, and two layers or those that it keeps."""
    if not is_fully_sharded(job, layout):
        return 0
    if layout.fsdp:
        # All that is outside the layers stays gathered for a whole pass. Gathering goes through a buffer of that size.
        outside = sizes.parameters - sizes.in_layers
        return (outside + max(3 * sizes.largest_layer, outside * (not trains))) * job.itemsize
    whole = max(sizes.vocabulary, 1) * sizes.hidden + max(2 * sizes.largest_layer, kept_whole(job, layout) * trains)
    return min(sizes.parameters, whole) * job.itemsize


def moment_bytes(options: Options, itemsize: float) -> float:
    """The bytes of optimizer state for one parameter of `itemsize` bytes."""
    name = options.optim
    moments = 1 if any(kind in name for kind in ("lion", "rmsprop", "adagrad")) else 2
    if name in ("sgd", "adafactor"):
        moments = 0
    moments += "ademamix" in name
    return moments * (1 if "8bit" in name or "bnb" in name else 0.5 if "4bit" in name else itemsize)


def trained_states(job: Job, layout: Layout, cpu: bool) -> tuple[ByteCounts, float]:
    """The bytes that persist between steps: on the device by part, and on the host in total."""
    zero, count, gradients = zero_of(job, layout.sharding), trained_count(job), gradient_bytes(job, layout)
    weights, host = held(job, layout, job.policy, cpu)
    parts = {"weights": weights}
    if job.options.adapters and job.options.has_reference and "reference" not in job.frozen:
        parts["reference"] = job.policy.trained_bytes
    if job.critic:
        own = job.critic.trained / job.critic.parameters if job.critic_shares_base else 1
        here, away = held(job, layout, job.critic, cpu)
        apart = job.critic.trained_bytes + job.critic.hidden * job.itemsize  # PEFT keeps the head as it was, too
        parts["critic"] = here * own if zero or own == 1 else apart
        host += away * own
    if not zero:
        parts["gradients"] = gradients if layout.ranks > 1 else 0  # DDP's buckets
        parts["optimizer"] = round(count * moment_bytes(job.options, gradients / count))
        return parts, host
    shard = optimizer_shard(job, layout) if zero.stage else count
    if layout.fsdp:
        moments = shard * moment_bytes(job.options, 4)
        if zero.offloads_optimizer and not cpu:
            return parts, host + moments + 4 * shard  # and the gradients
        return parts | {"optimizer": moments}, host
    master = 4 if job.itemsize < 4 or zero.stage in (1, 2) or zero.offloads_optimizer else 0
    optimizer = shard * (master + moment_bytes(job.options, 4))
    partition = shard * job.itemsize if zero.stage == 3 else 0
    if zero.offloads_optimizer and zero.stage:
        optimizer += 4 * shard  # it keeps float32 gradients too
        if not cpu:
            return parts, host + optimizer + partition
    parts["gradients"] = partition + zero.bucket * job.itemsize if zero.stage == 3 else 0
    parts["optimizer"] = optimizer
    return parts, host


def passing_gradients(job: Job, layout: Layout, passes: float) -> tuple[float, float]:
    """The bytes of temporary gradients at the start and at the end of a step's last backward pass."""
    zero, whole = zero_of(job, layout.sharding), gradient_bytes(job, layout)
    if not zero or not zero.stage:
        return whole * (passes > 1), whole
    if layout.fsdp:  # a unit's gradients are whole until they are reduced, through a float32 buffer
        policy = job.policy
        outside = (policy.parameters - policy.in_layers) * policy.head_trains
        unit = max(outside, policy.largest_layer * policy.trained / policy.parameters)
        shards = 0 if zero.offloads_optimizer else 4 * optimizer_shard(job, layout)
        return shards * (passes > 1), shards + unit * (job.itemsize + 4 + 4 / layout.ranks * (passes > 1))
    if zero.stage == 3:
        return 0, 0
    bucket = zero.bucket * job.itemsize
    shard = 0 if zero.offloads_optimizer else optimizer_shard(job, layout) * job.itemsize
    if zero.stage == 1:
        return whole * (passes > 1), whole + bucket
    return bucket + shard * (passes > 1), bucket + shard * (1 + (passes > 1))


def update_bytes(job: Job, layout: Layout, cpu: bool) -> ByteCounts:
    """The extra bytes that the optimizer step needs."""
    zero, whole, count = zero_of(job, layout.sharding), gradient_bytes(job, layout), trained_count(job)
    if not zero and (widened := _widened_bytes(job, whole, cpu)):
        return {"gradients": widened}
    if not zero:
        return {"gradients": whole * (1 if "fused" in job.options.optim or cpu else 2)}
    if not zero.stage:
        return {"gradients": 2 * whole + 4 * count * (job.itemsize < 4)}
    if zero.offloads_optimizer and not cpu:
        return {}
    shard = optimizer_shard(job, layout)
    if layout.fsdp:
        return {"gradients": 4 * shard}
    if zero.stage == 3:
        return {"gradients": min(shard, zero.group) * (4 + job.itemsize * (job.itemsize < 4))}
    return {"gradients": shard * (4 + job.itemsize + job.itemsize * (job.itemsize < 4))}


def _widened_bytes(job: Job, gradients: int, cpu: bool) -> float:
    """The peak of an optimizer step that upcasts bfloat16 weights a bucket at a time. 0 if no such weights train."""
    count, largest = max(sizes.trained_bfloat16 for sizes in trained_models(job))
    # For each parameter: a float32 weight and gradient, what widening adds to the moments, and the rounding's bits.
    each = 8 + moment_bytes(job.options, 4) - moment_bytes(job.options, 2) + 2
    not_reused = gradients if cpu else 0  # the host's allocator does not join freed gradients into one large block
    return count and max(gradients + each * min(count, BUCKET), not_reused + each * largest)
