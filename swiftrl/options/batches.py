"""Checks that a GRPO rollout holds a whole number of groups."""

import math

from swiftrl.errors import UserError, require
from swiftrl.options.options import Options


def check_groups(options: Options) -> None:
    world, batch = options.world_size, options.per_device_train_batch_size
    rollout, steps, group = options.generation_batch_size, options.steps_per_generation, options.num_generations
    processes = f" x {world} processes" if world > 1 else ""
    require(
        rollout == batch * world * steps,
        f"--generation_batch_size {rollout} is not --per_device_train_batch_size {batch}{processes} x "
        f"--steps_per_generation {steps}. Leave it out, or use {batch * world * steps}.",
    )
    if rollout % group:
        sizing_flags = ("generation_batch_size", "steps_per_generation")
        knob = next((name for name in sizing_flags if name in options.given), "gradient_accumulation_steps")
        per_step = batch * world if knob == "generation_batch_size" else 1
        suggestions = [f"--{knob} {per_step * _round_up(steps, batch * world, group)}"]
        if knob != "generation_batch_size":
            suggestions.append(f"--per_device_train_batch_size {_round_up(batch, world * steps, group)}")
        if divisors := [size for size in range(2, rollout + 1) if rollout % size == 0]:
            nearest = sorted(sorted(divisors, key=lambda size: abs(size - group))[:3])
            suggestions.append(f"--num_generations {' or '.join(map(str, nearest))}")
        raise UserError(
            f"a rollout has {rollout} completions (batch size {batch}{processes} x {steps} micro-batches), which "
            f"--num_generations {group} does not divide.\nAny one of these works: {'; '.join(suggestions)}."
        )


def _round_up(value: int, factor: int, divisor: int) -> int:
    """Round `value` up until its product with `factor` is a multiple of `divisor`."""
    unit = divisor // math.gcd(factor, divisor)
    return math.ceil(value / unit) * unit
