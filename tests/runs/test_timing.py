import time

import pytest

from swiftrl.runs.advice import TITLES, advice
from swiftrl.runs.gpu import Utilisation
from tests import tiny
from tests.options.test_parser import GRPO, options
from tests.running import argv, build

KNOBS = "--use_vllm true --sleep_level 1 --offload_model true --offload_optimizer true --deepspeed zero3_offload"


@pytest.mark.parametrize(
    ("flags", "seconds", "expected"),
    [
        (KNOBS, {"sleep": 2, "offload": 3, "sync": 1, "generate": 2, "train": 2}, "60% of a step goes to vLLM's sleep"),
        (KNOBS, {"offload": 6, "train": 4}, "--sleep_level 0 --offload_model false --offload_optimizer false"),
        (KNOBS, {"offload": 1, "train": 9}, "--deepspeed zero2"),
        ("--use_vllm true", {"sync": 6, "generate": 2, "train": 2}, "--vllm_enable_lora true"),
        ("", {"generate": 8, "train": 2}, "--use_vllm true"),
        ("--use_vllm true --vllm_mode server", {"generate": 5, "train": 5}, "--async_generate true"),
        ("--dataloader_num_workers 4", {"data": 5, "train": 5}, "--dataloader_num_workers 8"),
        ("--gradient_checkpointing false", {"train": 99, "reward": 1}, "training takes 99% of a step, and no flag"),
    ],
)
def test_advice_names_the_largest_cost_that_flags_can_cut(flags, seconds, expected):
    assert expected in advice(seconds, options(f"{GRPO} --per_device_train_batch_size 8 {flags}"))


def test_phases_add_up_to_the_step_and_a_slow_reward_is_named(model_folder, tmp_path, capsys):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(12))
    trainer = build(argv("grpo", model_folder(), rows, "--per_device_train_batch_size 4 --max_steps 9"))
    score, now = trainer.method.rewards.scoring.finish, time.perf_counter
    skipped = []  # each scoring moves the clock on, so nothing here depends on the machine's speed
    trainer.method.rewards.scoring.finish = lambda *asked: (skipped.append(1000), score(*asked))[1]
    trainer.context.clock._now = lambda: now() + sum(skipped)
    trainer.train()
    *rows, closing = trainer.state.log_history
    for row in rows:
        assert "time/tools" not in row  # which only multi-turn episodes have
        assert sum(row[f"time/{phase}"] for phase in TITLES.keys() - {"tools"}) == pytest.approx(row["step_time"])
        assert 1000 < row["time/reward"] < row["step_time"] < 1100
        assert row["tokens_per_second"] * row["step_time"] > 4 * row["completions/mean_length"]
    assert sum(row["step_time"] - 1000 for row in rows) <= closing["train_runtime"]
    assert capsys.readouterr().out.count("Speed    100% of a step goes to scoring") == 2


def test_utilisation_is_sampled_until_it_is_stopped():
    watcher, readings = Utilisation(iter(range(10**9)).__next__, interval=0.001), []
    while len(readings) < 3:
        readings += watcher.take()
    watcher.stop()
    assert readings == sorted(set(readings))
