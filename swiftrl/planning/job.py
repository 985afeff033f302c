"""What a run has to do, whatever its layout, and what a layout's DeepSpeed settings change in that."""

import functools
import math
from dataclasses import dataclass, field, replace
from statistics import fmean

from swiftrl.options.options import Options
from swiftrl.options.zero import offloads, zero_config
from swiftrl.packing.mode import ForwardMode
from swiftrl.planning.layout import Layout
from swiftrl.planning.lengths import Lengths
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
    def packing(self) -> ForwardMode:
        packed = self.options.padding_free and self.policy.packs
        return ForwardMode(packed, packed and self.options.share_prefix)

    def reply(self, prompt: float) -> int:
        """Every completion is taken to run to its limit."""
        reach = min(self.policy.context, (self.options.engine and self.options.vllm_max_model_len) or math.inf)
        return int(max(1, min(self.options.max_completion_length, reach - prompt)))


@dataclass(frozen=True)
class ZeroSettings:
    """DeepSpeed's settings. Sizes count parameters."""

    stage: int
    offloads_optimizer: bool
    offloads_weights: bool
    bucket: int  # of gradients
    kept: int  # gathered weights that stay so for the backward pass
    group: int  # updated at once


@functools.lru_cache(256)
def zero_of(job: Job, deepspeed: str | None) -> ZeroSettings | None:
    if not deepspeed:
        return None
    options = replace(job.options, deepspeed=deepspeed)
    config = zero_config(options)["zero_optimization"]

    def number(name: str, default: float) -> int:
        value = config.get(name, default)
        return job.policy.hidden**2 if value == "auto" else int(float(value))

    return ZeroSettings(
        config["stage"], offloads(options, "optimizer"), offloads(options, "param"), number("reduce_bucket_size", 5e8),
        number("stage3_max_reuse_distance", 1e9) // 2, number("sub_group_size", 1e9),
    )  # fmt: skip


def as_run(job: Job, layout: Layout, sizes: Sizes) -> Sizes:
    """With the layers that this layout runs."""
    zero = zero_of(job, layout.deepspeed)
    return sizes if zero and zero.stage == 3 else replace(sizes, language=sizes.tuned)


def has_tuned_head(job: Job, sizes: Sizes, cpu: bool, backward: bool) -> bool:
    suits = not sizes.caps_logits and not (backward and sizes.head_trains) and job.options.method != "gkd"
    return cpu and suits and job.options.tuned_layers and job.packing.packed
