"""Scores of generated completions during SFT and DPO."""

import json
import shlex
from pathlib import Path

import pytest

from swiftrl.cli import main
from swiftrl.inference.metrics import reference_scores
from tests import running, tiny, tiny_vision
from tests.running import REWARDED, argv, logged
from tests.trained import SAVED

SCORED = REWARDED.replace("max_completion_length", "max_new_tokens")


@pytest.fixture(autouse=True)
def files():
    tiny.write_jsonl(Path("rows.jsonl"), tiny.rows(8))
    tiny.write_jsonl(Path("val.jsonl"), tiny.rows(5, seed=4))


@pytest.mark.parametrize(("method", "flags"), [("sft", "--lora_dropout 0.5"), ("dpo", "--tuner_type full")])
def test_the_scores_are_infers_for_that_checkpoint_and_training_is_unchanged(method, flags, model_folder):
    flags += f" {SAVED} --val_dataset val.jsonl --save_steps 1"
    assert main(argv(method, model_folder(), "rows.jsonl", f"{flags} --predict_with_generate true {SCORED}")) == 0
    rewards, predicted = logged(Path("out"), "eval_reward"), tiny.read_jsonl(Path("out/predict.jsonl"))
    for step in (1, 2):
        line = f"infer --{'model' if 'full' in flags else 'adapters'} out/checkpoint-{step} --val_dataset val.jsonl"
        assert main(shlex.split(f"{line} {SCORED} --result_path {step}.jsonl")) == 0
        results = tiny.read_jsonl(Path(f"{step}.jsonl"))
        assert [row["response"] for row in predicted if row["step"] == step] == [row["response"] for row in results]
        assert rewards[step - 1] == pytest.approx(sum(row["reward"] for row in results) / 5)
    assert rewards[0] != rewards[1] and logged(Path("out"), "best_metric") == [max(rewards)]
    assert main(argv(method, model_folder(), "rows.jsonl", f"{flags} --output_dir plain")) == 0
    assert logged(Path("plain"), "loss") == logged(Path("out"), "loss")


def test_a_reward_gets_the_columns_that_became_the_response_and_images_reach_the_model(tmp_path):
    tiny_vision.save("qwen2_5_vl", tmp_path / "model")
    for name in ("a.png", "b.png"):
        tiny_vision.IMAGES[name].save(name)
    rows = [{"question": "<image>why", "answer": str(n), "images": [f"{name}.png"]} for n, name in enumerate("ab")]
    Path("value.py").write_text("def value(completions, answer):\n    return list(map(float, answer))\n")
    flags = "--val_dataset qa.jsonl --predict_with_generate true --reward_funcs value.py:value --reward_timeout 0"
    words = argv("sft", "model", tiny.write_jsonl(Path("qa.jsonl"), rows), f"{flags} --max_new_tokens 6")
    trainer = running.build(words)
    assert trainer.evaluate()["eval_rewards/value/mean"] == 0.5
    first, second = tiny.read_jsonl(trainer.folder.path / "predict.jsonl")
    assert first["response"] != second["response"]


def test_rouge_and_bleu_by_hand():
    scores = reference_scores("rouge", "the cat sat on a mat", "the cat ran on the mat")
    # Each distinct n-gram counts once: 4 of 6 and 5 words, and 1 of 5 and 5 pairs.
    assert scores["rouge-1"] == pytest.approx(100 * 2 * 4 / 11) and scores["rouge-2"] == pytest.approx(20)
    assert scores["bleu-4"] == pytest.approx(100 * (4 / 6 * 1 / 5 * 1 / 8 * 1 / 12) ** 0.25)
    assert reference_scores("rouge", "我喜欢猫", "我喜欢猫")["rouge-l"] == pytest.approx(100)
    assert set(reference_scores("rouge", "", "a").values()) == {0} == {reference_scores("rouge", "...", "a")["rouge-l"]}
    assert reference_scores("rouge", "a " * 1200, "b")["rouge-l"] == 0 and reference_scores("rouge", "a", None) == {}


def test_llama_factorys_do_predict_with_and_without_training(model_folder):
    Path("dataset_info.json").write_text(json.dumps({"qa": {"file_name": "qa.json"}}))
    Path("qa.json").write_text(json.dumps([{"instruction": f"why {n}", "input": "", "output": "a cat"} for n in "abc"]))
    common = f"train --model_name_or_path {model_folder()} --stage sft --eval_dataset qa --dataset_dir . --use_cpu true"
    common += " --do_predict true --predict_with_generate true --do_sample false --max_new_tokens 5 --cutoff_len 99"
    assert (
        main(f"{common} --do_train true --dataset qa --max_steps 1 --learning_rate 0.1 --output_dir run".split()) == 0
    )
    assert main(f"{common} --adapter_name_or_path run --per_device_eval_batch_size 2 --output_dir alone".split()) == 0
    predictions = tiny.read_jsonl(Path("run/generated_predictions.jsonl"))
    assert predictions == tiny.read_jsonl(Path("alone/generated_predictions.jsonl"))
    assert [(row["prompt"], row["label"]) for row in predictions][1] == ("user\nwhy b\nassistant\n", "a cat")
    scores = [json.loads(Path(name, "predict_results.json").read_text())["predict_bleu-4"] for name in ("run", "alone")]
    assert scores[0] == scores[1]


def test_a_failed_reward_or_an_unknown_best_metric_saves_and_says_why(model_folder, capsys):
    Path("bad.py").write_text("def bad(completions):\n    return 1 / 0\n")
    for flags, words in (
        ("--reward_funcs bad.py:bad --reward_timeout 0 --output_dir a", "ZeroDivisionError"),
        ("--metric acc --metric_for_best_model ac --output_dir b", "Did you mean acc?"),
    ):
        common = f"{SAVED} --val_dataset val.jsonl --predict_with_generate true --max_new_tokens 2"
        assert main(argv("sft", model_folder(), "rows.jsonl", f"{common} {flags}")) == 2
        assert words in capsys.readouterr().err and Path(flags[-1], "checkpoint-2").is_dir()


@pytest.mark.parametrize(
    ("method", "flags", "words"),
    [
        ("sft", "--predict_with_generate true", "Add --val_dataset"),
        ("sft", "--reward_funcs accuracy", "Add --predict_with_generate true"),
        ("rm", "--predict_with_generate true --val_dataset val.jsonl", "writes no text"),
        ("sft", "--eval_use_evalscope true", "Name them in --eval_dataset"),
        ("sft", "--eval_dataset val.jsonl", "give a file as --val_dataset"),
        ("kto", "--enable_channel_loss true", "is for SFT, DPO"),
    ],
)
def test_mistakes(method, flags, words, capsys):
    assert main(argv(method, "model", "rows.jsonl", flags)) == 2 and words in capsys.readouterr().err
