"""The bytes that a pass needs beyond the models' states: activations, logits and the built-in sampler's cache."""

import math

from trl.kernels.chunked_divergence import TOKEN_CHUNK_SIZE, VOCAB_CHUNK_SIZE

from swiftrl.kernels.head import TOKENS, WORDS
from swiftrl.planning.job import Job, as_run, has_tuned_head, zero_of
from swiftrl.planning.layout import Layout
from swiftrl.planning.passes import Pass, largest_pass, mean_pass, step_tokens
from swiftrl.planning.sizes import Sizes
from swiftrl.planning.states import Parts, gathered, passing_gradients, trained_models
from swiftrl.rewards.reward_models import BATCH_TOKENS
from swiftrl.rollout.decoders import FIRST_CAPACITY, PREFILL_TOKENS
from swiftrl.rollout.vllm.settings import BATCHED_TOKENS

# The float32 copies of a tile that TRL's head holds on a CPU, where it has no kernel that works in place.
TILES_FORWARD, TILES_BACKWARD, TILES_DIVERGENCE = 4.25, 7.25, 9
SCORE_BYTES = 12  # for each query, key and head, where attention is computed by hand


def scoring_parts(job: Job, sizes: Sizes, piece: Pass, role: str, cpu: bool) -> Parts:
    """A pass without gradients."""
    if role.startswith("reward"):
        prompt = job.lengths.longest.prompt
        row = prompt + job.reply(prompt)
        return {"activations": max(row, min(BATCH_TOKENS, row * job.rollout)) * sizes.language.scoring_peak}
    layers = max(piece.tokens * sizes.language.scoring_peak + _scores(sizes, piece), _tower_peak(sizes, piece))
    logits = _logits(job, sizes, piece, cpu, TILES_FORWARD, backward=False) if role == "reference" else 0
    return (
        {"logits": logits, "activations": _last_states(job, sizes, piece)}
        if logits > layers
        else {"activations": layers}
    )


def training_moments(job: Job, layout: Layout, piece: Pass, cpu: bool) -> list[Parts]:
    """The candidates for a training pass's peak: in the head, in the last layer, and once all gradients are there."""
    policy, checkpointing = job.policy, layout.gradient_checkpointing
    models = [as_run(job, layout, sizes) for sizes in trained_models(job)]
    kept = sum(_kept(job, sizes, piece, checkpointing) + sizes.casts * (not layout.deepspeed) for sizes in models)
    layer = max(_layer_peak(job, sizes, piece, checkpointing) for sizes in models)
    layer += _widened_key_gradients(job, piece, cpu)
    passes = mean_pass(job, layout)[1]
    first, last = passing_gradients(job, layout, passes)
    whole = sum(
        gathered(job, layout, sizes, trains=True) for sizes in (models[:1] if job.critic_shares_base else models)
    )
    head = policy.vocabulary * policy.hidden * policy.head_trains  # TRL sums its gradient in float32
    # The embeddings' gradient comes last and whole, before it is added to a tied head's, an earlier pass's or a shard.
    zero = zero_of(job, layout.deepspeed)
    unsummed = policy.tied + (passes > 1 or bool(zero and zero.stage > 1))
    tiles = TILES_DIVERGENCE if job.options.method == "gkd" else TILES_BACKWARD
    logits = _logits(job, policy, piece, cpu, tiles, backward=True) + 4 * piece.scored * policy.hidden
    return [
        {"activations": kept + _last_states(job, policy, piece), "logits": logits, "gradients": first + 4 * head,
         "gathered": whole},
        {"activations": kept + layer, "gradients": first + head * job.itemsize, "gathered": whole},
        {"gradients": last + unsummed * head * job.itemsize, "gathered": gathered(job, layout, policy, trains=False)},
        {"activations": _tower_peak(policy, piece) + kept * policy.tower_trains, "gradients": first},
    ]  # fmt: skip


