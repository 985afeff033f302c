"""The page: one file with no script, and nothing to fetch. The template escapes every value."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from swiftrl.console import printable
from swiftrl.errors import UserError, require
from swiftrl.options.method_table import METHOD_TABLE
from swiftrl.report import facts
from swiftrl.report.curves import COLOURS, Curve
from swiftrl.report.logs import Logged
from swiftrl.report.samples import moments

GENERATOR = '<meta name="generator" content="swiftrl">'
PART_COLOURS = (*COLOURS, "#f0e442", "#882255", "#332288", "#44aa99", "#999933", "#661100")
MAX_CHARACTERS = 3000


def page(runs: list[Logged], curves: Sequence[Curve]) -> str:
    views = [_view(run) | {"colour": colour} for run, colour in zip(runs, COLOURS, strict=False)]
    differences = facts.differing_flags(runs)
    return rendered("page.html", runs=views, curves=curves, differences=differences, colours=PART_COLOURS)


def rendered(template: str, **values: object) -> str:
    settings = {"autoescape": True, "undefined": StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), **settings)
    templates.filters |= {"base64": lambda data: base64.b64encode(data).decode(), "text": _text}
    return str(templates.get_template(template).render(**values))


def write_page(target: Path, text: str, flag: str, images: Mapping[Path, bytes] = {}) -> None:
    """It replaces only a page of ours."""
    try:
        if target.exists():
            with target.open("rb") as earlier:
                require(GENERATOR.encode() in earlier.read(500), f"{target} is not a report. Give another {flag}.")
        for path, content in {**images, target: text.encode(errors="backslashreplace")}.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            (draft := path.with_name(f".{path.name}")).write_bytes(content)
            draft.replace(path)
    except OSError as error:
        raise UserError(f"{target} cannot be written: {error.strerror}. Give another {flag}.") from None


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
