import io
import json
import math
import random
import shlex
import sys
import zlib
from datetime import datetime
from functools import partial
from itertools import combinations
from pathlib import Path
from unittest.mock import Mock

import numpy
import pytest
import transformers as hf

from swiftrl.cli import main
from swiftrl.console import printable
from swiftrl.inference.results import Results
from swiftrl.inference.scores import Scores, pass_at
from swiftrl.options.parser import parse
from tests import tiny
from tests.inference import plain
from tests.running import PLUGIN

SYSTEM = [{"role": "system", "content": "the blue mat"}]


def infer(flags, result="result.jsonl"):
    assert main(shlex.split(f"infer --use_cpu true --max_new_tokens 8 --result_path {result} {flags}")) == 0
    return tiny.read_jsonl(Path(result))


@pytest.mark.parametrize(("family", "flags"), [("llama", ""), ("llama", "--tuner_type full"), ("hybrid", "")])
def test_greedy_completions_are_those_of_plain_transformers(trained, model_folder, rows, family, flags):
    base = model_folder(family)
    checkpoint = trained(f"{flags} --system 'the blue mat'", base)
    results = infer(f"{'--model' if flags else '--adapters'} {checkpoint} --val_dataset {rows} --max_batch_size 3")
    model = plain.load(checkpoint) if flags else plain.load(base, checkpoint)
    for result, row in zip(results, tiny.rows(8), strict=True):
        question, completion = SYSTEM + row["messages"][:1], row["messages"][1]["content"]
        assert result["response"] == plain.greedy(model, base, plain.inputs(base, question), 8)
        assert result["messages"] == [*question, {"role": "assistant", "content": result["response"]}]
        assert (result["labels"], result["solution"]) == (completion, row["solution"])
    before = infer(f"--model {base} --val_dataset {rows} --system 'the blue mat'", "before.jsonl")
    assert [row["response"] for row in before] != [row["response"] for row in results]


def test_also_about_images_in_a_batch_and_in_a_chat(trained, seeing, monkeypatch, capsys):
    base, data = seeing
    checkpoint = trained("--freeze_vit false", base, data)
    model, results = plain.load(base, checkpoint), infer(f"--adapters {checkpoint} --val_dataset {data}")
    expected = [
        plain.greedy(model, base, plain.about_an_image(base, name, "how is the cat"), 8) for name in ("a.png", "b.png")
    ]
    assert [row["response"] for row in results[:2]] == expected and expected[0] != expected[1]
    assert results[0]["images"] == [str(Path("data/a.png").resolve())]
    monkeypatch.setattr(
        sys, "stdin", io.StringIO("<image>how is the cat\ngone.png\n<image>how is the cat\n'data/b.png'\n")
    )
    assert [row["response"] for row in infer(f"--adapters {checkpoint}", "chat.jsonl")] == expected[1:]
    assert "a media file is missing" in capsys.readouterr().err


def test_a_chat_remembers_streams_and_forgets_what_does_not_fit(model_folder, monkeypatch, capsys):
    base, long = model_folder(), "1" * 120
    typed = ["a cat", "", "the dog\\", "ran", "clear", "why", "2" * 300, long, long, "exit", "unread"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(typed)))
    results, model = infer(f"--model {base}"), plain.load(base)
    questions = [[m["content"] for m in row["messages"][::2]] for row in results]
    assert questions == [["a cat"], ["a cat", "the dog\nran"], ["why"], ["why", long], [long]]
    out, err = capsys.readouterr()
    for row in results:
        assert row["response"] == plain.greedy(model, base, plain.inputs(base, row["messages"][:-1]), 8)
    assert out.endswith("".join(printable(row["response"]) + "\n\n" for row in results))
    assert "that message is left out" in err and "its beginning is forgotten" in err


