"""Runs that choose their own micro-batches: the same update, and what an OOM does."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from swiftrl.cli import main
from swiftrl.model.parts import layers_in
from swiftrl.planning import hardware
from swiftrl.train import memory_trial, runner
from tests import tiny
from tests.running import COMMANDS, argv, assert_same_steps, build, on_ranks, record, recorded

# The tests' usual flags turn checkpointing off.
OPEN = "--gradient_checkpointing None --max_steps 2 --per_device_train_batch_size 1 --gradient_accumulation_steps 8"
ROW_BY_ROW = "--gradient_checkpointing true --max_tokens_per_micro_batch 1"


@pytest.fixture
def words(model_folder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(24))

    def words(method, flags=""):
        teacher = f"--teacher_model {model_folder('qwen2')}" if method == "gkd" else ""
        return argv(method, model_folder(), data, f"{OPEN} {teacher} {flags}")

    return words


def oom_above(tokens, with_gradients=True):
    """In micro-batches of several rows."""
    forward = runner.forward

    def limited(model, batch, *args):
        is_large = batch.inputs["input_ids"].numel() > tokens and len(batch.sequences) > 2
        if is_large and torch.is_grad_enabled() == with_gradients:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(model, batch, *args)

    return patch.object(runner, "forward", limited)


def setting(trainer):
    return trainer.runner.max_tokens, trainer.runner.checkpointing


@pytest.mark.parametrize("method", COMMANDS)
def test_the_choice_and_its_trial_leave_the_update_as_it_is(method, words):
    trainer = build(words(method))
    assert setting(trainer)[1] is False
    chosen, row_by_row = record(trainer), recorded(words(method, ROW_BY_ROW))
    assert_same_steps(chosen, row_by_row)
    if trainer.options.has_token_budget:
        assert len(chosen.trained_tokens) <= 4 and len(row_by_row.trained_tokens) == 16


def test_grpo_computes_each_prompt_once_with_the_default_batch_size(words):
    once = recorded(words("grpo", "--max_tokens_per_micro_batch 9999")).trained_tokens
    assert sum(recorded(words("grpo")).trained_tokens) <= 1.05 * sum(once)


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo", "ppo", "gkd", "orpo"])
def test_the_trial_is_as_large_as_any_micro_batch_of_the_run(method, words):
    tried, pack = [], runner.pack
    with patch.object(memory_trial, "run_trial", wraps=memory_trial.run_trial) as trial:
        trainer = build(words(method, "--max_tokens_per_micro_batch 150 --max_steps 3 --per_device_train_batch_size 2"))
    with patch.object(runner, "pack", lambda *args: tried.append(pack(*args)) or tried[-1]):
        memory_trial.run_trial(*trial.call_args.args)
    assert all(weight.grad is None for weight in trainer.runner.models.trained.parameters())
    assert tried[0].inputs["input_ids"].numel() >= 0.9 * max(record(trainer).trained_tokens)


def test_the_trial_is_as_large_when_only_the_longest_rows_share_a_prefix(words):
    long = [{"messages": tiny.chat("the cat sat " * 12 + str(number), "a dog")} for number in range(8)]
    data = tiny.write_jsonl(Path("mixed.jsonl"), long + tiny.rows(16))
    with patch.object(memory_trial, "run_trial", wraps=memory_trial.run_trial) as trial:
        trainer = build(words("sft", f"--dataset {data} --max_tokens_per_micro_batch 300"))
    batch = trainer.runner.pack([sequence for unit in trial.call_args.args[1] for sequence in unit.sequences])
    assert batch.inputs["input_ids"].numel() >= 0.9 * 300


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo", "ppo"])
@pytest.mark.parametrize("moment", ["trial", "training"])
def test_an_oom_lowers_the_setting_and_changes_no_number(method, moment, words, capsys):
    expected = record(roomy := build(words(method)))
    with ExitStack() as short_of_memory:
        if moment == "trial":
            short_of_memory.enter_context(oom_above(0))
        trainer = build(words(method))
        short_of_memory.enter_context(oom_above(70))
        if moment == "trial":
            assert setting(trainer) != setting(roomy)
        steps = record(trainer)
    assert_same_steps(steps, expected)
    assert {"trial": "do not fit. Using", "training": "out of memory at step 1"}[moment] in capsys.readouterr().err
    stored = json.loads(Path(trainer.args.output_dir, "args.json").read_text())
    assert (
        (stored["max_tokens_per_micro_batch"], stored["gradient_checkpointing"]) == setting(trainer) != setting(roomy)
    )
    assert {layer.gradient_checkpointing for layer in layers_in(trainer.runner.models.trained)} == {setting(trainer)[1]}


def test_an_oom_in_dpos_reference_pass_leaves_the_clock_and_the_adapters_right(words):
    expected, trainer = recorded(words("dpo")), build(words("dpo"))
    with oom_above(120, with_gradients=False):
        assert_same_steps(record(trainer), expected)
    assert trainer.context.clock.current is None


def test_given_flags_are_not_lowered(words, capsys):
    with oom_above(70):
        assert main(words("sft", "--gradient_checkpointing false --max_tokens_per_micro_batch 300")) == 2
    assert "out of memory in training, at step 1" in capsys.readouterr().err


def test_a_checkpoint_from_before_the_choice_resumes_as_it_ran(words):
    assert main(words("sft", "--save_strategy steps --save_steps 1 --add_version false")) == 0
    args = Path("out/checkpoint-1/args.json")
    old = {"gradient_checkpointing": True, "max_tokens_per_micro_batch": None}
    args.write_text(json.dumps(json.loads(args.read_text()) | old))
    resume = "--resume_from_checkpoint out/checkpoint-1 --output_dir next"
    assert setting(build(words("sft", resume))) == (None, True)
    assert setting(build(words("sft", f"{resume} --gradient_checkpointing false"))) == (None, False)
    assert setting(build(words("sft", f"{resume} --resume_only_model true")))[0] > 100


def with_a_poor_second_rank(case):
    """It either reports little free memory, or runs out in the trial."""
    shortage, words = case
    with ExitStack() as stack:
        if os.environ["RANK"] == "1" and shortage == "reported":
            stack.enter_context(patch.object(hardware, "host_budget", lambda ranks: 2**30))
        elif os.environ["RANK"] == "1" and shortage == "pass":
            stack.enter_context(oom_above(100))
        elif os.environ["RANK"] == "1":
            stack.enter_context(patch.object(memory_trial, "reserve", lambda size, device: torch.empty(2**50)))
        trainer = build(words)
        tiny.perturb(trainer.model)
        trainer.train()
    return setting(trainer), [row["grad_norm"] for row in trainer.state.log_history if "grad_norm" in row]


def test_the_rank_with_least_memory_decides_for_all(words, tmp_path):
    layouts = [("reported", ""), ("pass", ""), ("pass", "--deepspeed zero2"), ("reserve", "--deepspeed zero3")]
    cases = [(shortage, words("sft", f"--tuner_type full {layout}")) for shortage, layout in layouts]
    (first, second), printed = on_ranks(with_a_poor_second_rank, cases, tmp_path)
    alone = recorded(words("sft", "--tuner_type full --gradient_accumulation_steps 16"))
    assert first == second and printed.count("after an OOM") == 3 and "chosen for 1.0 GiB" in printed
    for (_, checkpointing), norms in first:
        assert checkpointing and norms == pytest.approx([row["grad_norm"] for row in alone.logs], rel=1e-4)
