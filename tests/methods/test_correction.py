"""The sampler's gap: its weights against the formulas, and what a run does with them."""

import math
from dataclasses import replace

import pytest
import torch

from swiftrl.errors import UserError
from swiftrl.losses import correction
from tests import tiny
from tests.running import argv, assert_close, build, record

RATIOS = [[0.5, 3.0, 1.0], [4.0, 9.0, 1.0]]  # the second completion has two tokens, whose geometric mean is 6
MASK = torch.tensor([[1, 1, 1], [1, 1, 0]])


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("token_truncate", [0.5, 2, 1, 2, 2]),
        ("token_mask", [0.5, 0, 1, 0, 0]),
        ("sequence_truncate", [1.5 ** (1 / 3)] * 3 + [2, 2]),
        ("sequence_mask", [0.5, 3, 1, 0, 0]),
    ],
)
def test_weights(mode, expected):
    weights, _ = correction.importance_weights(torch.tensor(RATIOS).log(), MASK, mode, 2.0)
    assert weights[MASK.bool()].tolist() == pytest.approx(expected)


@pytest.fixture
def trainer(model_folder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(8))
    return lambda flags="": build(argv("grpo", model_folder(), data, f"--per_device_train_batch_size 8 {flags}"))


def misreporting(trainer, gap):
    """The sampler finds every token less likely than the trainer does."""
    generate = trainer.method.generation.engine.generate
    trainer.method.generation.engine.generate = lambda *asked: [
        replace(completion, log_probs=[value - gap for value in completion.log_probs])
        for completion in generate(*asked)
    ]
    return trainer


def test_a_gap_is_logged_warned_of_once_and_corrected_for(trainer, capsys):
    plain = record(misreporting(trainer("--max_steps 2"), 0.4))
    assert capsys.readouterr().err.count("--rollout_importance_sampling_mode token_truncate") == 1
    assert [log["sampler/log_prob_gap"] for log in plain.logs] == pytest.approx([0.4, 0.4], abs=1e-4)
    for gap, weight in ((0.4, math.exp(0.4)), (1.0, 2.0)):
        steps = record(misreporting(trainer("--max_steps 1 --rollout_importance_sampling_mode token_truncate"), gap))
        for name, gradient in plain.gradients[0].items():
            assert_close(steps.gradients[0][name], weight * gradient, name)
        expected = {"is_weight_mean": weight, "ess": 1, "kl": -gap, "clipped_frac": gap == 1, "log_ppl_diff": -gap}
        logged = {name: steps.logs[0][f"rollout_correction/{name}"] for name in expected}
        assert logged == pytest.approx({name: float(value) for name, value in expected.items()}, abs=1e-4)


def test_with_stale_samples_the_capped_weight_takes_the_ratios_place(trainer):
    plain = record(trainer("--max_steps 1 --beta 0"))
    run = misreporting(
        trainer("--max_steps 1 --beta 0 --epsilon 9 --rollout_importance_sampling_mode token_truncate"), 1
    )
    object.__setattr__(run.options, "async_generate", True)  # with one step, nothing is sampled ahead
    for name, gradient in record(run).gradients[0].items():
        assert_close(gradient, 2 * plain.gradients[0][name], name)


def test_weights_that_are_not_finite_stop_the_run(trainer):
    run = trainer("--max_steps 1")
    name, weight = next((name, p) for name, p in run.model.named_parameters() if "lora_B" in name)
    weight.data[0, 0] = torch.inf
    with pytest.raises(UserError, match=f"{name} holds NaN or inf values"):
        run.train()
