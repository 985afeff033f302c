"""The work of a run, independent of its layout, and the ZeRO settings that a layout adds."""

import functools
import math
from dataclasses import dataclass, field, replace
from statistics import fmean

from swiftrl.options.groups.scale import FSDP_PRESETS
from swiftrl.options.options import Options
from swiftrl.options.zero import offloads, zero_config
from swiftrl.packing.mode import ForwardMode
from swiftrl.planning.layout import Layout
from swiftrl.planning.lengths import Lengths
from swiftrl.planning.rank_share import share_of
from swiftrl.planning.sizes import Sizes, compute_dtype


@dataclass(frozen=True, eq=False)
class Job:
    options: Options  # its layout flags are not read; a Layout holds those
    policy: Sizes
    lengths: Lengths
    batch: int  # the global batch of an optimizer step
    critic: Sizes | None = None
    critic_shares_base: bool = False
    frozen: dict[str, Sizes] = field(default_factory=dict)  # the reference, teacher and reward models, by name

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
    def packing(self) -> ForwardMode:
        packed = self.options.padding_free and self.policy.packs
        return ForwardMode(packed, packed and self.options.share_prefix)

    def loading_ranks(self, layout: Layout) -> int:
        """As `Options.loading_ranks`."""
        return layout.ranks if self.options.has_rewards else layout.data_parallel_size

    def completion_length(self, prompt: float) -> int:
        """The completion length after a prompt of this length. Every completion is assumed to reach its limit."""
        context = min(self.policy.context, (self.options.engine and self.options.vllm_max_model_len) or math.inf)
        return int(max(1, min(self.options.episode_length, context - prompt)))


@dataclass(frozen=True)
class ZeroSettings:
    """DeepSpeed's settings, or those that FSDP2 amounts to. Sizes count parameters."""

    stage: int
    offloads_optimizer: bool
    offloads_weights: bool
    bucket: int  # the gradients that are reduced at once
    kept: int  # the weights that stay gathered for the backward pass
    group: int  # the weights that the optimizer updates at once


@functools.lru_cache(256)
def zero_of(job: Job, sharding: str | None) -> ZeroSettings | None:
    if not sharding:
        return None
    if sharding in FSDP_PRESETS:
        return ZeroSettings(3, "offload" in sharding, "offload" in sharding, bucket=0, kept=0, group=0)
    options = replace(job.options, deepspeed=sharding, fsdp=None)
    config = zero_config(options)["zero_optimization"]

    def number(name: str, default: float) -> int:
        value = config.get(name, default)
        return job.policy.hidden**2 if value == "auto" else int(float(value))

    return ZeroSettings(
        config["stage"], offloads(options, "optimizer"), offloads(options, "param"), number("reduce_bucket_size", 5e8),
        number("stage3_max_reuse_distance", 1e9) // 2, number("sub_group_size", 1e9),
    )  # fmt: skip


def is_fully_sharded(job: Job, layout: Layout) -> bool:
    zero = zero_of(job, layout.sharding)
    return zero is not None and zero.stage == 3


def holds_part(job: Job, layout: Layout) -> bool:
    """Whether a rank lacks some weights, and so must gather them to sample or to save."""
    return is_fully_sharded(job, layout) or layout.splits_layers


def as_run(job: Job, layout: Layout, sizes: Sizes) -> Sizes:
    """Return one rank's `sizes`, with the costs of the layers that it runs: swiftrl's kernels, except under ZeRO-3."""
    own = share_of(sizes, layout)
    return own if layout.deepspeed and is_fully_sharded(job, layout) else replace(own, language=own.tuned)


def has_tuned_head(job: Job, sizes: Sizes, cpu: bool, backward: bool) -> bool:
    suits = not sizes.caps_logits and not (backward and sizes.head_trains) and not job.options.spec.has_teacher
    return cpu and suits and job.options.tuned_layers and job.packing.packed
