"""Rewards that were written for ms-swift, TRL or verl get what they get there."""

import math
from pathlib import Path

import pytest

from swiftrl.cli import main
from swiftrl.options.loss_scale import weighted_spans
from swiftrl.options.parser import parse
from swiftrl.rewards import CosineReward, ReactORM, RepetitionPenalty
from swiftrl.rewards.plugins import load_plugin
from swiftrl.rollout.sampler import Sampler
from tests import tiny
from tests.running import argv, logged

REWARDS = """
from .helpers import size

def brevity(completions, log_metric, log_extra):
    log_metric("longest", max(map(size, completions)))
    log_metric("reward", 1000)
    log_extra("size", [size(text) for text in completions])
    return [-size(text) for text in completions]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": size(solution_str), "acc": 0.625, "guess": solution_str}

def score_all(data_sources, solution_strs, ground_truths, extra_infos):
    assert ground_truths == ["2"] * len(solution_strs)
    return [{"score": size(text), "batch": len(solution_strs)} for text in solution_strs]
"""


def package(name="scoring", is_regular=True):
    Path(name).mkdir()
    Path(name, "helpers.py").write_text("size = len")
    Path(name, "rewards.py").write_text(REWARDS)
    if is_regular:
        Path(name, "__init__.py").touch()
    return f"{name}/rewards.py"


@pytest.mark.parametrize("workers", ["", "--reward_num_workers 2"])
def test_signatures_extras_and_special_tokens(workers, model_folder, monkeypatch):
    sample, tokenizer = Sampler.generate, tiny.tokenizer()

    def with_a_special_token(*args, **kwargs):
        completions = sample(*args, **kwargs)
        for completion in completions:
            completion.token_ids[0] = tokenizer.convert_tokens_to_ids("<|im_start|>")
        return completions

    if not workers:
        monkeypatch.setattr(Sampler, "generate", with_a_special_token)
    file, data = package(), tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "cat", "solution": "2"}] * 2)
    names = " ".join(f"{file}:{name}" for name in ("brevity", "compute_score", "score_all"))
    flags = f"--reward_funcs {names} --max_steps 1 --per_device_train_batch_size 8 --add_version false {workers}"
    assert main(argv("grpo", model_folder(), data, f"{flags} --log_completions true --reward_timeout 1800")) == 0
    (log,) = tiny.read_jsonl(Path("out/completions.jsonl"))
    texts = [text.replace("<|im_start|>", "") for text in log["completion"]]
    sizes = list(map(len, texts))
    assert workers or texts != log["completion"]
    assert log["size"] == log["compute_score"] == log["score_all"] == sizes and log["compute_score/guess"] == texts
    assert logged(Path("out"), "longest") == [(max(sizes[:4]) + max(sizes[4:])) / 2 if workers else max(sizes)]
    assert logged(Path("out"), "extra/reward") == [1000] and logged(Path("out"), "reward")[0] < 100
    assert logged(Path("out"), "rewards/compute_score/acc") == [0.625]
    assert logged(Path("out"), "rewards/score_all/batch") == [4 if workers else 8]


@pytest.mark.parametrize(("name", "is_regular"), [("json", True), ("bare", False)])
def test_relative_imports_work_in_any_folder(name, is_regular):
    file = package(name, is_regular)
    assert load_plugin(file, "") is load_plugin(file, "") and load_plugin(file, "").size is len
    assert hasattr(__import__("json"), "loads")


def test_cosine_takes_ms_swifts_accuracy_orm():
    args = parse(
        [
            "rlhf",
            "--rlhf_type",
            "grpo",
            "--model",
            "m",
            "--dataset",
            "d",
            "--reward_funcs",
            "cosine",
            "--cosine_max_len",
            "1000",
        ]
    )
    reward = CosineReward(args, accuracy_orm=lambda completions, solution, **kwargs: [1.0])
    expected = 1 - 0.5 * (1 - math.cos(8 * math.pi / 1000)) / 2
    assert reward(["x"], solution=["green"], response_token_ids=[[0] * 8]) == pytest.approx([expected])


def test_built_in_rewards_take_ms_swift_3s_arguments():
    assert RepetitionPenalty(repetition_n_grams=1, repetition_max_penalty=-0.5)(["a a"]) == [-0.25]
    assert CosineReward(cosine_max_len=7, tokenizer=None).max_len == 7


def test_toolbench_matches_an_action_without_input_and_a_final_answer():
    pairs = [("Action: wait", "Action: wait"), ("Final Answer: it is 7", "Final Answer: it is 7")]
    pairs += [("Action: go", "Action: wait"), ("Final Answer: no", "Final Answer: it is 7"), ("", "Action: wait")]
    assert ReactORM()(*zip(*pairs, strict=True)) == [1, 1, 0, 0, 0]


def test_ms_swifts_other_loss_scales():
    budget = "The current thinking budget is 0, so I will directly start answering the question."
    seed = f"<seed:think><seed:cot_budget_reflect>{budget}</seed:cot_budget_reflect>\n</seed:think>"
    assert list(weighted_spans(f"{seed}a", "", "ignore_empty_think")) == [(0, len(seed), 0)]
    assert list(weighted_spans("<think>\nhm</think>", "", "ignore_think_prefix")) == [(0, 8, 0)]