def test_scores_their_errors_and_batches_that_change_nothing(model_folder, rows, capsys):
    judge = tiny.classifier(Path("judge"))
    line = f"--model {model_folder()} --val_dataset {rows} --num_generations 4 --external_plugins {PLUGIN} "
    line += (
        f"--reward_funcs checksum --reward_model {judge} --reward_weights 2 1 --pass_threshold 0.7 --reward_timeout 0"
    )
    results = infer(line)
    shown = {words[0]: words[1::2] for text in capsys.readouterr().out.splitlines() if "+/-" in (words := text.split())}
    scores = numpy.array([zlib.crc32(row["response"].encode()) / 2**32 for row in results]).reshape(8, 4)
    assert len(set(scores.flat)) > 24
    for name, by_row in (("rewards/checksum", scores.mean(1)), ("rewards/checksum/pass@4", (scores >= 0.7).any(1))):
        assert shown[name] == [f"{by_row.mean():.3f}", f"{by_row.std(ddof=1) / 8**0.5:.3f}"]
    rater = hf.AutoModelForSequenceClassification.from_pretrained(judge)
    for row in results[:3]:
        given = tiny.tokenizer().apply_chat_template(row["messages"], return_tensors="pt")
        assert row["reward"] == pytest.approx(2 * row["rewards/checksum"] + plain.logits(rater, given).item(), abs=1e-4)
    for place, flags in enumerate(("--max_batch_size 1 --stream true", "--reward_timeout 60 --reward_num_workers 2")):
        again = infer(f"{line} {flags}", f"{place}.jsonl")
        assert [row["rewards/checksum"] for row in again] == list(scores.flat)


def test_a_models_own_sampling_holds_unless_it_would_make_a_group_one_completion(rows):
    model = tiny.model("qwen2")
    model.generation_config = hf.GenerationConfig(do_sample=True, top_k=1, top_p=0.001, temperature=0.7)
    model.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    line = f"--model model --val_dataset {rows}#2"
    assert infer(line) == infer(f"{line} --temperature 0", "greedy.jsonl")
    several = infer(f"{line} --num_generations 4", "several.jsonl")
    assert len({row["response"] for row in several}) == 8
    assert several == infer(f"{line} --num_generations 4 --temperature 0.7 --top_k 0 --top_p 1", "given.jsonl")


def test_pass_at_k_counts_every_draw_and_leaves_out_the_unscored():
    rng = random.Random(0)
    for _ in range(50):
        passes = [rng.random() < 0.4 for _ in range(rng.randint(1, 7))]
        k = rng.randint(1, len(passes))
        assert pass_at(k, len(passes), sum(passes)) == pytest.approx(
            numpy.mean(list(map(any, combinations(passes, k))))
        )
    scores = Scores(2, 1.0)
    for group in ([1, 0], [math.nan, 0], [math.nan, math.nan]):
        scores.add([{"r": value} for value in group], ["r"])
    expected = {"r": 0.25, "r/stderr": 0.25, "r/pass@1": 0.25, "r/pass@1/stderr": 0.25, "r/pass@2": 1}
    assert scores.metrics() == pytest.approx(expected)


def test_completions_are_kept_when_a_reward_fails(model_folder, rows, capsys):
    Path("late.py").write_text("def late(completions, solution):\n    return [1 / (int(s) - 5) for s in solution]\n")
    line = f"infer --model {model_folder()} --val_dataset {rows} --reward_funcs late.py:late --reward_timeout 0 "
    line += "--max_new_tokens 4 --max_batch_size 2 --result_path r.jsonl"
    assert main(line.split()) == 2 and "ZeroDivisionError" in capsys.readouterr().err
    assert ["reward" in row for row in tiny.read_jsonl(Path("r.jsonl"))] == [True] * 4 + [False] * 2
    assert main(line.split()) == 2 and "Resume   after the 4 completions" in capsys.readouterr().out
    results = infer(line.removeprefix("infer") + " --reward_on_error skip --result_path s.jsonl", "s.jsonl")
    assert [row["reward"] is None for row in results] == [place == 5 for place in range(8)]


def test_commands_that_start_in_one_second_write_files_of_their_own(monkeypatch):
    monkeypatch.setattr("swiftrl.inference.results.datetime", Mock(now=lambda: datetime(2030, 1, 2, 3, 4, 5)))
    opened = partial(Results, Path("result/model/infer_result"), None, None)
    first, second = opened(), opened()  # side by side, before either has a completion
    first.add([{"response": "1"}])
    second.add([{"response": "2"}])
    opened().add([{"response": "3"}])
    assert {path.name: tiny.read_jsonl(path) for path in Path("result/model/infer_result").iterdir()} == {
        "20300102-030405.jsonl": [{"response": "1"}],
        "20300102-030405-2.jsonl": [{"response": "2"}],
        "20300102-030405-3.jsonl": [{"response": "3"}],
    }


