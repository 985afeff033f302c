"""Best of n, and resuming infer and sample."""

import shlex
from collections import Counter
from pathlib import Path

import pytest
import torch

from swiftrl.cli import main
from swiftrl.data.formats import to_row
from swiftrl.inference.best import best_rows
from swiftrl.inference.results import Results
from swiftrl.options.parser import parse
from tests import tiny
from tests.inference import plain
from tests.running import PLUGIN, argv, swiftrl
from tests.test_recipes import TOOLS

SCORED = f"--external_plugins {PLUGIN} --reward_funcs checksum --reward_timeout 0 --stop_words e t --max_new_tokens 8"
# It ends the process as a kill would, when it meets the fifth row while the file `kill` exists.
KILLING = """
import os, signal, zlib

def killing(completions, solution):
    if "4" in solution and os.path.exists("kill"):
        os.remove("kill")
        os.kill(os.getpid(), signal.SIGKILL)
    return [zlib.crc32(repr(each).encode()) / 2**32 for each in completions]
"""


def sample(model, data, flags=""):
    line = f"sample --model {model} --dataset {data} --num_return_sequences 4 --max_batch_size 8 {SCORED} {flags}"
    return shlex.split(line)


@pytest.mark.parametrize("form", ["messages", "alpaca", "pairs", "tools"])
def test_the_best_completions_train_as_they_are(model_folder, form):
    questions = [row["messages"][0]["content"] for row in tiny.rows(6)]
    columns = {"messages": lambda q: {"messages": tiny.chat(q, "own"), "label": False}}
    columns["alpaca"] = lambda q: {"instruction": q, "input": "", "output": "own", "answer": "own"}
    columns["pairs"] = lambda q: {"prompt": q, "chosen": "own", "rejected": "other"}
    call = [{"role": "tool_call", "content": '{"name": "f", "arguments": {}}'}, {"role": "tool", "content": "1"}]
    columns["tools"] = lambda q: {"messages": tiny.chat(q) + call, "reward": 9}
    Path("tools.jinja").write_text(TOOLS)
    data = tiny.write_jsonl(Path("prompts.jsonl"), list(map(columns[form], questions)))
    assert (
        main(sample(model_folder(), data, "--output_file best.jsonl --n_best_to_keep 1 --chat_template tools.jinja"))
        == 0
    )
    everything, best = (tiny.read_jsonl(Path("sample_output", name, "best.jsonl")) for name in (".completions", ""))
    assert len(everything) == 24 and len(best) > 3
    for row in best:
        group = [each for each in everything if each["messages"][0] == row["messages"][0]]
        finished = [each for each in group if each["finish_reason"] == "stop"]
        assert row["messages"] == max(finished, key=lambda each: each["reward"])["messages"]
        rejected = to_row("", 0, row).rejected
        assert rejected == min(group, key=lambda each: each["reward"])["messages"] and row["reward"] < 1
    for method in ("sft", "dpo"):
        words = argv(
            method,
            model_folder(),
            "sample_output",
            f"--chat_template tools.jinja --strict true --output {method}.jsonl",
        )
        assert main(["data", *words[1:]]) == 0
        assert [row["messages"] for row in tiny.read_jsonl(Path(f"{method}.jsonl"))] == [r["messages"] for r in best]


def test_which_completions_are_kept():
    def kept(flags, *completions):
        line = f"sample --model m --dataset d --reward_funcs format --num_return_sequences {len(completions)} {flags}"
        records = [
            {"response": text, "reward": reward, "finish_reason": "length" if text == "cut" else "stop"}
            | {"messages": tiny.chat("why", text)}
            for text, reward in completions
        ]
        left_out = Counter()
        rows = list(best_rows(records, parse(line.split()), left_out))
        assert len(left_out) == (not rows)
        return [(row["messages"][1]["content"], row.get("rejected_response")) for row in rows] or next(iter(left_out))

    mixed = ("a", 0.5), ("cut", 1), ("b", 0.9), ("b", 0.9), ("c", 0), ("d", None), (" ", 1)
    assert kept("", *mixed) == [("b", "c"), ("a", "c")]
    assert kept("--output_format sft --n_best_to_keep 1", *mixed) == [("b", None)]
    assert kept("--prm_threshold None", ("a", -2), ("b", -1)) == [("b", "a")]
    assert kept("--output_format sft", ("a", 1), ("b", 1)) == [("a", None), ("b", None)]
    assert "score alike" in kept("", ("a", 1), ("b", 1))
    assert "above --reward_threshold" in kept("", ("a", 0), ("cut", 1))
    assert "too easy" in kept("--easy_query_threshold 0.5", ("a", 1), ("b", 0))


