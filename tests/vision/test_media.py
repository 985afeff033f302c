import base64
import io
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from qwen_vl_utils import fetch_image

from swiftrl.cli import main
from swiftrl.commands.encoding import open_encoder
from swiftrl.data.encode import IGNORED
from swiftrl.data.media import downloads
from swiftrl.data.media.images import measure_image, read_image
from swiftrl.data.media.loader import MediaLoader
from swiftrl.data.media.sources import Source, source_of
from swiftrl.data.media.specs import MediaMeasurer
from swiftrl.data.rows import BadRow
from swiftrl.data.skipped import Skip
from swiftrl.data.splits import read_splits
from swiftrl.data.tokenised import tokenise
from swiftrl.options.parser import parse
from tests import tiny
from tests.running import argv
from tests.tiny_vision import BLOCKS_ONLY, IMAGES, ROWS, noise, write_clip


def saved(image, kind="PNG", **settings):
    image.save(stream := io.BytesIO(), kind, **settings)
    return stream.getvalue()


@pytest.fixture
def load(vision_folder, data, tmp_path):
    """Rows as the trainer gets them, their skips, and the tokenizer."""

    def load(rows, flags="", family="qwen2_vl", method="sft"):
        file = rows if isinstance(rows, str) else tiny.write_jsonl(tmp_path / "data" / "own.jsonl", rows)
        options = parse(
            argv(method, vision_folder(family), file, f"--per_device_train_batch_size 4 --strict false {flags}")
        )
        splits = read_splits(options)
        options, source, encoder = open_encoder(options, splits)
        examples = tokenise(splits.train, encoder, options, splits.skipped, False).dataset
        return (
            MediaLoader(source.multimodal.processing, examples)(list(examples)),
            list(splits.skipped.records()),
            source,
        )

    return load


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if "absent" in self.path else 200)
            self.end_headers()
            for _ in range(30 if "slow" in self.path else 1):
                self.wfile.write(saved(IMAGES["a.png"]))
                time.sleep(0.05 * ("slow" in self.path))

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_every_way_to_give_an_image(load, server, tmp_path, monkeypatch):
    content = saved(IMAGES["a.png"])
    text = base64.b64encode(content).decode()
    for folder in ("root", "."):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, f"in {folder}.png").write_bytes(content)
    monkeypatch.setenv("ROOT_IMAGE_DIR", "root")
    values = [
        "a.png", "in ..png", "in root.png", "data\\a.png", (tmp_path / "in ..png").as_uri(), f"{server}/a.png", text,
        f"data:image/png;base64,{text}", {"bytes": text, "path": "x.png"}, {"bytes": None, "path": "a.png"},
    ]  # fmt: skip
    blocks = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "why"}]
    rows = [{"messages": tiny.chat("<image>why", "no"), "images": [value]} for value in values]
    rows += [{"messages": tiny.chat(blocks, "no")}, {"query": "why", "response": "no", "image": "a.png"}]
    table = [{"query": "<image>why", "response": "no", "images": [{"bytes": content, "path": None}]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), "rows.parquet")

    examples, skips, _ = load(rows)
    assert not skips
    assert main(["data", "--dataset", "data/own.jsonl", "rows.parquet", "--output", "elsewhere/rows.jsonl"]) == 0
    examples += load("rows.parquet")[0] + load("elsewhere/rows.jsonl")[0]
    assert len(examples) == 2 * (len(rows) + 1)
    for example in examples:
        assert example["input_ids"] == examples[0]["input_ids"]
        assert torch.equal(*(e["media"].items[0].inputs["pixel_values"] for e in (example, examples[0])))