def activation_bytes(job: Job, layout: Layout, cpu: bool) -> float:
    """All that grows with a micro-batch, for one that fills its token budget."""
    piece = largest_pass(job, layout)
    moments = training_moments(job, layout, piece, cpu)
    size = max(moment.get("activations", 0) + moment.get("logits", 0) for moment in moments)
    return size * max(
        1, min(layout.max_tokens_per_micro_batch or 0, step_tokens(job, job.batch // layout.ranks)) / piece.tokens
    )


def sampling_parts(job: Job, layout: Layout, cpu: bool) -> Parts:
    policy, zero, prompt = job.policy, zero_of(job, layout.deepspeed), job.lengths.longest.prompt
    rows = job.rollout // layout.ranks
    prompts = math.ceil(rows / job.group)
    sharded = bool(zero and zero.stage == 3)
    lockstep = sharded and not layout.ds3_gather_for_generation
    copied = policy.linear if cpu and job.packing.share_prefix else policy.adapted * (not job.options.quant_method)
    whole = gathered(job, layout, policy, trains=False) if lockstep else policy.parameters * job.itemsize * sharded
    prefill = prompt * (min(prompts, max(1, PREFILL_TOKENS // prompt)) if job.packing.share_prefix else prompts)
    images = Pass(0, 0, 0, 0, job.lengths.longest.images)
    return {
        "gathered": whole,
        "merged copy": copied * job.itemsize * (layout.sampler_merge_weights and not lockstep),
        "KV cache": sampler_cache_bytes(job, prompts, prompt, rows, job.reply(prompt)),
        "activations": max(prefill * policy.language.scoring_peak, _tower_peak(policy, images)),
        "logits": 24 * rows * policy.vocabulary,
    }


def engine_tower_bytes(job: Job) -> float:
    """vLLM encodes as many images at once as its forward pass has room for."""
    policy, tokens = job.policy, job.lengths.longest.images
    at_once = max(tokens, min(BATCHED_TOKENS, tokens * math.ceil(job.rollout / job.group)))
    return at_once * policy.patches * policy.tower.scoring_peak


def sampler_cache_bytes(job: Job, prompts: int, prompt: int, rows: int, reply: int) -> int:
    stack = job.policy.language
    if not job.packing.share_prefix:
        return rows * (prompt + reply - 1) * (stack.keys + stack.values) * job.itemsize
    capacity = FIRST_CAPACITY << max(0, math.ceil(math.log2(max(1, reply - 1) / FIRST_CAPACITY)))
    return (prompts * prompt + rows * capacity) * (4 * stack.keys + job.itemsize * stack.values)


def _kept(job: Job, sizes: Sizes, piece: Pass, checkpointing: bool) -> float:
    """From the forward pass until the backward pass."""
    stack, patches = sizes.language, piece.images * sizes.patches * sizes.tower_trains
    apart = job.options.vit_gradient_checkpointing
    tower = patches * (sizes.tower.states if (checkpointing if apart is None else apart) else sizes.tower.saved)
    if checkpointing:
        return tower + piece.tokens * stack.states
    own = piece.tokens * stack.saved + _borrowed(job, sizes, piece) + sizes.layers * _scores(sizes, piece)
    return tower + own + sizes.rebuilt


def _layer_peak(job: Job, sizes: Sizes, piece: Pass, checkpointing: bool) -> float:
    stack = sizes.language
    again = piece.tokens * stack.layer_saved + _borrowed(job, sizes, piece) / sizes.layers + _scores(sizes, piece)
    backward = piece.tokens * (stack.training_peak - stack.layer_saved) + _scores(sizes, piece)
    rebuilt = sizes.rebuilt / sizes.layers  # and as much again for their gradients
    return backward + rebuilt + (again + rebuilt) * checkpointing


def _borrowed(job: Job, sizes: Sizes, piece: Pass) -> float:
    return max(0, piece.copied_keys - piece.scored) * (sizes.language.keys + sizes.language.values) * job.itemsize


def _widened_key_gradients(job: Job, piece: Pass, cpu: bool) -> float:
    """FlashAttention's backward pass holds one layer's key and value gradients for every query head."""
    if cpu or not job.packing.packed:
        return 0
    policy = job.policy
    width = (policy.language.keys + policy.language.values) / policy.layers * policy.heads / policy.key_heads
    return max(piece.copied_keys, piece.tokens) * width * job.itemsize


def _scores(sizes: Sizes, piece: Pass) -> float:
    return 2 * piece.pairs * sizes.heads * SCORE_BYTES * sizes.caps_attention


def _tower_peak(sizes: Sizes, piece: Pass) -> float:
    return (
        piece.images * sizes.patches * (sizes.tower.training_peak if sizes.tower_trains else sizes.tower.scoring_peak)
    )


def _last_states(job: Job, sizes: Sizes, piece: Pass) -> float:
    return sizes.hidden * (piece.tokens * (4 + job.itemsize) + piece.scored * job.itemsize)


def _logits(job: Job, sizes: Sizes, piece: Pass, cpu: bool, tiles: float, backward: bool) -> float:
    if job.options.label_smoothing_factor:
        return piece.tokens * sizes.vocabulary * (job.itemsize + 12)
    if has_tuned_head(job, sizes, cpu, backward):
        tile = min(piece.scored, TOKENS) * min(sizes.vocabulary, WORDS)
        return 4 * (3 * tile + 2 * piece.scored * sizes.hidden)
    rows, teaches = min(piece.scored, TOKEN_CHUNK_SIZE), job.options.method == "gkd"
    buffers = rows * VOCAB_CHUNK_SIZE * (8 if teaches else job.itemsize) * bool(sizes.vocabulary)
    return buffers + cpu * rows * min(sizes.vocabulary, VOCAB_CHUNK_SIZE) * 4 * tiles
