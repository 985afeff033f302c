"""The forward passes that a layout splits a job's step into."""

import functools
import math
from dataclasses import dataclass, replace
from statistics import fmean

from swiftrl.packing.micro_batches import UnitSize, batch_budget, token_count
from swiftrl.packing.schedule import Split, split_step
from swiftrl.packing.tree import MIN_SHARED_TOKENS
from swiftrl.planning.job import Job
from swiftrl.planning.layout import Layout
from swiftrl.planning.lengths import RowLengths

MAX_TOKENS = 2**16  # in a micro-batch; beyond that nothing gets faster


@dataclass(frozen=True)
class Pass:
    tokens: float
    scored: float
    copied_keys: float  # keys that completions copy from their prompts
    pairs: float  # query-key pairs in attention
    images: float  # image tokens
    segments: float = 0  # prompts and completions, each of which has a state in a recurrent layer
    kept_prefix: float = 0  # tokens whose keys and values are kept from one micro-batch to the next


def largest_pass(job: Job, layout: Layout) -> Pass:
    """The largest pass of a step that has the longest row, and otherwise rows from the longest quarter."""
    return _on_one_rank(_largest(job, layout.per_device_train_batch_size, *_limits(job, layout)), layout)


def mean_pass(job: Job, layout: Layout) -> tuple[Pass, float]:
    """The mean pass, and how many passes a rank makes in a step."""
    whole, count = _mean(job, layout.per_device_train_batch_size, *_limits(job, layout))
    return _on_one_rank(whole, layout), count


def token_budgets(job: Job, count: int) -> list[int]:
    """The budgets worth trying for a rank's `count` units, smallest first. The last holds a whole step."""
    most = min(step_tokens(job, count), MAX_TOKENS)
    median = _unit_size(job, 0, job.lengths.typical[len(job.lengths.typical) // 2])
    powers = {2**power for power in range(8, 17) if token_count([median], job.packing) <= 2**power < most}
    return sorted(powers | {tokens for tokens in (most, group_tokens(job, count)) if 0 < tokens <= most})


def step_tokens(job: Job, count: int) -> int:
    """At most this many go through the model on one rank in a step."""
    if job.options.packing and not job.options.has_sampler:
        return count * _pack_size(job)
    longest = _unit_size(job, 0, job.lengths.longest)
    return token_count([replace(longest, group=index // job.group) for index in range(count)], job.packing)


def group_tokens(job: Job, count: int) -> int:
    """The tokens of the largest group on one rank; 0 if there is no group that a micro-batch could split."""
    size = min(job.group, count)
    if size == 1 or not job.packing.share_prefix:
        return 0
    return token_count([_unit_size(job, 0, job.lengths.longest)] * size, job.packing)


def _on_one_rank(whole: Pass, layout: Layout) -> Pass:
    """Under sequence parallelism all scored tokens may lie on one rank, and every rank encodes all images."""
    if (ranks := layout.sequence_parallel_size) == 1:
        return whole
    share = Pass(*(size / ranks for size in vars(whole).values()))
    return replace(share, scored=min(whole.scored, share.tokens), images=whole.images)


def _limits(job: Job, layout: Layout) -> tuple[int, int | None]:
    """The units that the ranks of one micro-batch have in a step, and the token budget."""
    count = layout.per_device_train_batch_size * layout.gradient_accumulation_steps
    return count * job.loading_ranks(layout) // layout.data_parallel_size, layout.max_tokens_per_micro_batch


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
        mean = fmean(row.prompt + sum(row.responses) for row in job.lengths.typical)
        return count * max(1, int(_pack_size(job) / mean))
    return math.ceil(count / job.group)


def _pack_size(job: Job) -> int:
    return job.options.packing_length or job.options.max_length or job.lengths.longest.longest


def _spread(rows: tuple[RowLengths, ...], count: int) -> list[RowLengths]:
    return [rows[int((index + 0.5) * len(rows) / count)] for index in range(count)]


def _passes(job: Job, rows: list[RowLengths], batch: int, count: int, limit: int | None) -> list[tuple[float, ...]]:
    """The fields of each `Pass`, when the rows are split as the trainer would split them."""
    options, packing = job.options, job.packing
    units = [unit for group, row in enumerate(rows) for unit in [_unit_size(job, group, row)] * job.group]
    if options.packing and not options.has_sampler:
        limit = limit or batch * _pack_size(job)
    else:
        units = units[:count]
    if options.micro_batch_term:
        size = batch * len(units) // count
        indices = list(range(len(units)))
        split = Split([], [indices[start : start + size] for start in range(0, len(units), size)])
    else:
        # A common start is planned as if each prompt had its own, which needs no less memory.
        start = 0 if packing.share_prefix and limit != 1 and not options.router_aux_loss_coef else None
        split = split_step(
            units, packing, batch, limit or (batch_budget(units, batch) if packing.packed else None), start
        )
    keeps_start = (
        packing.share_prefix and limit != 1 and split.parts > 1 and job.lengths.common_start >= MIN_SHARED_TOKENS
    )
    common = job.lengths.common_start if keeps_start and not options.micro_batch_term else 0
    passes = [_pass(job, rows, [units[index] for index in indices], kept=common) for indices in split.others]
    for first, *later in split.large_groups:
        prompt = units[first[0]].prompt
        passes.append(Pass(1, 0, 0, 0, 0))  # the prompt's own pass, whose tokens count with the first micro-batch
        passes.append(_pass(job, rows, [units[index] for index in first], kept=prompt + common))
        passes += [
            _pass(job, rows, [units[i] for i in indices], prompt + common, has_prompt=False) for indices in later
        ]
    return [tuple(vars(each).values()) for each in passes]


def _pass(job: Job, rows: list[RowLengths], micro_batch: list[UnitSize], kept: int, has_prompt: bool = True) -> Pass:
    """Without `has_prompt`, an earlier pass has computed the prompt. It is never the largest then."""
    packing, prompts = job.packing, {unit.group: unit.prompt for unit in micro_batch}
    sequences = [(unit.prompt, length) for unit in micro_batch for length in unit.completions]
    tokens, shared = token_count(micro_batch, packing), packing.share_prefix and len(sequences) > len(prompts)
    attended = prompts.values() if packing.share_prefix else [prompt for prompt, _ in sequences]
    return Pass(
        tokens if has_prompt else tokens - sum(prompts.values()),
        sum(unit.count for unit in micro_batch) if packing.packed else tokens,
        sum(prompt + length for prompt, length in sequences) if shared else 0,
        has_prompt * sum(prompt**2 / 2 for prompt in attended) + sum(n * (prompt + n / 2) for prompt, n in sequences),
        has_prompt * sum(rows[group].images for group in prompts),
        len(sequences) + (len(prompts) if shared else 0),
        kept,
    )


def _unit_size(job: Job, group: int, row: RowLengths) -> UnitSize:
    """Here a unit's count is always its number of output positions."""
    if job.options.samples_completions and max(row.responses, default=0) < (
        length := job.completion_length(row.prompt)
    ):
        return UnitSize(group, row.prompt, (length,), length)
    return UnitSize(group, row.prompt, row.responses, row.scored)
