"""Draw a small picture set: `python examples/vision/make_data.py FOLDER`.

count-*.jsonl asks how many shapes of one colour a picture has, among others. Its rows also have a rejected answer.
find-*.jsonl asks where the only shape of one colour is. move-*.jsonl asks which way a shape goes in a clip.
No held-out picture is trained on.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SIDE, CELL = 256, 64
COLOURS = ["red", "blue", "green", "orange"]


def draw(path: Path, colours: list[str], rng: random.Random) -> list[list[int]]:
    """A circle for each colour, no two touching. Returns their boxes."""
    picture, boxes = Image.new("RGB", (SIDE, SIDE), "white"), []
    for colour, cell in zip(colours, rng.sample(range(16), len(colours)), strict=True):
        size = rng.randint(36, 56)
        x, y = (CELL * place + rng.randint(2, CELL - size - 2) for place in divmod(cell, 4))
        boxes.append([x, y, x + size, y + size])
        ImageDraw.Draw(picture).ellipse(boxes[-1], fill=colour)
    picture.save(path)
    return boxes


def chat(question: str, answer: str) -> list[dict]:
    return [{"role": "user", "content": f"<image>{question}"}, {"role": "assistant", "content": answer}]


def counting_row(path: Path, index: int, rng: random.Random) -> dict:
    asked, other = rng.sample(COLOURS, 2)
    count, others = 1 + index % 5, rng.randint(1, 3)
    draw(path, [asked] * count + [other] * others, rng)
    messages = chat(f"How many {asked} circles are there?", str(count))
    return {"messages": messages, "solution": count, "rejected_response": str(count + others)}


def finding_row(path: Path, index: int, rng: random.Random) -> dict:
    colours = rng.sample(COLOURS, 3)
    objects = {"ref": [f"the {colours[0]} circle"], "bbox": draw(path, colours, rng)[:1]}
    return {"messages": chat("Give the box around <ref-object>.", "<bbox>"), "objects": objects}


def moving_row(folder: Path, name: str, rng: random.Random) -> dict:
    way, colour, top, left = rng.choice(["left", "right"]), rng.choice(COLOURS), rng.randint(0, 200), rng.randint(0, 50)
    frames = [f"pictures/{name}-{index}.png" for index in range(4)]
    for index, frame in enumerate(frames if way == "right" else frames[::-1]):
        picture, x = Image.new("RGB", (SIDE, SIDE), "white"), left + 50 * index
        ImageDraw.Draw(picture).ellipse([x, top, x + 50, top + 50], fill=colour)
        picture.save(folder / frame)
    return {"query": "<video>Which way does the circle move?", "response": way, "videos": [frames]}


if __name__ == "__main__":
    folder, rng = Path(sys.argv[1]), random.Random(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for task, make_row in (("count", counting_row), ("find", finding_row)):
        for split, size in (("train", 200), ("val", 40)):
            names = [f"pictures/{task}-{split}-{index}.png" for index in range(size)]
            rows = [make_row(folder / name, index, rng) | {"images": [name]} for index, name in enumerate(names)]
            (folder / f"{task}-{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for split, size in (("train", 60), ("val", 12)):
        rows = [moving_row(folder, f"move-{split}-{index}", rng) for index in range(size)]
        (folder / f"move-{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