def test_the_runs_own_held_out_rows_and_exact_answers(trained, capsys):
    checkpoint = trained("--split_dataset_ratio 0.25")
    assert main(f"infer --adapters {checkpoint} --load_data_args true --max_new_tokens 4".split()) == 0
    results = tiny.read_jsonl(next(checkpoint.glob("infer_result/*.jsonl")))
    assert [row["solution"] for row in results] == ["6", "7"]
    pairs = [(row["messages"][0]["content"], row["response"]) for row in results]
    exact = [{"question": question, "answer": completion} for question, completion in (*pairs, (pairs[0][0], "no"))]
    infer(
        f"--adapters {checkpoint} --val_dataset {tiny.write_jsonl(Path('q.jsonl'), exact)} --metric acc"
        " --max_new_tokens 4"
    )
    assert "acc 0.667 +/- 0.333" in " ".join(capsys.readouterr().out.split())


def test_a_quantised_checkpoint_is_run_as_it_was_trained(trained, model_folder, rows, capsys):
    checkpoint = trained("--quant_bits 4", model_folder("qwen2", wide=True))
    assert main(f"merge-lora --adapters {checkpoint} --output_dir merged".split()) == 0
    results = infer(f"--adapters {checkpoint} --val_dataset {rows}")
    assert "from 4-bit weights" in capsys.readouterr().out
    assert results == infer(f"--model merged --val_dataset {rows}", "merged.jsonl")


def test_ms_swifts_settings_come_back_but_none_that_runs_or_reads_a_file(model_folder, rows, capsys):
    adapted = tiny.model("llama", lora=True)
    adapted.peft_config["default"].base_model_name_or_path = "/gone/cache/model"
    adapted.save_pretrained("theirs")
    Path("secret.txt").write_text("a secret")
    Path("plugin.py").write_text("raise SystemExit('it ran')")
    args = {
        "model": "someone/model", "model_dir": model_folder(), "use_hf": False, "train_type": "lora",
        "torch_dtype": "torch.bfloat16", "system": "secret.txt", "external_plugins": ["plugin.py"], "quant_bits": 4,
        "quant_method": "gptq", "trust_remote_code": True, "norm_bbox": None, "new_special_tokens": ["secret.txt"],
        "env": {"PYTHONSTARTUP": "plugin.py"}, "max_length": 2,
    }  # fmt: skip
    Path("theirs/args.json").write_text(json.dumps(args))
    options = parse(["infer", "--adapters", "theirs"])
    assert (options.model, options.torch_dtype, options.use_hf) == (model_folder(), "bfloat16", True)
    assert not (
        options.external_plugins or options.trust_remote_code or options.quant_bits or options.new_special_tokens
    )
    assert parse(["infer", "--adapters", "theirs", "--load_args", "false"]).system is None
    assert parse(["infer", "--adapters", "theirs", "--system", ""]).system == ""
    (first, *_) = infer(f"--adapters theirs --val_dataset {rows} --torch_dtype float32")
    assert first["messages"][0]["content"] == "secret.txt"
    assert first["response"] == plain.greedy(
        adapted, model_folder(), plain.inputs(model_folder(), first["messages"][:2]), 8
    )
    for text, words in (("{", "is damaged"), ('{"max_pixels": "many"}', "`max_pixels` in the checkpoint's args.json")):
        Path("theirs/args.json").write_text(text)
        assert main(["infer", "--adapters", "theirs"]) == 2 and words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("infer --dataset rows.jsonl", "--val_dataset"),
        ("infer --reward_funcs accuracy", "without one infer is a chat"),
        ("infer --load_data_args true", "finds no rows"),
        ("infer --val_dataset rows.jsonl --num_generations 2 --temperature 0", "are the same"),
        ("infer --val_dataset rows.jsonl --reward_funcs acuracy", "Did you mean accuracy"),
        ("infer --val_dataset rows.jsonl --result_path rows.jsonl", "holds earlier completions"),
        ("infer --val_dataset rows.jsonl --result_path rows.jsonl/x", "cannot be written"),
        ("infer --val_dataset bare.jsonl --metric acc", "these rows have none"),
        ("infer --infer_backend sglang", "Choose from: transformers, vllm"),
        ("infer --learning_rate 1", "a flag of `swiftrl rlhf`"),
        ("export --quant_method awq", "needs --quant_bits"),
        ("export --push_to_hub true", "--hub_model_id"),
        ("export --max_shard_size big", "like 5GB"),
        ("deploy --adapters a=one b=two", "only vLLM serves several"),
    ],
)
def test_mistakes_are_named_with_their_fix(model_folder, rows, capsys, line, words):
    tiny.write_jsonl(Path("bare.jsonl"), [{"query": "why"}])
    assert main([*line.split(), "--model", model_folder()]) == 2 and words in capsys.readouterr().err
