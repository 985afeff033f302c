"""The paired comparison."""

import random
import shlex
from pathlib import Path

import pytest
import transformers as hf

from swiftrl.cli import main
from swiftrl.inference.comparison import difference, t_quantile
from tests import tiny
from tests.running import PLUGIN

SCORED = f"--external_plugins {PLUGIN} --reward_funcs checksum digits --reward_timeout 0 --max_new_tokens 6"


def compared(line, folder="comparison"):
    assert main(shlex.split(f"compare {line} --output_dir {folder}")) == 0
    return {(row["label"], row["metric"]): row for row in tiny.read_jsonl(Path(folder, "comparison.jsonl"))}


def test_two_adapters_load_their_base_once_and_each_answers_as_in_infer(trained, rows, model_folder, monkeypatch):
    first = trained("--lora_bias all --modules_to_save embed_tokens", model_folder("qwen2"), out="first")
    second = trained("--init_weights pissa --system no", model_folder("qwen2"), out="second")
    more = tiny.write_jsonl(Path("more.jsonl"), tiny.rows(3, seed=5))
    flags, load, loads = (
        f"--val_dataset {rows} {more} {SCORED} --num_generations 2",
        hf.PreTrainedModel.from_pretrained,
        [],
    )
    with monkeypatch.context() as patch:
        counting = classmethod(lambda *args, **keywords: loads.append(1) or load.__func__(*args, **keywords))
        patch.setattr(hf.PreTrainedModel, "from_pretrained", counting)
        result = compared(f"{first} {second} {flags}")
        compared(f"{second} {first} {flags}", "swapped")
    assert len(loads) == 2
    for name, other, checkpoint in (("before", "after", first), ("after", "before", second)):
        assert main(shlex.split(f"infer --adapters {checkpoint} {flags} --result_path {name}.jsonl")) == 0
        files = f"{name}.jsonl", f"comparison/{name}.jsonl", f"swapped/{other}.jsonl"
        assert len({Path(file).read_bytes() for file in files}) == 1
    assert compared("before.jsonl after.jsonl", "from_files") == result
    before, after = (
        [row["rewards/digits"] for row in tiny.read_jsonl(Path(f"{name}.jsonl"))] for name in ("before", "after")
    )
    own = result["more", "rewards/digits"]
    assert own["rows"] == 3 and own["change"] == pytest.approx((sum(after[16:]) - sum(before[16:])) / 6)
    assert result["", "reward"]["won"] + result["", "reward"]["lost"] == 11


def test_against_itself_and_against_its_base(trained, rows, model_folder):
    checkpoint, flags = trained("--tuner_type full --system no"), f"--val_dataset {rows} {SCORED} --temperature 1"
    for row in compared(f"{checkpoint} {checkpoint} {flags}").values():
        assert (row["change"], row["margin"], row["won"], row["lost"], row["verdict"]) == (0, 0, 0, 0, "the same")
    assert compared(f"{checkpoint} {flags}", "base")["", "reward"]["change"] != 0
    assert main(shlex.split(f"infer --model {model_folder()} --system no {flags} --result_path base.jsonl")) == 0
    assert Path("base.jsonl").read_bytes() == Path("base/before.jsonl").read_bytes()


@pytest.mark.parametrize(("count", "kind"), [(5, "normal"), (30, "normal"), (60, "binary"), (300, "binary")])
def test_the_interval_covers_the_true_difference_95_times_in_100(count, kind):
    rng, covered = random.Random(count), 0

    def row():
        level = rng.uniform(0.1, 0.8)  # rows differ far more than the two models do
        if kind == "normal":
            return level + rng.gauss(0, 0.05), level + 0.1 + rng.gauss(0, 0.05)
        return float(rng.random() < level), float(rng.random() < level + 0.1)

    for _ in range(2000):
        found = difference("", "reward", [row() for _ in range(count)])
        covered += abs(found.change - 0.1) <= found.margin
    assert covered / 2000 == pytest.approx(0.95, abs=0.015)


def test_students_quantiles_and_too_few_rows():
    published = {1: 12.706, 4: 2.776, 5: 2.571, 10: 2.228, 30: 2.042, 1000: 1.962}
    assert {freedom: t_quantile(freedom) for freedom in published} == pytest.approx(published, abs=0.007)
    assert [difference("", "", [(0, 1)] * count).verdict for count in (1, 5, 6)] == ["not clear", "not clear", "better"]
    assert difference("", "", [(1, 0)] * 9).verdict == "worse"


def results(name, questions, text="a", score=1):
    records = [{"response": text, "messages": tiny.chat(each, text), "reward": score} for each in questions]
    return tiny.write_jsonl(Path(name), records)


def test_completions_stay_text_and_rows_are_paired_in_any_order():
    text = "</div><script>alert(1)</script>{{ 7 * 6 }}"
    compared(f"{results('a.jsonl', ['<b>', 'y'], text, 0)} {results('b.jsonl', ['y', '<b>'])}")
    page = Path("comparison/comparison.html").read_text()
    assert "<script" not in page and "<b>" not in page and "&lt;script&gt;alert(1)&lt;/script&gt;{{ 7 * 6 }}" in page
    assert "Won: 2 rows" in page


def test_neither_a_datas_column_nor_a_sum_of_other_rewards_passes_for_a_score(model_folder):
    data = tiny.write_jsonl(Path("data.jsonl"), [row | {"reward": 1} for row in tiny.rows(2)])
    line = f"{model_folder()} {model_folder()} --val_dataset {data} --metric acc --max_new_tokens 2"
    assert list(compared(line)) == [("", "acc")]
    first = {"response": "a", "messages": tiny.chat("q", "a"), "rewards/x": 1, "reward": 1}
    (
        tiny.write_jsonl(Path("a.jsonl"), [first]),
        tiny.write_jsonl(Path("b.jsonl"), [first | {"rewards/y": 1, "reward": 2}]),
    )
    assert list(compared("a.jsonl b.jsonl", "files")) == [("", "rewards/x")]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a.jsonl other.jsonl", "answer different rows: they have 2 and 2, and share 1"),
        ("a.jsonl unscored.jsonl", "no row has a score on both sides"),
        ("a.jsonl torn.jsonl", "torn.jsonl:3"),
        ("a.jsonl data.jsonl", "has no `response`"),
        ("a.jsonl absent.jsonl", "is not a file"),
        ("a.jsonl", "a second file"),
        ("a.jsonl a.jsonl --reward_funcs accuracy", "compared by the scores in them"),
        ("a b c", "takes two"),
        ("a b --val_dataset data.jsonl", "needs rows and a score"),
        ("a --val_dataset data.jsonl --metric acc", "does not record its base"),
    ],
)
def test_mistakes(line, words, capsys):
    for name, questions, score in (("a", "xy", 1), ("other", "xz", 1), ("unscored", "xy", None)):
        results(f"{name}.jsonl", questions, score=score)
    Path("torn.jsonl").write_text(Path("a.jsonl").read_text() + '{"response": "a')
    tiny.write_jsonl(Path("data.jsonl"), tiny.rows(2))
    assert main(["compare", *line.split()]) == 2 and words in capsys.readouterr().err