def test_downloads_are_bounded(server, monkeypatch):
    with pytest.raises(BadRow, match="HTTP 404") as problem:
        source_of(f"{server}/absent.png?signature=secret")
    assert problem.value.path == f"{server}/absent.png"
    monkeypatch.setenv("SWIFT_TIMEOUT", "0.3")
    with pytest.raises(BadRow, match=r"took over 0\.3 s"):
        source_of(f"{server}/slow.png")
    monkeypatch.delenv("SWIFT_TIMEOUT")
    monkeypatch.setattr(downloads, "MAX_BYTES", 100)
    with pytest.raises(BadRow, match="a download is over"):
        source_of(f"{server}/a.png")


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(palette()), (10, 200, 30)),
        (saved(palette(), transparency=1), (255, 255, 255)),
        (saved(palette(), "GIF", transparency=1), (255, 255, 255)),
        (saved(Image.new("L", (4, 4), 90)), (90, 90, 90)),
        (saved(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (saved(Image.new("LA", (4, 4), (0, 51))), (204, 204, 204)),
        (saved(Image.new("RGBA", (4, 4), (255, 0, 0, 128))), (255, 127, 127)),
        (saved(Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (saved(Image.new("CMYK", (4, 4), (0, 255, 0, 0)), "TIFF", icc_profile=b"broken"), (255, 0, 255)),
        (saved(Image.new("I;16", (4, 4), 100 * 257)), (100, 100, 100)),
        (saved(Image.new("I;16", (4, 4), 100 * 257), "TIFF"), (100, 100, 100)),
        (saved(Image.new("F", (4, 4), 0.2), "TIFF"), (51, 51, 51)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_colours_are_a_viewers(content, colour):
    assert read_image(Source("", content)).getpixel((1, 1)) == pytest.approx(colour, abs=1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_turned_image_is_upright(kind):
    stored, exif = Image.new("RGB", (64, 32)), Image.Exif()
    stored.paste("white", (0, 0, 32, 32))
    exif[274] = 6  # the left side is the top
    source = Source("", saved(stored, kind, exif=exif))
    shown = read_image(source)
    assert measure_image(source) == shown.size == (32, 64)
    assert shown.getpixel((16, 8))[0] > 240 > 15 > shown.getpixel((16, 56))[0]


def test_bad_media_are_skipped_before_training_with_their_paths(load):
    image = noise(64, 64, 0)
    files = {
        "half.jpg": saved(image, "JPEG")[:1500],
        "half.png": saved(image)[:5000],
        "page.png": b"<html>",
        "empty.png": b"",
        "huge.png": saved(Image.new("1", (9000, 9000))),
        "strip.png": saved(Image.new("RGB", (1000, 2))),
    }
    for name, content in files.items():
        Path("data", name).write_bytes(content)
    Path("data/list.m3u8").write_text("ffconcat version 1.0\nfile data/long.mkv\n")
    rows = [ROWS[0], *(ROWS[0] | {"images": [name]} for name in [*files, "absent.png"])]
    rows += [ROWS[4] | {"videos": [name]} for name in ("page.png", "list.m3u8", ["a.png", "absent.png"])]
    examples, skips, _ = load(rows, "--dataset_num_proc 2")
    assert len(examples) == 1
    assert [Path(skip["path"]).name for skip in skips] == [*files, "absent.png", "page.png", "list.m3u8", "absent.png"]
    assert "80 million pixels" in skips[4]["reason"]


def test_the_cache_notices_a_changed_image(load):
    def length():
        return len(load([ROWS[0]], "--load_from_cache_file true")[0][0]["input_ids"])

    before = length()
    noise(32, 16, 0).save("data/a.png")
    assert length() == before + 4


def test_tags(load, capsys):
    def row(*contents):
        return {"messages": [{"role": "system", "content": "s"}, *tiny.chat(*contents)], "images": ["a.png", "b.png"]}

    rows = [row("why<image>", "no"), row("<image><image><image>", "no"), row("<image>a", "no", "<image>b")]
    examples, skips, source = load([*rows, row("<|image_pad|>", "no")])
    one = "<|vision_start|><|image_pad|><|vision_end|>"
    texts = [
        source.readable(example["input_ids"]).partition("user\n")[2].partition("<|im_end|>")[0] for example in examples
    ]
    assert texts == [f"{one}why{one}", f"{one}{one}<image>", f"{one}a"]
    assert len(examples[2]["media"].items) == 1
    assert "more <|image_pad|> placeholders" in skips[0]["reason"]
    assert "own.jsonl:2 has more <image> tags" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "llava"])
def test_only_completions_are_learnt_wherever_the_images_stand(family, load):
    places = ["<image>why", "why<image>", "<image>", "a <image> b", " <image>\nwhy "]
    rows = [
        {"messages": tiny.chat(first, "yes", second, "red cat"), "images": ["a.png", "wide.png"]}
        for first in places
        for second in places
    ]
    examples, skips, source = load(rows, family=family)
    assert not skips
    for example in examples:
        learnt = source.tokenizer.decode([label for label in example["labels"] if label != IGNORED])
        assert learnt.replace(" ", "") == "yes<|im_end|>redcat<|im_end|>"
    assert 2 not in load(rows[:1], "--loss_scale all", family)[0][0]["labels"]


@pytest.mark.parametrize(
    ("method", "strategy"),
    [("sft", "left"), ("sft", "right"), ("sft", "proportional"), ("dpo", "left"), ("grpo", "left"), ("sft", "delete")],
)
def test_length_counts_media_and_truncation_leaves_them_whole(method, strategy, load):
    rng, rows = random.Random(0), []
    for _ in range(40):
        question = "<image>".join(tiny.sentence(rng, 0, 12) for _ in range(3))
        row = {"messages": tiny.chat(question, tiny.sentence(rng, 1, 12)), "rejected_response": "why not"}
        rows.append(row | {"images": rng.choices(list(IMAGES), k=2)})
    name = "prompt" if method == "grpo" else "input_ids"

    def longest(example):
        return max(len(example[name]), len(example.get("rejected_ids", [])))

    whole, _, _ = load(rows, method=method)
    cut, skips, _ = load(rows, f"--max_length 48 --truncation_strategy {strategy}", method=method)
    kept = [example for line, example in enumerate(whole, 1) if line not in {skip["line"] for skip in skips}]
    assert len(cut) > 3
    assert any(len(example[name]) > 48 for example in kept) == (strategy != "delete")
    for before, after in zip(kept, cut, strict=True):
        assert longest(after) == min(48, longest(before))
        assert [token for token in after[name] if token in (2, 4, 5)] == [t for t in before[name] if t in (2, 4, 5)]


def test_sizes_are_qwen_vl_utils(tmp_path):
    rng = random.Random(0)
    for _ in range(25):
        image, tokens = noise(rng.randint(20, 600), rng.randint(20, 600), 0), rng.randint(30, 200)
        variables = rng.choice([{"MAX_PIXELS": tokens * 784 + 5}, {"IMAGE_MAX_TOKEN_NUM": tokens, "MAX_PIXELS": 1}])
        [ours] = MediaMeasurer(variables, None, 28).image(saved(image)).read()
        assert numpy.array_equal(ours, fetch_image({"image": image, "max_pixels": tokens * 784}))


def test_size_settings():
    content = saved(Image.new("RGB", (400, 200)))
    assert MediaMeasurer({}, 20000, None).image(content).size == (200, 100)
    assert MediaMeasurer({"MAX_PIXELS": 20000}, None, None).image(content).size == (200, 100)
    assert MediaMeasurer({}, 20000, 28).image(content).size == (196, 112)
    assert MediaMeasurer({"MIN_PIXELS": 320000}, None, 20).image(content).size == (800, 400)
    assert MediaMeasurer({"IMAGE_MAX_TOKEN_NUM": 2}, None, 20).for_row({"max_pixels": 20000}).image(content).size == (
        200,
        100,
    )


@pytest.mark.parametrize(
    ("variables", "count", "size"),
    [
        ({}, 10, (160, 80)),
        ({"FPS": 1}, 4, (160, 80)),
        ({"FPS": 0.1, "FPS_MIN_FRAMES": 6}, 6, (160, 80)),
        ({"FPS": 100}, 50, (160, 80)),
        ({"FPS_MAX_FRAMES": 7, "VIDEO_MAX_PIXELS": 3200}, 6, (80, 40)),
        ({"FRAME_FACTOR": 4, "VIDEO_TOTAL_PIXELS": 12800}, 8, (80, 40)),
    ],
)
def test_frames(variables, count, size, tmp_path):
    """Five seconds of H.264, in which frame n has the grey 5n."""
    frames = [Image.new("RGB", (160, 80), (5 * index,) * 3) for index in range(50)]
    plan = MediaMeasurer(variables, None, 10).video(write_clip(tmp_path / "clip.mp4", frames, 10, "libx264", "yuv420p"))
    greys = [frame.getpixel((5, 5))[0] for frame in plan.read()]
    assert greys == pytest.approx(5 * numpy.linspace(0, 49, count).round(), abs=2.4)
    assert plan.size == size


@pytest.mark.parametrize(
    ("family", "flags", "expected"),
    [
        ("qwen2_vl", "", "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(100,200),(500,1000)<|box_end|>"),
        ("qwen2_5_vl", "--max_pixels 1280", "<|box_start|>(4,6),(20,32)<|box_end|>"),
        ("qwen2_5_vl", "--norm_bbox norm1000", "(100,200),(500,1000)"),
        ("qwen3_vl", """--model_kwargs '{"qwenvl_bbox_format": "new"}'""", "cat[100, 200, 500, 1000]"),
        ("internvl", "", "<ref>cat</ref><box>[[100, 200, 500, 1000]]</box>"),
        ("idefics3", "", "cat[(100,200),(500,1000)]"),
    ],
)
def test_grounding(family, flags, expected, load):
    Image.new("RGB", (100, 80)).save("data/scene.png")
    row = {"messages": tiny.chat("<image><image>find", "<ref-object><bbox>"), "images": ["a.png", "scene.png"]}
    forms = [{"bbox": [[50, 16, 10, 80]]}, {"bbox": [[0.1, 0.2, 0.5, 1]], "bbox_type": "norm1"}]
    forms += [{"bbox": [[1, 2, 3]]}, {"bbox": []}, {"bbox": [[1, 2]], "image_id": [2]}]
    examples, skips, source = load(
        [row | {"objects": {"ref": ["cat"], "image_id": [1]} | form} for form in forms], flags, family
    )
    assert [expected in source.readable(example["input_ids"]) for example in examples] == [True, True]
    assert [skip["line"] for skip in skips] == [3, 4, 5]


def test_a_rejected_conversation_keeps_its_own_image(load):
    def side(name):
        return tiny.chat([{"type": "image", "image": name}, {"type": "text", "text": "why"}], "no")

    [pair], _, _ = load([{"chosen": side("a.png"), "rejected": side("b.png")}], method="dpo")
    assert [Path(pair[name].labels[0]).name for name in ("media", "rejected_media")] == ["a.png", "b.png"]


@pytest.mark.parametrize("template", [tiny.CHATML, BLOCKS_ONLY])
def test_a_template_that_writes_no_placeholder_for_a_clip_gets_one(template, load):
    Path("own.jinja").write_text(template.replace("<image>", "<|image_pad|>"))
    [example], _, source = load([ROWS[5]], "--chat_template own.jinja")
    assert "<|vision_start|><|video_pad|><|vision_end|>" in source.readable(example["input_ids"])
    assert [item.modality for item in example["media"].items] == ["video", "image"]


def test_processor_settings_beat_the_processors_defaults(load):
    row = ROWS[0] | {"images": ["wide.png"]}
    flags = ["", """--processor_kwargs '{"crop_to_patches": false}'"""]
    assert [load([row], each, "internvl")[0][0]["input_ids"].count(2) for each in flags] == [12, 4]


def test_ranks_keep_only_the_rows_that_all_could_read(load, monkeypatch):
    """The other rank lost the first row."""
    other = iter([[0], [Skip(str(Path("data/own.jsonl").absolute()), 1, "a download failed", True)]])
    monkeypatch.setattr("accelerate.utils.gather_object", lambda own: own + next(other))
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    examples, skips, _ = load(ROWS[:2])
    assert ([example["media"].line for example in examples], [skip["line"] for skip in skips]) == ([2], [1])


def test_swiftrl_data_shows_media_briefly(vision_folder, data, capsys):
    assert main(["data", "--dataset", data, "--model", vision_folder()]) == 0
    printed = capsys.readouterr().out
    assert "media    images, videos" in printed
    assert "<|vision_start|><|image_pad|><|vision_end|>how is the cat" in printed
