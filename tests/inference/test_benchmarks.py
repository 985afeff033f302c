"""The real EvalScope, on a local data set."""

import json
import re
import shlex
from pathlib import Path

import pytest

from swiftrl.cli import main
from tests import tiny
from tests.inference import plain
from tests.inference.test_deploy import deployed
from tests.running import argv, free_port, logged, swiftrl
from tests.trained import SAVED

QUESTIONS = [row["messages"][0]["content"] for row in tiny.rows(6)]


def benchmark(answers):
    Path("qa").mkdir(exist_ok=True)
    rows = [{"question": question, "answer": answer} for question, answer in zip(QUESTIONS, answers, strict=True)]
    tiny.write_jsonl(Path("qa/own.jsonl"), rows)
    settings = {"general_qa": {"local_path": "qa", "subset_list": ["own"], "metric_list": ["Rouge"]}}
    return f"--eval_dataset general_qa --eval_dataset_args {shlex.quote(json.dumps(settings))} --eval_num_proc 4"


def completions(folder):
    (file,) = Path(folder).glob("**/reviews/*/*.jsonl")
    return [row["messages"][-1]["content"] for row in sorted(tiny.read_jsonl(file), key=lambda row: row["index"])]


@pytest.mark.extras
def test_the_score_is_the_one_computed_by_hand_on_an_engine_and_on_a_server(model_folder):
    base = model_folder("qwen2")
    expected = [plain.greedy(plain.load(base), base, plain.inputs(base, tiny.chat(each)), 12) for each in QUESTIONS]
    answers = [text if index % 3 else "zebra" for index, text in enumerate(expected)]
    by_hand = 4 / 6  # ROUGE-L is 1 where the answer is the completion, and 0 where they share no word
    flags = f"{benchmark(answers)} --max_new_tokens 12"
    assert main(shlex.split(f"eval --model {base} {flags} --eval_output_dir own")) == 0
    assert completions("own") == expected
    with deployed(f"--model {base} --infer_backend transformers --served_model_name it") as client:
        assert (
            main(shlex.split(f"eval --eval_url {client.base_url}chat/completions {flags} --eval_output_dir served"))
            == 0
        )
    for folder in ("own", "served"):
        (scores,) = Path(folder).glob("*/scores.json")
        assert json.loads(scores.read_text()) == {"general_qa": pytest.approx(by_hand, abs=1e-4)}


@pytest.mark.extras
def test_during_training_under_zero3_without_held_out_rows(model_folder, rows):
    base = model_folder("qwen2")
    flags = f"{SAVED} {benchmark('abcdef')} --eval_use_evalscope true --max_new_tokens 6 --deepspeed zero3"
    done = swiftrl(argv("sft", base, rows, flags), NPROC_PER_NODE="2")
    assert done.returncode == 0 and "Held-out benchmark/general_qa" in done.stdout, done.stderr[-3000:]
    model = plain.load(base, "out/checkpoint-2")
    assert completions("out") == [plain.greedy(model, base, plain.inputs(base, tiny.chat(q)), 6) for q in QUESTIONS]
    assert logged(Path("out"), "eval_benchmark/general_qa") == logged(Path("out"), "best_metric")


@pytest.mark.extras
def test_an_unknown_benchmark_is_named(model_folder, capsys):
    assert main(f"eval --model {model_folder()} --eval_dataset gsm9k".split()) == 2
    assert re.search("EvalScope failed: .*gsm9k", capsys.readouterr().err)


def test_a_missing_evalscope_or_server_is_said_first(capsys, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *args, **keywords: None)
    for words in (["eval", "--model", "m"], argv("sft", "m", "d", "--eval_use_evalscope true")):
        assert main([*words, "--eval_dataset", "gsm8k"]) == 2 and "pipx install evalscope" in capsys.readouterr().err
    monkeypatch.setattr("shutil.which", lambda *args, **keywords: "evalscope")
    assert main(f"eval --eval_url http://127.0.0.1:{free_port()}/v1 --eval_dataset gsm8k".split()) == 2
    assert "does not answer" in capsys.readouterr().err
