"""Metrics for each held-out set and each channel, and mixing data sets."""

import random
from collections import Counter
from pathlib import Path

import pytest
import torch

from swiftrl.cli import main
from swiftrl.data.mixing import interleaved
from swiftrl.data.sources import Source, distinct_labels
from swiftrl.options.options import Options
from tests import running, tiny
from tests.methods.plain import PAIRS, log_probs, observe
from tests.methods.test_against_trl import ROWS

SETS = {"maths": tiny.rows(3, seed=2), "chat": tiny.rows(5, seed=3)}
PREDICTING = f"--predict_with_generate true {running.REWARDED} --metric rouge"
METHODS = {"sft": PREDICTING, "dpo": "", "grpo": ""}


@pytest.fixture(autouse=True)
def files():
    for name, rows in (SETS | {"rows": tiny.rows(8)}).items():
        tiny.write_jsonl(Path(f"{name}.jsonl"), rows)


def command(method, model, sets, flags=""):
    flags += f" {METHODS[method]} --val_dataset {' '.join(f'{name}.jsonl' for name in sets)}"
    return running.argv(method, model, "rows.jsonl", f"{flags} --per_device_eval_batch_size 4")


def evaluated(words):
    trainer = running.build(words)
    tiny.perturb(trainer.model)
    return {name: value for name, value in trainer.evaluate().items() if "time" not in name and "second" not in name}


def assert_each_as_alone(together, method, model):
    for name in SETS:
        alone = evaluated(command(method, model, [name]))
        assert {"sft": "eval_rouge-l", "dpo": "eval_rewards/accuracies", "grpo": "eval_reward"}[method] in alone
        # These depend on what else a batch or the run holds.
        names = [each for each in alone if each.startswith("eval_") and not each.endswith(("_tokens", "std", "gap"))]
        got = {each: together[each.replace("eval_", f"eval_{name}_", 1)] for each in names}
        assert got == pytest.approx({each: alone[each] for each in names}, abs=1e-4), (method, name)


@pytest.mark.parametrize("method", METHODS)
def test_a_sets_metrics_are_those_of_the_set_alone(method, model_folder, capsys):
    together = evaluated(command(method, model_folder(), SETS))
    assert "\n  maths  " in capsys.readouterr().out
    assert_each_as_alone(together, method, model_folder())
    main_metric = "loss" if method == "dpo" else "reward"
    weighted = sum(len(rows) * together[f"eval_{name}_{main_metric}"] for name, rows in SETS.items()) / 8
    assert together[f"eval_{main_metric}"] == pytest.approx(weighted)


def test_also_on_two_ranks(model_folder, tmp_path):
    commands = [command(method, model_folder(), SETS, "--per_device_train_batch_size 2") for method in METHODS]
    (first, second), _ = running.on_ranks(evaluated, commands, tmp_path)
    assert first == second
    for method, together in zip(METHODS, first, strict=True):
        assert_each_as_alone(together, method, model_folder())


def test_a_channels_loss_is_the_mean_over_its_tokens(model_folder):
    channels = ["code", "a b/max", "code", None] * 2
    rows = [row | {"channel": channel} for row, channel in zip(ROWS, channels, strict=True)]
    seen = observe("sft", model_folder(), "--enable_channel_loss true --max_tokens_per_micro_batch 50", rows)
    losses = [-log_probs(seen.policy(), *pair[:2]) for pair in PAIRS]
    expected = {"code": torch.cat(losses[::2]), "a_b_max": torch.cat(losses[1::4]), "rows": torch.cat(losses[3::4])}
    for name, values in expected.items():
        assert seen.steps.logs[0][f"loss_{name}"] == pytest.approx(values.mean().item(), rel=1e-4)
    running.assert_same_steps(seen.steps, observe("sft", model_folder(), "", rows).steps)


def test_dpo_has_channels_and_grpo_splits_its_rewards_by_data_source(model_folder):
    rows = [row | {"data_source": "ab"[index % 2], "solution": str(index)} for index, row in enumerate(ROWS)]
    (log,) = observe("dpo", model_folder(), "--enable_channel_loss true", rows).steps.logs
    for name in ("loss", "rewards/margins"):
        assert log[name] == pytest.approx((log[f"{name}_a"] + log[f"{name}_b"]) / 2, abs=1e-5)
        assert log[f"{name}_a"] != log[f"{name}_b"]
    Path("value.py").write_text("def value(completions, solution):\n    return list(map(float, solution))\n")
    flags = "--reward_funcs value.py:value --per_device_train_batch_size 16 --gradient_accumulation_steps 1"
    (log,) = observe("grpo", model_folder(), flags, rows).steps.logs
    assert (log["reward"], log["reward_a"], log["rewards/value/mean_b"]) == (1.5, 1, 2)


def test_sets_of_one_name_are_told_apart():
    def labels(*specs):
        return distinct_labels([Source(spec, spec.partition(":")[0].partition("#")[0], [], None) for spec in specs])

    assert labels("a/val.v2.jsonl.gz#5", "org/set:main") == ["val.v2", "set_main"]
    assert labels("a/val.jsonl", "b/val.csv", "x.json", "x.json") == ["a_val", "b_val", "x_3", "x_4"]


def test_interleaving_keeps_each_sets_order_and_ends_as_asked():
    rng = random.Random(0)
    for seed in range(100):
        sizes = [rng.randint(0, 30) for _ in range(rng.randint(0, 3))] + [rng.randint(1, 30)]
        chances = [rng.uniform(0.1, 1) for _ in sizes]
        for strategy, ends in (("first_exhausted", any), ("all_exhausted", all)):
            options = Options(interleave_prob=chances, stopping_strategy=strategy, data_seed=seed)
            drawn = list(interleaved([range(size).__iter__ for size in sizes], options))
            for index, size in enumerate(sizes):
                own = [item for source, item in drawn if source == index]
                assert own == [number % size for number in range(len(own))]
            for part, is_over in ((drawn, True), (drawn[:-1], False)):
                counts = Counter(source for source, _ in part)
                assert ends(counts[index] >= size for index, size in enumerate(sizes) if size) == is_over
    drawn = Counter(
        source for source, _ in interleaved([range(4000).__iter__] * 2, Options(interleave_prob=[0.8, 0.2]))
    )
    assert drawn[0] == 4000 and drawn[1] == pytest.approx(1000, rel=0.1)


def test_a_run_draws_the_same_rows_stored_or_streamed(model_folder, capsys):
    def channels(flags):
        flags += " --interleave_prob 0.5 0.5 --stopping_strategy all_exhausted --max_steps 1"
        trainer = running.build(running.argv("sft", model_folder(), "maths.jsonl chat.jsonl", flags))
        return [row["place"] for row in trainer.train_dataset]

    stored = channels("")
    assert "from the 3 of maths" in capsys.readouterr().err
    assert stored == channels("--streaming true") and len(set(stored)) == 8 < len(stored)
    assert main(running.argv("sft", model_folder(), "rows.jsonl", "--interleave_prob 1 1")) == 2
    assert "2 values for 1 data sets" in capsys.readouterr().err
