"""Each method learns, from a seeded start and with an ordinary optimizer."""

from pathlib import Path

import pytest

from tests import tiny
from tests.methods.plain import mean
from tests.running import argv, build

ORDINARY = "--adam_epsilon 1e-8 --max_grad_norm 1 --per_device_train_batch_size 8 --gradient_accumulation_steps 1"
DIGITS = "--reward_funcs digits --stop_words unused --max_completion_length 4 --per_device_train_batch_size 32"


def ends(method, folder, flags, names, steps):
    """Each metric's mean over the first three logs that have it, and over the last three."""
    data = tiny.write_jsonl(Path("rows.jsonl"), tiny.rows(32 if method in ("grpo", "ppo") else 8))
    trainer = build(argv(method, folder, data, f"{ORDINARY} --learning_rate 3e-3 --max_steps {steps} {flags}"))
    trainer.train()
    curves = [[row[name] for row in trainer.state.log_history if name in row] for name in names.split()]
    return [(mean(curve[:3]), mean(curve[-3:])) for curve in curves]


@pytest.mark.parametrize("method", ["dpo", "kto", "orpo", "simpo", "cpo", "rm"])
def test_margins_grow(method, model_folder):
    (before, after), losses = ends(method, model_folder(), "", "rewards/margins loss", 15)
    assert after > max(0, before) + 0.1 and losses[1] < losses[0]


@pytest.mark.parametrize(
    "flags",
    [
        "--loss_type dapo --dynamic_sample true",
        "--loss_type real --max_steps 50",
        "--loss_type fipo --num_iterations 2 --max_steps 50",
        "--importance_sampling_level sequence --advantage_estimator rloo --beta 0.001",
    ],
)
def test_grpo_raises_the_reward(flags, model_folder):
    ((before, after),) = ends("grpo", model_folder(), f"{DIGITS} --tuner_type full {flags}", "reward", 25)
    assert after > before + 0.2


def test_ppo_raises_the_reward(model_folder):
    flags = f"{DIGITS} --tuner_type full --num_ppo_epochs 2 --kl_coef 0.001"
    ((before, after),) = ends("ppo", model_folder(), flags, "reward", 40)
    assert after > before + 0.2


def test_the_critic_learns_which_prompts_pay(model_folder):
    flags = "--reward_funcs half_dead --per_device_train_batch_size 32 --num_ppo_epochs 2 --lam 1 --kl_coef 0"
    flags += " --learning_rate 1e-5 --critic_learning_rate 1e-2"
    ((before, after),) = ends("ppo", model_folder(), flags, "critic/explained_variance", 30)
    assert after > max(0, before) + 0.15


def test_the_student_nears_its_teacher(model_folder):
    flags = f"--teacher_model {model_folder('qwen2')} --tuner_type full --val_dataset rows.jsonl --eval_steps 3"
    ((before, after),) = ends("gkd", model_folder(), flags, "eval_divergence", 24)
    assert after < 0.8 * before