@pytest.mark.slow
def test_after_a_kill_the_same_command_writes_the_same_file(model_folder, rows, capsys):
    Path("killing.py").write_text(KILLING)
    words = sample(model_folder(), rows, "--reward_funcs killing.py:killing --dataset_shuffle false --output_dir")
    assert main([*words, "whole"]) == 0
    Path("kill").touch()
    assert swiftrl([*words, "killed"]).returncode == -9
    (partial,) = Path("killed/.completions").glob("*.jsonl")
    assert len(tiny.read_jsonl(partial)) == 16 and not list(Path("killed").glob("*.jsonl"))
    with partial.open("a") as torn:
        torn.write('{"response": "half a li')
    capsys.readouterr()
    assert main([*words, "killed"]) == 0 and "after the 16 completions" in capsys.readouterr().out
    for folder in ("", ".completions"):
        whole, killed = (
            [file.read_bytes() for file in Path(name, folder).glob("*.*") if file.is_file()]
            for name in ("whole", "killed")
        )
        assert whole == killed and len(whole) == 1


def test_only_the_same_command_resumes_and_only_one_at_a_time(model_folder, rows, monkeypatch, capsys):
    line = shlex.split(f"infer --model {model_folder()} --val_dataset {rows} {SCORED} --max_batch_size 2 --result_path")
    assert main([*line, "whole.jsonl"]) == 0
    summary, add = capsys.readouterr().out.split("rows:")[1].split("Completions")[0], Results.add

    def interrupted(results, *batch):
        add(results, *batch)
        if len(results.metrics) == 4:
            assert main([*line, "part.jsonl"]) == 2 and "another command is writing" in capsys.readouterr().err
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Results, "add", interrupted)
        assert main([*line, "part.jsonl"]) == 130
    before = Path("part.jsonl").read_bytes()
    for flags, words in (("--seed 1", "--seed: 42, against 1"), (f"--val_dataset {rows}#7", "the data")):
        assert main([*line, "part.jsonl", *flags.split()]) == 2 and words in capsys.readouterr().err
    assert Path("part.jsonl").read_bytes() == before
    Path("part.jsonl").write_bytes(before[:-9])  # as after a power cut
    assert main([*line, "part.jsonl"]) == 0 and summary in capsys.readouterr().out
    assert Path("part.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    assert main([*line, "part.jsonl"]) == 2 and "holds earlier completions" in capsys.readouterr().err


def test_parts_of_the_rows_and_a_file_that_exists(model_folder, rows, capsys):
    line = (
        f"sample --model {model_folder()} --dataset {rows} --num_return_sequences 1 --max_new_tokens 30 --stop_words e"
    )
    solutions = []
    for part in range(3):
        assert main(f"{line} --data_range {part} 3 --output_file p.jsonl --override_exist_file true".split()) == 0
        solutions += [row["solution"] for row in tiny.read_jsonl(Path("sample_output/.completions/p.jsonl"))]
    assert sorted(solutions) == list("01234567")
    assert main(f"{line} --output_file p.jsonl".split()) == 2 and "--override_exist_file" in capsys.readouterr().err


def test_log_probs_are_those_of_plain_transformers(model_folder, rows):
    line = f"infer --model {model_folder()} --val_dataset {rows}#2 --logprobs true --max_new_tokens 5 --result_path r"
    assert main(line.split()) == 0
    for record in tiny.read_jsonl(Path("r")):
        tokens, prompt = (
            record["logprobs"]["content"],
            plain.inputs(model_folder(), record["messages"][:1])["input_ids"],
        )
        ids = [token["token_id"] for token in tokens]
        logits = plain.logits(plain.load(model_folder()), {"input_ids": torch.cat([prompt, torch.tensor([ids])], 1)})
        expected = logits[0, -len(ids) - 1 : -1].log_softmax(-1)[range(len(ids)), ids]
        assert [token["logprob"] for token in tokens] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
def test_two_processes_write_the_file_of_one(model_folder, rows):
    words = sample(model_folder(), f"{rows}#5", "--output_file")  # so that the last batch is empty on the second rank
    assert main([*words, "one.jsonl"]) == 0
    done = swiftrl([*words, "two.jsonl"], NPROC_PER_NODE="2")
    assert done.returncode == 0 and done.stdout.count("Kept ") == 1, done.stderr[-3000:]
    assert Path("sample_output/one.jsonl").read_bytes() == Path("sample_output/two.jsonl").read_bytes()
