import os
import subprocess
import sys

from swiftrl.cli import main
from tests import tiny
from tests.data.reading import write

RECORDS = [{"instruction": "say", "input": "the cat", "output": "the cat", "id": "\x1b[2J"}] * 10 + [
    {"instruction": "x"}
]


def test_without_a_model_it_needs_no_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "swiftrl", "data", "--output", "out.jsonl"]
    done = subprocess.run([*command, "--dataset", write("rows.parquet", RECORDS)], capture_output=True, text=True)
    assert done.returncode == 0
    assert not {"torch", "transformers"} & {line.split()[-1] for line in done.stderr.splitlines()}
    for fact in (
        "Alpaca",
        "11 read",
        "10 kept for training, 1 skipped",
        "no assistant message",
        "rows.parquet:11",
        "id: not",
    ):
        assert fact in done.stdout
    assert "\x1b" not in done.stdout
    assert (
        tiny.read_jsonl(tmp_path / "out.jsonl")
        == [{"messages": tiny.chat("say\nthe cat", "the cat"), "id": "\x1b[2J"}] * 10
    )


def test_with_a_model_it_marks_what_is_learnt_and_drops_what_is_too_long(model_folder, tmp_path, capsys):
    rows = [
        {"query": "the cat", "response": "the cat", "rejected": "a dog"},
        {"query": "a " * 99, "response": "b", "rejected": "c"},
    ]
    line = ["data", "--dataset", write("rows.jsonl", rows), "--model", model_folder(), "--max_length", "50"]
    assert main([*line, "--rlhf_type", "dpo", "--output", "out.jsonl"]) == 0
    shown = capsys.readouterr().out
    assert "user\nthe cat<|im_end|>\n<|im_start|>assistant\n[[the cat<|im_end|>]]" in shown
    assert "[[a dog<|im_end|>]]" in shown
    assert "1 x it is longer than --max_length 50 (first at rows.jsonl:2)" in shown
    assert "#" * 40 + " 1" in shown
    assert len(tiny.read_jsonl(tmp_path / "out.jsonl")) == 1
    assert main([*line, "--rlhf_type", "grpo"]) == 0
    assert "1 truncated" in capsys.readouterr().out


def test_spaced_cells_in_an_ascii_locale(tmp_path):
    (tmp_path / "rows.csv").write_text('query, response\nwho, "Zo\u00eb, of course"\n', encoding="utf-8")
    command = [sys.executable, "-m", "swiftrl", "data", "--dataset", "rows.csv"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert r"assistant 'Zo\xeb, of course'" in done.stdout
