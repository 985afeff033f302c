"""Groups of completions from early and late in a run, out of completions.jsonl."""

import io
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageOps

from swiftrl.report.logs import Record, numbers, records

GROUPS, COMPLETIONS, IMAGES = 3, 8, 4
THUMBNAIL = (240, 240)


@dataclass(frozen=True)
class Part:
    """A completion, or a stretch of a multi-turn episode."""

    text: str
    is_marked: bool = False  # the trained tokens of an episode are
    is_rewound: bool = False  # the template rendered the history anew before it


@dataclass(frozen=True)
class Group:
    prompt: str
    solution: object
    images: list[tuple[str, bytes | None]]  # a name, and a JPEG if it could be read
    completions: list[tuple[list[Part], float | None, dict[str, float]]]  # with its reward, and each reward's score
    more: int  # the number of completions that are not shown


@dataclass(frozen=True)
class Moment:
    title: str
    groups: list[Group]


def moments(folder: Path) -> list[Moment]:
    """Return the first and last evaluation, which share their prompts, or else the first and last training rollout."""
    ends: dict[bool, list[Record]] = defaultdict(list)
    for entry in records(folder / "completions.jsonl"):
        if all(isinstance(entry.get(name), list) and entry[name] for name in ("prompt", "completion", "step")):
            kept = ends[_at(entry, "split", 0) == "eval"]
            kept[1:] = [entry]
    held_out = len(ends[True]) == 2 or not ends[False]
    split = "held out" if held_out else "training"
    return [Moment(f"Step {entry['step'][0]}, {split}", _groups(entry)) for entry in ends[held_out]]


def _at(entry: Record, name: str, index: int) -> object:
    values = entry.get(name)
    return values[index] if isinstance(values, list) and index < len(values) else None


def _groups(entry: Record) -> list[Group]:
    indices = defaultdict(list)
    for index, prompt in enumerate(entry["prompt"]):
        media = _at(entry, "media", index)
        indices[str(prompt), tuple(map(str, media)) if isinstance(media, list) else ()].append(index)
    chosen = sorted(indices)[:: max(1, len(indices) // GROUPS)][:GROUPS]
    return [
        Group(
            prompt,
            _at(entry, "solution", indices[prompt, media][0]),
            [(Path(name).name, thumbnail(name)) for name in media[:IMAGES]],
            [_completion(entry, index) for index in indices[prompt, media][:COMPLETIONS]],
            max(0, len(indices[prompt, media]) - COMPLETIONS),
        )
        for prompt, media in chosen
    ]


def _completion(entry: Record, index: int) -> tuple[list[Part], float | None, dict[str, float]]:
    scores = numbers({name: _at(entry, name, index) for name in entry.keys() - {"step", "advantages", "solution"}})
    episode = _at(entry, "episode", index)
    parts = [
        Part(str(part.get("text")), bool(part.get("trained")), "from_token" in part)
        for part in (episode if isinstance(episode, list) else ())
        if isinstance(part, dict)
    ]
    error = _at(entry, "error", index) if episode is not None else None
    parts = parts or [Part(f"The episode failed: {error}" if error else str(_at(entry, "completion", index)))]
    return parts, scores.pop("reward", None), dict(sorted(scores.items()))


def thumbnail(name: str) -> bytes | None:
    """Return a JPEG thumbnail of a local image file, or None. Nothing is downloaded."""
    with suppress(OSError, ValueError, Image.DecompressionBombError):
        if Path(name).is_file():
            with Image.open(name, formats=("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")) as image:
                small = ImageOps.exif_transpose(image).convert("RGB")
            small.thumbnail(THUMBNAIL)
            small.save(stream := io.BytesIO(), "JPEG", quality=85)
            return stream.getvalue()
    return None
