import base64
import io
import json
import random
import shlex
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image

from swiftrl.cli import main
from swiftrl.report import facts
from swiftrl.report.logs import Logged
from tests import tiny, tiny_vision
from tests.running import logged

MARKUP = """</div><script>alert("x")</script><img src=x onerror=alert(1)> {{ 7 * 6 }} $\\frac{ &amp;"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(Path(path).read_text(encoding="utf-8"))
        # Self-contained, and with nothing that runs.
        assert not {tag for tag, _ in self.tags} & {"script", "link", "iframe", "a", "object"}
        assert not [name for _, attributes in self.tags for name in attributes if name.startswith("on")]
        sources = [attributes["src"] for _, attributes in self.tags if "src" in attributes]
        self.images = [Image.open(io.BytesIO(base64.b64decode(source.split("base64,")[1]))) for source in sources]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def run_folder(name, rows, **args):
    Path(name).mkdir(parents=True)
    tiny.write_jsonl(Path(name, "logging.jsonl"), [{"global_step/max_steps": f"{n}/90", **row} for n, row in rows])
    Path(name, "args.json").write_text(json.dumps(args))
    return Path(name).resolve()


def test_a_run_ends_with_its_curves_time_memory_skips_and_samples(trained, seeing, capsys):
    rows = [{"query": f"<image>{MARKUP}", "images": ["wide.png"], "solution": MARKUP}] * 2 + [{MARKUP: 1}]
    data = tiny_vision.write_rows(Path("more"), rows)
    flags = f"--write_report true --log_completions true --strict false --val_dataset {data} --eval_on_start true "
    folder = trained(flags + "--per_device_train_batch_size 2", seeing[0], data, "grpo").parent
    out, page = capsys.readouterr().out, Page(folder / "report.html")
    files = {file.name for file in folder.glob("images/*")}
    assert {"reward.png", "loss.png", "kl.png", "completions_mean_length.png"} <= files
    assert [image.format for image in page.images] == ["PNG"] * len(files) + ["JPEG"] * 2
    assert page.images[-1].size == tiny_vision.IMAGES["wide.png"].size and page.text.count(MARKUP) == 5
    first, last = logged(folder, "eval_reward")
    plan, peak = json.loads((folder / "plan.json").read_text()), max(logged(folder, "memory(GiB)"))
    for words in (
        f"{first:.3f} at step 0 → {last:.3f} at step 2", "finished at step 2", "Step 0, held out", "Step 2, held out",
        f"A step takes {logged(folder, 'step_time')[-1]:.3g} s", f"{peak:.2f} GiB", "rows.jsonl:3",
        f"{sum(plan['memory_gib']['training'].values()):.2f} GiB", out.split("Speed    ")[1].splitlines()[0][1:],
    ):  # fmt: skip
        assert words in page.text


def test_a_crashed_run_and_an_overlay(capsys):
    one = run_folder("out/v2-x", [(n, {"loss": 1 / n}) for n in range(1, 60)], learning_rate=0.1, model=MARKUP, seed=1)
    run_folder("out/v1-x", [])
    other = run_folder("<b>$x^", [(1, {"loss": None, "eval_loss": 2})], learning_rate=0.25, seed=1)
    with (one / "logging.jsonl").open("ab") as log:
        log.write(b'[1]\n\xff\n{"loss": NaN, "global_step/max_steps": "60/90"}\n{"loss": 0.')
    assert main(["report", "out"]) == 0
    assert "not finished: last logged step 60 of 90" in Page(one / "report.html").text
    assert main(["report", "out/v1-x"]) == main(["report", str(one), str(other)]) == 0
    page = Page("comparison.html")
    colours = {colour[:3] for _, colour in page.images[0].getcolors(10**6)}
    assert {(0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)} <= colours and MARKUP in page.text and "<b>$x^" in page.text
    assert "learning_rate0.10.25" in page.text and "seed" not in page.text
    for line, words in (
        ("gone", "is not a folder"),
        ("out/v2-x/images", "holds no run"),
        ("out --output out/v2-x/args.json", "is not a report"),
    ):
        assert main(["report", *shlex.split(line)]) == 2 and words in capsys.readouterr().err


def test_time_is_weighted_by_steps_and_repeated_steps_count_once():
    rows = [(1, 100), (2, 1), (9, 50), (8, 3)]  # the run went back from step 9
    run = Logged.read(run_folder("run", [(step, {"time/train": seconds}) for step, seconds in rows]))
    assert facts.phase_seconds(run) == {"train": pytest.approx((1 * 1 + 6 * 3) / 7)}


@pytest.mark.parametrize("seed", range(4))
def test_no_value_in_a_run_folder_breaks_the_page(seed):
    rng = random.Random(seed)

    def odd(depth=0):
        plain = [None, True, -1, 0, 2.5, 1e308, 10**400, "", MARKUP, "\ud800\0", [], {}]
        return rng.choice(plain + [[odd(1), odd(1)], {"weights": odd(1)}] * 4 if not depth else plain)

    def record(names):
        return {name: odd() for name in names.split()}

    rows = [(n, record("loss eval_loss time/train memory(GiB)")) for n in range(20)]
    folder = run_folder("run", rows, **record("rlhf_type model tuner_type deepspeed command"))
    (folder / "plan.json").write_text(json.dumps({"memory_gib": record("train sync a b c")}))
    for name in ("completions", "skipped_rows", "skipped_steps"):
        lines = [record("step prompt completion reward media split solution reason file") for _ in range(200)]
        tiny.write_jsonl(folder / f"{name}.jsonl", lines)
    assert main(["report", "run"]) == 0 and "Samples" in Page(folder / "report.html").text


def test_a_report_that_fails_does_not_fail_the_run(trained, capsys):
    Path("out/report.html").mkdir(parents=True)
    assert (trained("--write_report true").parent / "finished").exists()
    assert "no report was written" in capsys.readouterr().err
