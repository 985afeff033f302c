"""The page: one file with no script, and nothing to fetch. The template escapes every value."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from swiftrl.console import printable
from swiftrl.options.method_table import METHOD_TABLE
from swiftrl.report import facts
from swiftrl.report.curves import COLOURS, Curve
from swiftrl.report.logs import Logged
from swiftrl.report.samples import moments

GENERATOR = '<meta name="generator" content="swiftrl">'
PART_COLOURS = (*COLOURS, "#f0e442", "#882255", "#332288", "#44aa99", "#999933", "#661100")
MAX_CHARACTERS = 3000


def page(runs: list[Logged], curves: Sequence[Curve]) -> str:
    templates = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    templates.filters |= {"base64": lambda data: base64.b64encode(data).decode(), "text": _text}
    template = templates.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    views = [_view(run) | {"colour": colour} for run, colour in zip(runs, COLOURS, strict=False)]
    differences = facts.differing_flags(runs)
    return str(template.render(runs=views, curves=curves, differences=differences, colours=PART_COLOURS))


def _view(run: Logged) -> dict[str, Any]:
    seconds, args = facts.phase_seconds(run), run.args
    method = str(args.get("rlhf_type") or "sft")
    tuner = args.get("tuner_type") or args.get("train_type")
    memory = facts.memory_bars(run)
    return {
        "name": run.name,
        "about": [method.upper(), args.get("model"), tuner, facts.progress(run)],
        "headline": facts.headline(run),
        "step_seconds": sum(seconds.values()),
        "time": facts.time_bars(seconds),
        "advice": facts.speed_advice(run, seconds) if seconds else None,
        "memory": memory,
        "parts": list(dict.fromkeys(name for bar in memory for name, _ in bar.parts if name)),
        "skipped": facts.skipped(run),
        "has_rewards": method in METHOD_TABLE and METHOD_TABLE[method].has_rewards,
        "moments": moments(run.folder),
    }


def _text(value: object) -> str:
    """Escape and shorten a text. A long one keeps both ends, since the question and the answer come last."""
    text, half = printable(str(value)), MAX_CHARACTERS // 2
    if len(text) <= MAX_CHARACTERS:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
