"""The update depends on the global batch alone."""

import pytest

from tests import tiny
from tests.running import argv, assert_same_steps, build, on_ranks, record, recorded

METHODS = ["sft", "dpo", "grpo"]


def batch(size, accumulation):
    return f"--per_device_train_batch_size {size} --gradient_accumulation_steps {accumulation}"


@pytest.fixture
def run(model_folder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(24))

    def run(method, flags, family="llama"):
        return record(build(argv(method, model_folder(family), data, f"--max_steps 2 {flags}")))

    run.data = data
    return run


@pytest.mark.parametrize("method", METHODS)
def test_any_split_gives_the_same_update(method, run):
    whole = run(method, f"{batch(12, 1)} --padding_free false")
    for flags in (
        batch(12, 1),
        batch(1, 12),
        batch(3, 4),
        f"{batch(3, 4)} --share_prefix false",
        f"{batch(2, 6)} --padding_free false",
        f"{batch(12, 1)} --max_tokens_per_micro_batch 70",
        f"{batch(12, 1)} --max_tokens_per_micro_batch 1",
        f"{batch(12, 1)} --max_tokens_per_micro_batch 200 --padding_free false",
        f"{batch(1, 12)} --max_tokens_per_micro_batch 100000",
    ):
        assert_same_steps(run(method, flags), whole)


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_an_epochs_short_last_step_is_a_mean_too(method, run):
    flags = "--max_steps -1 --num_train_epochs 1"
    assert_same_steps(run(method, f"{batch(5, 3)} {flags}"), run(method, f"{batch(15, 1)} {flags}"))


@pytest.mark.parametrize("method", METHODS)
def test_each_switch_changes_the_work(method, run):
    shared, packed, padded = (
        sum(run(method, f"{batch(4, 2)} {flags}").trained_tokens)
        for flags in ("", "--share_prefix false", "--padding_free false")
    )
    assert packed < padded
    assert shared == packed if method == "sft" else shared < 0.8 * packed


def test_the_token_limit_bounds_every_pass(run):
    steps = run("grpo", f"{batch(8, 1)} --max_tokens_per_micro_batch 60")
    assert {trains for trains, _ in steps.passes} == {False, True}
    assert max(tokens for _, tokens in steps.passes) <= 60
    assert max(run("grpo", batch(8, 1)).trained_tokens) > 60


def test_a_group_over_two_micro_batches_is_computed_once_in_every_pass(run, tmp_path, model_folder):
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"messages": tiny.chat("the cat sat " * 30)}])
    trainer = build(argv("grpo", model_folder(), data, f"{batch(2, 2)} --max_steps 1 --num_iterations 2"))
    prompt = len(trainer.train_dataset[0]["prompt"])
    steps = record(trainer)
    assert [trains for trains, _ in steps.passes] == [False, False, True]  # old policy, reference, policy
    assert all(prompt <= tokens < prompt + 4 * 10 for _, tokens in steps.passes)


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("grpo", "--num_generations 8 --num_iterations 2"),
        ("grpo", "--num_generations 8 --tuner_type full --gradient_checkpointing true"),
        ("sft", "--gradient_checkpointing true"),
        ("dpo", ""),
        ("dpo", "--precompute_ref_log_probs true"),
        ("ppo", "--num_ppo_epochs 1"),
        ("rm", ""),
        ("gkd", "--lmbda 0 --teacher_model {teacher}"),
    ],
)
def test_a_prefix_that_four_micro_batches_share_is_computed_once(method, flags, tmp_path, model_folder):
    """In GRPO it is a group's prompt, and elsewhere a system prompt."""
    rows = [
        row | {"messages": tiny.chat(str(index), row["messages"][1]["content"])}
        for index, row in enumerate(tiny.rows(8))
    ]
    data = tiny.write_jsonl(tmp_path / "short.jsonl", rows)
    flags = flags.format(teacher=model_folder("qwen2"))
    flags += f" {batch(8, 1)} --max_steps 2 --system '{'the cat sat ' * 40}' --val_dataset {data} --eval_steps 2"

    def train(budget):
        trainer = build(argv(method, model_folder(), data, f"{flags} --max_tokens_per_micro_batch {budget}"))
        return record(trainer), [row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row]

    (whole, whole_eval), (split, split_eval) = train(9999), train(160)
    assert_same_steps(split, whole)
    assert split_eval and split_eval == pytest.approx(whole_eval, rel=1e-4, abs=1e-6)
    assert len(whole.trained_tokens) == 2 and len(split.trained_tokens) >= 2 * (4 + 1)
    for trains in (True, False):
        tokens = [sum(count for kind, count in steps.passes if kind == trains) for steps in (split, whole)]
        assert tokens[0] <= 1.05 * tokens[1]


def test_a_limit_on_the_sampler_changes_no_update_and_a_resume_keeps_it(run, capsys):
    flags = f"{batch(8, 1)} --save_strategy steps --save_steps 1 --add_version false"
    assert_same_steps(run("grpo", f"{flags} --sampler_max_num_seqs 3"), run("grpo", batch(8, 1) + " --output_dir all"))
    assert capsys.readouterr().out.count("the sampler decodes up to 3 completions at once") == 1
    run("grpo", f"{flags} --resume_from_checkpoint out/checkpoint-1 --output_dir resumed")
    assert "the sampler decodes up to 3 completions at once" in capsys.readouterr().out


def test_a_step_of_zero_variance_groups_still_reaches_the_optimizer(run):
    steps = run("grpo", f"{batch(4, 2)} --beta 0 --reward_funcs constant")
    assert steps.trained_tokens == [1, 1]
    assert steps.losses == [0, 0]
    assert len(steps.gradients) == 2
    assert not any(gradient.any() for step in steps.gradients for gradient in step.values())


def test_absolute_positions_survive_left_padding(run):
    packed, padded = (run("grpo", f"{batch(8, 1)} --padding_free {flag}", "gpt2") for flag in (True, False))
    assert_same_steps(padded, packed)
    assert padded.logs[0]["sampler/log_prob_gap"] < 1e-5


def test_two_ranks_give_one_ranks_update(run, model_folder, tmp_path):
    """Unequal numbers of rows, a group that straddles the ranks, a rank without gradients, and evaluation."""
    cases = [
        ("sft", 3, "--max_tokens_per_micro_batch 70 --tuner_type full"),
        ("sft", 1, "--packing true --max_length 120 --max_tokens_per_micro_batch 50 --acc_strategy seq"),
        ("dpo", 1, "--packing true --max_length 200 --max_tokens_per_micro_batch 100"),
        ("dpo", 3, f"--max_tokens_per_micro_batch 120 --val_dataset {run.data}#5 --eval_steps 1"),
        ("grpo", 3, f"--max_tokens_per_micro_batch 60 --log_completions true --val_dataset {run.data}#3"),
        ("grpo", 2, "--beta 0 --reward_funcs half_dead --max_tokens_per_micro_batch 50"),
    ]
    commands = [
        argv(m, model_folder(), run.data, f"--max_steps 2 {batch(size, 2)} {flags}") for m, size, flags in cases
    ]
    ranks, printed = on_ranks(recorded, commands, tmp_path)
    assert printed.count("Run  ") == len(cases) == len(list((tmp_path / "out").iterdir()))
    for (method, size, flags), first, second in zip(cases, *ranks, strict=True):
        assert_same_steps(first, run(method, f"{batch(4 * size, 1)} {flags}"))
        assert len(first.passes) == len(second.passes)
        assert len(first.trained_tokens) > 2 or "half_dead" in flags
    assert set(ranks[0][-1].trained_tokens) == {1}
