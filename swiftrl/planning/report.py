"""A plan as text."""

import textwrap

from swiftrl.planning import flags
from swiftrl.planning.hardware import GIB, Cluster
from swiftrl.planning.job import Job
from swiftrl.planning.memory import MARGIN, Memory, usable
from swiftrl.planning.micro_batches import MicroBatchSetting
from swiftrl.planning.plan import TrainingPlan, why_lost
from swiftrl.planning.search import Estimate

BAR = 50  # characters for a whole device
MARKS = {
    "weights": "W", "gradients": "G", "optimizer": "O", "activations": "A", "logits": "L", "KV cache": "K",
    "vLLM": "V", "reference": "F", "critic": "C", "reward": "R", "teacher": "T", "gathered": "Z", "merged copy": "M",
    "runtime": "=",
}  # fmt: skip


def report(plan: TrainingPlan) -> str:
    job, cluster, best, given = plan.job, plan.cluster, plan.best, plan.given
    title = "Fastest layout that fits" if best.fits else "The leanest layout"
    blocks = [[*_heading(job, cluster), *plan.notes], [f"{title}: {_verdict(best)}", *_command(plan)]]
    blocks.append(_chart(best, cluster))
    batching = f"  {MicroBatchSetting.of(given.layout).describe(given.layout.per_device_train_batch_size)}"
    if given.layout == best.layout:
        blocks.append(["That is the layout as given:", batching])
    else:
        loss = f"; it {why_lost(given, best)}" if given.fits and given.seconds > best.seconds else ""
        blocks += [[f"As given: {_verdict(given)}{loss}", batching], _chart(given, cluster)]
    if plan.runners_up:
        lines = (f"{flags.changes(found.layout, best.layout)}: {why}" for found, why in plan.runners_up)
        wrapper = textwrap.TextWrapper(116, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
        blocks.append(["Runners-up", *map(wrapper.fill, lines)])
    if plan.suggestions:
        blocks.append(["Any one of these would fit", *(f"  {suggestion}" for suggestion in plan.suggestions)])
    elif plan.min_gpus:
        counts = [
            str(gpus) if batch == job.batch else f"{gpus}, with a global batch of {batch}"
            for gpus, batch in filter(None, (plan.min_gpus, plan.resident_gpus))
        ]
        blocks.append([f"Minimum GPUs: {'; without offloading to the host, '.join(counts)}."])
    sure = textwrap.wrap(plan.confidence, 116)
    blocks.append(
        [*sure, "Times are estimates from the hardware's rated speeds. A step can take twice as long, or more."]
    )
    return "\n\n".join("\n".join(block) for block in blocks)


def in_one_line(memory: Memory, cluster: Cluster) -> str:
    parts = sorted(memory.phases[memory.fullest].items(), key=lambda part: -part[1])
    largest = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts[:4] if size >= 0.05 * GIB)
    peak, free = memory.peak / GIB, cluster.free / GIB
    return f"about {peak:,.1f} of {free:.1f} GiB free a device, in {memory.fullest}: {largest}"


def _heading(job: Job, cluster: Cluster) -> list[str]:
    options, policy, row = job.options, job.policy, job.lengths.longest
    lengths = f"rows of up to {row.longest:,} tokens ({job.lengths.origin})"
    if options.has_sampler:
        lengths = f"prompts of up to {row.prompt:,} tokens ({job.lengths.origin})"
        lengths += f", completions of {job.completion_length(row.prompt):,}"
    counts = f"{policy.trained / 1e6:,.1f}M of {policy.parameters / 1e6:,.1f}M parameters train"
    return [
        f"Model     {options.model}, {options.torch_dtype}: {counts}",
        f"Step      {options.method.upper()}, global batch {job.batch:,}; {lengths}",
        f"Hardware  {cluster}; {usable(cluster) / GIB:.1f} GiB a device after a margin of {MARGIN:.0%}",
    ]


def _verdict(found: Estimate) -> str:
    if not found.fits:
        return f"does not fit, since {found.memory.obstacle}"
    return f"{found.memory.peak / GIB:,.1f} GiB a device, an estimated {found.seconds:g} s a step"


def _command(plan: TrainingPlan) -> list[str]:
    layout, cluster = plan.best.layout, plan.cluster
    lines = ["  " + " ".join(f"{name}={value}" for name, value in flags.variables(layout, cluster).items())]
    settings = flags.settings(plan.best, plan.given.layout, cluster)
    pairs = [flags.as_text({name: value}) for name, value in settings.items()]
    lines.append("  " + " \\\n  ".join(_filled(pairs, " ", 112)))
    if server := flags.rollout_command(plan.job, layout, cluster):
        lines += [f"  and on the other {layout.servers} GPUs, a node at a time:", f"  {server}"]
    return lines


def _chart(found: Estimate, cluster: Cluster) -> list[str]:
    memory, lines = found.memory, []
    device = cluster.gpu.gib * GIB
    unit = max(device, memory.peak) / BAR
    for phase, parts in memory.phases.items():
        shown = [(name, size) for name, size in sorted(parts.items(), key=lambda part: -part[1]) if size]
        bar, total = "", 0.0
        for name, size in shown:
            total += size
            bar = bar.ljust(round(total / unit), _mark(name))
        edge = round(device / unit)
        bar = f"{bar[:edge]:.<{edge}}|{bar[edge:]}"
        time = f"{found.phases[phase]:9.3g} s" if phase in found.phases else ""
        lines.append(f"  {phase:<11}|{bar:<{BAR + 1}} {total / GIB:6.1f} GiB{time}")
        named = [f"{_mark(name)} {name} {size / GIB:.2f}" for name, size in shown if size > GIB / 200]
        lines += [" " * 14 + line for line in _filled(named, "  ", 102)]
    return [*lines, f"  host RAM    {memory.host / GIB:,.0f} of {cluster.host_gib:,.0f} GiB a node"]


def _mark(part: str) -> str:
    return MARKS.get(part) or MARKS["reward"]


def _filled(items: list[str], gap: str, width: int) -> list[str]:
    """Join `items` with `gap` into lines of at most `width` characters, breaking only between items."""
    lines = items[:1]
    for item in items[1:]:
        lines[-1:] = [lines[-1] + gap + item] if len(lines[-1] + gap + item) <= width else [lines[-1], item]
    return lines
