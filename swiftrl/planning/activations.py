"""The bytes that a micro-batch needs beyond weights and optimizer: activations, logits and the KV cache."""

import math

from trl.kernels.chunked_divergence import TOKEN_CHUNK_SIZE, VOCAB_CHUNK_SIZE

from swiftrl.kernels import tiled_mlp
from swiftrl.kernels.head import TOKENS, WORDS
from swiftrl.planning.job import Job, as_run, has_tuned_head, holds_part, is_fully_sharded, zero_of
from swiftrl.planning.layout import Layout
from swiftrl.planning.passes import Pass, largest_pass, mean_pass, step_tokens
from swiftrl.planning.sizes import Sizes
from swiftrl.planning.states import ByteCounts, gathered, passing_gradients, trained_models
from swiftrl.rewards.reward_models import BATCH_TOKENS
from swiftrl.rollout.kv_cache import FIRST_CAPACITY
from swiftrl.rollout.shared_decoder import PREFILL_TOKENS
from swiftrl.rollout.vllm.settings import BATCHED_TOKENS

# float32 copies of a logits tile that TRL's LM head holds on a CPU, where it has no in-place kernel.
TILES_FORWARD, TILES_BACKWARD, TILES_DIVERGENCE = 4.25, 7.25, 9
MLP_SHARE = 0.7  # assumed: the most of a layer's peak that is its MLP's, so that attention's part remains
WIDE_AT_PEAK = 7  # tensors as wide as an MLP, at the peak of its backward pass
SCORE_BYTES = 12  # per query, key and head, where attention scores are materialised


def scoring_parts(job: Job, sizes: Sizes, micro_batch: Pass, role: str, cpu: bool) -> ByteCounts:
    """The bytes that a forward pass without gradients needs."""
    if role.startswith("reward"):
        prompt = job.lengths.longest.prompt
        row = prompt + job.completion_length(prompt)
        return {"activations": max(row, min(BATCH_TOKENS, row * job.rollout)) * sizes.language.scoring_peak}
    language = micro_batch.tokens * sizes.language.scoring_peak + _scores(job, sizes, micro_batch)
    layers = max(language, _tower_peak(sizes, micro_batch))
    logits = _logits(job, sizes, micro_batch, cpu, TILES_FORWARD, backward=False) if role == "reference" else 0
    if logits > layers:
        return {"logits": logits, "activations": _last_states(job, sizes, micro_batch)}
    return {"activations": layers}


def training_moments(job: Job, layout: Layout, micro_batch: Pass, cpu: bool) -> list[ByteCounts]:
    """The points at which training may peak: the LM head, the last layer, the end of backward, the vision tower."""
    policy, checkpointing = job.policy, layout.gradient_checkpointing
    models = [as_run(job, layout, sizes) for sizes in trained_models(job)]
    kept = sum(_kept(job, sizes, micro_batch, checkpointing) for sizes in models)
    kept += kept_prefix_bytes(job, micro_batch) / layout.deepspeed_autotp_size
    kept += 0 if layout.sharding else sum(sizes.casts for sizes in models)
    layer = max(_layer_peak(job, sizes, micro_batch, checkpointing) for sizes in models)
    layer += _widened_key_gradients(job, micro_batch, cpu) / layout.deepspeed_autotp_size
    if layout.sequence_parallel_size > 1:
        # Attention's output is kept twice: by heads for its own backward pass, and by tokens for the next layer's.
        outputs = micro_batch.tokens * models[0].language.attention / 2 * job.itemsize
        kept += 0 if checkpointing else outputs
        layer += outputs / policy.layers - checkpointing * _saved_by_tiles(job, models[0], micro_batch)
    passes = mean_pass(job, layout)[1]
    first, last = passing_gradients(job, layout, passes)
    distinct = models[:1] if job.critic_shares_base else models
    whole = sum(gathered(job, layout, sizes, trains=True) for sizes in distinct)
    head = policy.vocabulary * policy.hidden * policy.head_trains  # TRL sums its gradient in float32
    # The embedding's gradient is held in full until it is added to a tied head's, an earlier one or a ZeRO shard.
    zero = zero_of(job, layout.sharding)
    unsummed = policy.tied + (passes > 1 or bool(zero and zero.stage > 1))
    tiles = TILES_DIVERGENCE if job.options.spec.has_teacher else TILES_BACKWARD
    logits = _logits(job, policy, micro_batch, cpu, tiles, backward=True) + 4 * micro_batch.scored * policy.hidden
    at_end = gathered(job, layout, policy, trains=False)
    if layout.fsdp and policy.head_trains:  # it has freed the weights by the time that it reduces their gradients
        unsummed = at_end = 0
    return [
        {"activations": kept + _last_states(job, policy, micro_batch), "logits": logits, "gradients": first + 4 * head,
         "gathered": whole},
        {"activations": kept + layer, "gradients": first + head * job.itemsize, "gathered": whole},
        {"gradients": last + unsummed * head * job.itemsize, "gathered": at_end},
        {"activations": _tower_peak(policy, micro_batch) + kept * policy.tower_trains, "gradients": first},
    ]  # fmt: skip


