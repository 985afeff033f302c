"""What a run has to do, whatever its layout, and the passes that a layout cuts that into."""

import functools
import math
from dataclasses import dataclass, field, replace
from statistics import fmean

from swiftrl.options.options import Options
from swiftrl.options.zero import offloads, zero_config
from swiftrl.packing.cuts import Shape, cut, grouped_order, token_count
from swiftrl.packing.hooks import Packing
from swiftrl.planning.layout import Layout
from swiftrl.planning.lengths import Lengths, Row
from swiftrl.planning.sizes import Sizes, compute_dtype


@dataclass(frozen=True, eq=False)
class Job:
    options: Options  # the layout's flags among them are not read
    policy: Sizes
    lengths: Lengths
    batch: int  # of a step, over all ranks
    critic: Sizes | None = None
    critic_shares_base: bool = False
    frozen: dict[str, Sizes] = field(default_factory=dict)  # the reference, teacher and reward models, by role

    @functools.cached_property
    def itemsize(self) -> int:
        return compute_dtype(self.options).itemsize

    @functools.cached_property
    def rollout(self) -> int:
        """Completions that are sampled at once, over all ranks."""
        options = self.options
        steps = options.steps_per_generation / options.gradient_accumulation_steps if options.has_rewards else 1
        return round(self.batch * steps)

    @functools.cached_property
    def group(self) -> int:
        return self.options.num_generations if self.options.has_rewards else 1

    @functools.cached_property
    def mean_prompt(self) -> float:
        return fmean(row.prompt for row in self.lengths.typical)

    @functools.cached_property
    def packing(self) -> Packing:
        packed = self.options.padding_free and self.policy.packs
        return Packing(packed, packed and self.options.share_prefix)

    def reply(self, prompt: float) -> int:
        """Every completion is taken to run to its limit."""
        reach = min(self.policy.context, (self.options.engine and self.options.vllm_max_model_len) or math.inf)
        return int(max(1, min(self.options.max_completion_length, reach - prompt)))


@dataclass(frozen=True)
class Zero:
    """DeepSpeed's settings. Sizes count parameters."""

    stage: int
    offloads_optimizer: bool
    offloads_weights: bool
    bucket: int  # of gradients
    kept: int  # gathered weights that stay so for the backward pass
    group: int  # updated at once


@functools.lru_cache(256)
def zero_of(job: Job, deepspeed: str | None) -> Zero | None:
    if not deepspeed:
        return None
    options = replace(job.options, deepspeed=deepspeed)
    config = zero_config(options)["zero_optimization"]

    def number(name: str, default: float) -> int:
        value = config.get(name, default)
        return job.policy.hidden**2 if value == "auto" else int(float(value))

    return Zero(
        config["stage"], offloads(options, "optimizer"), offloads(options, "param"), number("reduce_bucket_size", 5e8),
        number("stage3_max_reuse_distance", 1e9) // 2, number("sub_group_size", 1e9),
    )  # fmt: skip


@dataclass(frozen=True)
class Pass:
    tokens: float
    scored: float
    borrowed: float  # keys that replies copy from their prompts
    pairs: float  # of a query and a key
    pictures: float  # tokens


def largest_pass(job: Job, layout: Layout) -> Pass:
    """In a step that has the longest row, and others from the longest quarter."""
    return _largest(job, layout.per_device_train_batch_size, *_cuts(layout))


def mean_pass(job: Job, layout: Layout) -> tuple[Pass, float]:
    """And how many of them a rank makes in a step."""
    return _mean(job, layout.per_device_train_batch_size, *_cuts(layout))


def _cuts(layout: Layout) -> tuple[int, int | None]:
    return layout.per_device_train_batch_size * layout.gradient_accumulation_steps, layout.max_tokens_per_micro_batch


@functools.lru_cache(1024)
def _largest(job: Job, batch: int, count: int, limit: int | None) -> Pass:
    typical, groups = job.lengths.typical, _groups(job, count)
    rows = [job.lengths.longest, *_spread(typical[len(typical) * 3 // 4 :], groups - 1)]
    return Pass(*map(max, zip(*_passes(job, rows, batch, count, limit), strict=True)))


@functools.lru_cache(1024)
def _mean(job: Job, batch: int, count: int, limit: int | None) -> tuple[Pass, float]:
    passes = _passes(job, _spread(job.lengths.typical, _groups(job, count)), batch, count, limit)
    return Pass(*map(fmean, zip(*passes, strict=True))), len(passes)


def _groups(job: Job, count: int) -> int:
    if job.options.packing and not job.options.has_sampler:
        mean = fmean(row.prompt + sum(row.replies) for row in job.lengths.typical)
        return count * max(1, int(_pack_size(job) / mean))
    return math.ceil(count / job.group)


def _pack_size(job: Job) -> int:
    return job.options.packing_length or job.options.max_length or job.lengths.longest.longest


def _spread(rows: tuple[Row, ...], count: int) -> list[Row]:
    return [rows[int((place + 0.5) * len(rows) / count)] for place in range(count)]


def _passes(job: Job, rows: list[Row], batch: int, count: int, limit: int | None) -> list[tuple[float, ...]]:
    """By the trainer's own rule."""
    options, packing = job.options, job.packing
    shapes = [shape for group, row in enumerate(rows) for shape in [_shape(job, group, row)] * job.group]
    if options.packing and not options.has_sampler:
        limit = limit or batch * _pack_size(job)
    else:
        shapes = shapes[:count]
    if options.micro_batch_term:
        size = batch * len(shapes) // count
        pieces = [slice(start, start + size) for start in range(0, len(shapes), size)]
    else:
        shapes = [shapes[place] for place in grouped_order(shapes)]
        pieces = cut([shapes], packing, batch, limit)
    passes: list[tuple[float, ...]] = []
    for piece in (shapes[piece] for piece in pieces):
        prompts = {shape.group: shape.prompt for shape in piece}
        replies = [(shape.prompt, reply) for shape in piece for reply in shape.replies]
        tokens, shared = token_count(piece, packing), packing.share_prefix and len(replies) > len(prompts)
        attended = prompts.values() if packing.share_prefix else [prompt for prompt, _ in replies]
        passes.append((
            tokens,
            sum(shape.units for shape in piece) if packing.packed else tokens,
            sum(prompt + reply for prompt, reply in replies) * shared,
            sum(prompt**2 / 2 for prompt in attended) + sum(reply * (prompt + reply / 2) for prompt, reply in replies),
            sum(rows[group].pictures for group in prompts),
        ))  # fmt: skip
    return passes


def _shape(job: Job, group: int, row: Row) -> Shape:
    """Its units are its scored tokens."""
    if job.options.has_sampler and max(row.replies, default=0) < (reply := job.reply(row.prompt)):
        return Shape(group, row.prompt, (reply,), reply)
    return Shape(group, row.prompt, row.replies, row.scored)


def as_run(job: Job, layout: Layout, sizes: Sizes) -> Sizes:
    """With the layers that this layout runs."""
    zero = zero_of(job, layout.deepspeed)
    return sizes if zero and zero.stage == 3 else replace(sizes, language=sizes.tuned)


def has_tuned_head(job: Job, cpu: bool, head_trains: bool) -> bool:
    reads_states = job.options.method in ("ppo", "gkd")
    return cpu and job.options.tuned_layers and job.packing.packed and not head_trains and not reads_states
