"""Groups of replies from early and late in a run, out of completions.jsonl."""

import io
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from swiftrl.report.logs import Record, numbers, records

GROUPS, REPLIES, IMAGES = 3, 8, 4
THUMBNAIL = (240, 240)


@dataclass(frozen=True)
class Group:
    prompt: str
    solution: Any
    images: list[tuple[str, bytes | None]]  # a name, and a JPEG if it could be read
    replies: list[tuple[str, float | None, dict[str, float]]]  # the text, its reward, and each reward's score
    more: int


@dataclass(frozen=True)
class Moment:
    title: str
    groups: list[Group]


def moments(folder: Path) -> list[Moment]:
    """The first and the last evaluation, which answer the same prompts, or else training's first and last rollout."""
    ends: dict[bool, list[Record]] = defaultdict(list)
    for entry in records(folder / "completions.jsonl"):
        if all(isinstance(entry.get(name), list) and entry[name] for name in ("prompt", "completion", "step")):
            kept = ends[_at(entry, "split", 0) == "eval"]
            kept[1:] = [entry]
    held_out = len(ends[True]) == 2 or not ends[False]
    return [
        Moment(f"Step {e['step'][0]}, {'held out' if held_out else 'training'}", _groups(e)) for e in ends[held_out]
    ]


def _at(entry: Record, name: str, place: int) -> Any:
    values = entry.get(name)
    return values[place] if isinstance(values, list) and place < len(values) else None


def _groups(entry: Record) -> list[Group]:
    places = defaultdict(list)
    for place, prompt in enumerate(entry["prompt"]):
        media = _at(entry, "media", place)
        places[str(prompt), tuple(map(str, media)) if isinstance(media, list) else ()].append(place)
    chosen = sorted(places)[:: max(1, len(places) // GROUPS)][:GROUPS]
    return [
        Group(
            prompt,
            _at(entry, "solution", places[prompt, media][0]),
            [(Path(name).name, _thumbnail(name)) for name in media[:IMAGES]],
            [_reply(entry, place) for place in places[prompt, media][:REPLIES]],
            max(0, len(places[prompt, media]) - REPLIES),
        )
        for prompt, media in chosen
    ]


def _reply(entry: Record, place: int) -> tuple[str, float | None, dict[str, float]]:
    scores = numbers({name: _at(entry, name, place) for name in entry.keys() - {"step", "advantages", "solution"}})
    return str(_at(entry, "completion", place)), scores.pop("reward", None), dict(sorted(scores.items()))


def _thumbnail(name: str) -> bytes | None:
    """Of a file on this machine. Nothing is downloaded."""
    with suppress(OSError, ValueError, Image.DecompressionBombError):
        if Path(name).is_file():
            with Image.open(name, formats=("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")) as image:
                small = ImageOps.exif_transpose(image).convert("RGB")
            small.thumbnail(THUMBNAIL)
            small.save(stream := io.BytesIO(), "JPEG", quality=85)
            return stream.getvalue()
    return None