def _saved_by_tiles(job: Job, sizes: Sizes, micro_batch: Pass) -> float:
    """The bytes of an MLP's wide activations that do not exist, since it takes a tile at a time."""
    wide = min(WIDE_AT_PEAK * sizes.mlp_width * job.itemsize, MLP_SHARE * sizes.language.training_peak)
    return max(0, micro_batch.tokens - tiled_mlp.TOKENS) * wide * job.options.tuned_layers


def kept_prefix_bytes(job: Job, micro_batch: Pass) -> float:
    """The keys and values of a prefix that several micro-batches share, their gradients, and DPO's reference's."""
    copies = 3 if job.options.method == "dpo" else 2
    token = sum(sizes.language.keys + sizes.language.values for sizes in trained_models(job)) * job.itemsize
    return copies * micro_batch.kept_prefix * token


def activation_bytes(job: Job, layout: Layout, cpu: bool) -> float:
    """The bytes of activations and logits for a micro-batch that fills its token budget."""
    micro_batch = largest_pass(job, layout)
    moments = training_moments(job, layout, micro_batch, cpu)
    size = max(moment.get("activations", 0) + moment.get("logits", 0) for moment in moments)
    budget = min(layout.max_tokens_per_micro_batch or 0, step_tokens(job, job.batch // layout.data_parallel_size))
    return size * max(1, budget / layout.sequence_parallel_size / micro_batch.tokens)


def sampling_parts(job: Job, layout: Layout, cpu: bool, rows: int) -> ByteCounts:
    """`rows` decode at once. When others take the place of those that finish, each may have a prompt of its own."""
    policy, prompt, completions = job.policy, job.lengths.longest.prompt, job.rollout // job.loading_ranks(layout)
    with_cache = completions if job.options.has_agent else rows  # an episode keeps its KV cache between turns
    prompts = min(with_cache, math.ceil(completions / job.group))
    sharded = holds_part(job, layout)
    lockstep = is_fully_sharded(job, layout) and not layout.ds3_gather_for_generation
    copied = policy.linear if cpu and job.packing.share_prefix else policy.adapted * (not job.options.quant_method)
    whole = gathered(job, layout, policy, trains=False) if lockstep else policy.parameters * job.itemsize * sharded
    prefill = prompt * (min(prompts, max(1, PREFILL_TOKENS // prompt)) if job.packing.share_prefix else prompts)
    images = Pass(0, 0, 0, 0, job.lengths.longest.images)
    return {
        "gathered": whole,
        "merged copy": copied * job.itemsize * (layout.sampler_merge_weights and not lockstep),
        "KV cache": sampler_cache_bytes(job, prompts, prompt, with_cache, job.completion_length(prompt)),
        "activations": max(prefill * policy.language.scoring_peak, _tower_peak(policy, images)),
        "logits": 24 * rows * policy.vocabulary,
    }


def engine_tower_bytes(job: Job) -> float:
    """The activations of vLLM's vision tower, which encodes as many images at once as its token budget allows."""
    policy, tokens = job.policy, job.lengths.longest.images
    at_once = max(tokens, min(BATCHED_TOKENS, tokens * math.ceil(job.rollout / job.group)))
    return at_once * policy.patches * policy.tower.scoring_peak


def sampler_cache_bytes(job: Job, prompts: int, prompt: int, rows: int, completion: int) -> int:
    stack = job.policy.language
    recurrent = rows * stack.recurrent_state
    if not job.packing.share_prefix:
        return recurrent + rows * (prompt + completion - 1) * (stack.keys + stack.values) * job.itemsize
    capacity = FIRST_CAPACITY << max(0, math.ceil(math.log2(max(1, completion - 1) / FIRST_CAPACITY)))
    return recurrent + (prompts * prompt + rows * capacity) * (4 * stack.keys + job.itemsize * stack.values)


def _kept(job: Job, sizes: Sizes, micro_batch: Pass, checkpointing: bool) -> float:
    """The bytes of activations that the forward pass saves for the backward pass."""
    stack, patches = sizes.language, micro_batch.images * sizes.patches * sizes.tower_trains
    apart = job.options.vit_gradient_checkpointing
    tower = patches * (sizes.tower.states if (checkpointing if apart is None else apart) else sizes.tower.saved)
    if checkpointing:
        return tower + micro_batch.tokens * stack.states
    own = micro_batch.tokens * stack.saved + _copied_from_prompts(job, sizes, micro_batch)
    return tower + own + stack.attention_layers * _scores(job, sizes, micro_batch) + sizes.rebuilt


def _layer_peak(job: Job, sizes: Sizes, micro_batch: Pass, checkpointing: bool) -> float:
    stack = sizes.language
    scores = _scores(job, sizes, micro_batch)
    copied = _copied_from_prompts(job, sizes, micro_batch) / max(1, stack.attention_layers)
    again = micro_batch.tokens * stack.layer_saved + copied + scores
    backward = micro_batch.tokens * (stack.training_peak - stack.layer_saved) + scores
    rebuilt = sizes.rebuilt / sizes.layers  # the experts' merged weights; their gradients take as much again
    return backward + rebuilt + (again + rebuilt) * checkpointing


def _copied_from_prompts(job: Job, sizes: Sizes, micro_batch: Pass) -> float:
    """The bytes of the keys, values and recurrent states that each completion gets a copy of."""
    stack, copied = sizes.language, max(0, micro_batch.copied_keys - micro_batch.scored)
    return copied * (stack.keys + stack.values) * job.itemsize + micro_batch.segments * stack.recurrent_state


def _widened_key_gradients(job: Job, micro_batch: Pass, cpu: bool) -> float:
    """FlashAttention's backward pass holds one layer's key and value gradients for every query head."""
    if cpu or not job.packing.packed:
        return 0
    width = job.policy.language.attention / max(1, job.policy.language.attention_layers)
    return max(micro_batch.copied_keys, micro_batch.tokens) * width * job.itemsize


def _scores(job: Job, sizes: Sizes, micro_batch: Pass) -> float:
    """The bytes of one layer's attention scores, if they are stored."""
    are_stored = sizes.caps_attention if job.packing.packed else sizes.eager_attention
    return 2 * micro_batch.pairs * sizes.heads * SCORE_BYTES if are_stored else 0


def _tower_peak(sizes: Sizes, micro_batch: Pass) -> float:
    per_patch = sizes.tower.training_peak if sizes.tower_trains else sizes.tower.scoring_peak
    return micro_batch.images * sizes.patches * per_patch


def _last_states(job: Job, sizes: Sizes, micro_batch: Pass) -> float:
    return sizes.hidden * (micro_batch.tokens * (4 + job.itemsize) + micro_batch.scored * job.itemsize)


def _logits(job: Job, sizes: Sizes, micro_batch: Pass, cpu: bool, tiles: float, backward: bool) -> float:
    if job.options.label_smoothing_factor:
        return micro_batch.tokens * sizes.vocabulary * (job.itemsize + 12)
    if has_tuned_head(job, sizes, cpu, backward):
        tile = min(micro_batch.scored, TOKENS) * min(sizes.vocabulary, WORDS)
        return 4 * (3 * tile + 2 * micro_batch.scored * sizes.hidden)
    rows = min(micro_batch.scored, TOKEN_CHUNK_SIZE)
    buffers = rows * VOCAB_CHUNK_SIZE * (8 if job.options.spec.has_teacher else job.itemsize) * bool(sizes.vocabulary)
    return buffers + cpu * rows * min(sizes.vocabulary, VOCAB_CHUNK_SIZE) * 4 * tiles
