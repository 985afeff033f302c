"""Resuming, steps that are not finite, and rewards that fail, on two ranks."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from swiftrl.errors import Stopped, UserError
from tests import tiny
from tests.conftest import ROOT
from tests.poison import poisoned
from tests.resume_helpers import SIX_STEPS, assert_resumes_exactly, ran, steps
from tests.running import argv, assembled, each, environment, logged, on_ranks

ZERO3, FULL = "--deepspeed zero3", "--tuner_type full"
FAILING = """
import os, pathlib, signal
def failing(completions, trainer_state):
    if trainer_state.global_step == 1 and os.environ["RANK"] == "1":
        pathlib.Path("failed").touch()
        {action}
    return [len(completion[0]["content"]) for completion in completions]
"""


@pytest.fixture
def line(model_folder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(8))
    batch = "--per_device_train_batch_size 2 --gradient_accumulation_steps 1"
    return lambda method, flags: argv(method, model_folder(), data, f"{SIX_STEPS} {batch} {flags}")


def weights_alone(words):
    whole = ran([*words, "--save_only_model", "true", "--save_steps", "3", "--max_steps", "4"])
    resumed = ran(
        [*words, "--max_steps", "4", "--resume_from_checkpoint", str(whole / "checkpoint-3"), "--resume_only_model"]
    )
    assert steps(resumed) == steps(whole)[3:]
    return steps(resumed)


def test_resuming(line, tmp_path):
    cases = [
        ("sft", f"{ZERO3} --lora_dropout 0.2"),
        ("dpo", f"{ZERO3} {FULL}"),
        ("grpo", f"{ZERO3} --num_iterations 2"),
        ("ppo", f"{ZERO3} --num_ppo_epochs 2"),
        ("ppo", f"--deepspeed zero2 {FULL} --num_ppo_epochs 2"),
        ("grpo", "--generation_batch_size 16"),
    ]
    work = [(assert_resumes_exactly, (index, line(*case))) for index, case in enumerate(cases)]
    work += [
        (weights_alone, line("dpo", f"{ZERO3} --tuner_type {tuner} --output_dir {tuner}")) for tuner in ("lora", "full")
    ]
    (first, second), _ = on_ranks(each, work, tmp_path)
    assert first == second and [len(logs) for logs in first] == [6] * len(cases) + [
        1,
        1,
    ]


def test_steps_that_are_not_finite(line, tmp_path):
    layouts = ["", *(f"--deepspeed zero{stage}" for stage in "0123")]
    layouts += [f"--deepspeed zero{stage} --torch_dtype bfloat16" for stage in "023"]
    cases = [
        (
            line("sft", f"{FULL} --max_steps 3 --output_dir out{index} {layout}"),
            ("loss", "gradient")[index % 2],
            {2},
            "",
        )
        for index, layout in enumerate(layouts)
    ]
    for results in on_ranks(poisoned, cases, tmp_path)[0]:
        for layout, (changed, finite, folder, _) in zip(layouts, results, strict=True):
            assert (changed, finite) == ([True, False, True], True), layout
            assert [row["step"] for row in tiny.read_jsonl(folder / "skipped_steps.jsonl")] == [2]


def with_failure(words):
    run, stopped = assembled(words), None
    run.trainer.accelerator.end_training = lambda: None
    try:
        run.train()
    except Stopped as error:
        stopped = str(error)
    return run.folder.path, stopped, time.time() - Path("failed").stat().st_mtime, len(psutil.Process().children())


def with_other_rows(words):
    with pytest.raises(
        UserError, match=r"ranks 0 and 1 would not train the same run:\n  --seed: 0, against 1\n  the data"
    ):
        assembled([*words, "--seed", os.environ["RANK"], "--dataset", f"rows.jsonl#{7 + int(os.environ['RANK'])}"])


def test_a_reward_that_fails_on_one_rank(line, tmp_path):
    actions = {
        "while True: pass": "gave no answer in 2 s",
        "raise KeyError('no such answer')": "raised KeyError",
        "os.kill(os.getpid(), signal.SIGKILL)": "ended its process",
    }
    cases = []
    for index, action in enumerate(actions):
        Path(f"failing{index}.py").write_text(FAILING.format(action=action))
        flags = f"--reward_funcs failing{index}.py:failing --reward_timeout 2 --max_steps 3 --reward_on_error"
        cases += [line("grpo", f"{flags} {policy} --output_dir {policy}{index}") for policy in ("stop", "skip")]
    work = [(with_failure, case) for case in cases] + [(with_other_rows, line("sft", ""))]
    for results in on_ranks(each, work, tmp_path)[0]:
        assert all(seconds < 30 and not children for _, _, seconds, children in results[:-1])
        for message, (folder, stopped, *_), (other, went_on, *_) in zip(
            actions.values(), results[::2], results[1::2], strict=False
        ):
            assert message in stopped and f"{folder / 'checkpoint-1'} is whole" in stopped
            assert went_on is None and logged(other, "frac_reward_failed") == [0, 0.5, 0]


def test_a_run_that_is_killed_ends_as_one_that_is_not():
    command = [sys.executable, ROOT / "examples/benchmarks/endurance.py", "kill", "--kills", "2"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Weights equal: True. Logs equal: True." in done.stdout
