"""Steps that are not finite."""

from pathlib import Path

import pytest
import torch

from swiftrl.distributed.mesh import Mesh
from swiftrl.errors import UserError
from swiftrl.runs.folder import RunFolder
from swiftrl.train.guard import PATIENCE, NonFiniteGuard
from tests import tiny
from tests.poison import poisoned
from tests.running import argv, build


@pytest.fixture
def line(model_folder, tmp_path):
    tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(40))
    batch = "--per_device_train_batch_size 1 --gradient_accumulation_steps 4 --max_tokens_per_micro_batch 1"
    return lambda method, flags: argv(method, model_folder(), "rows.jsonl", f"{batch} {flags}")


@pytest.mark.parametrize(
    ("method", "what", "lines"), [("sft", "loss", [6]), ("dpo", "gradient", [5, 6, 7, 8]), ("grpo", "loss", [2])]
)
def test_the_step_is_skipped_and_its_rows_are_named(method, what, lines, line, capsys):
    changed, finite, folder, stopped = poisoned(
        (line(method, "--max_steps 3 --max_grad_norm 1"), what, {2}, "" if method == "grpo" else "user\n5 ")
    )
    assert (changed, finite, stopped) == ([True, False, True], True, None)
    rows = [f"rows.jsonl:{number}" for number in lines]
    assert tiny.read_jsonl(folder / "skipped_steps.jsonl") == [
        {"step": 2, "reason": f"{what} not finite", "rows": rows}
    ]
    assert f"step 2 is skipped: its {what} is NaN or inf. Its rows: {', '.join(rows)}." in capsys.readouterr().err


def test_several_in_a_row_stop_the_run(line):
    changed, finite, folder, stopped = poisoned((line("sft", "--max_steps 10"), "loss", {1, 3, 4, 5, 6, 7, 8}, ""))
    assert changed == [False, True] + [False] * PATIENCE and finite
    assert "5 steps in a row had a NaN or inf" in stopped and (folder / "checkpoint-7").is_dir()


def test_overflows_that_the_scaler_absorbs_do_not_count():
    guard = NonFiniteGuard(RunFolder(Path()), Mesh())
    for step, loss in enumerate([1.0] * 2 * PATIENCE + [torch.nan]):
        assert not guard.streak
        guard.watch(torch.tensor(loss), ["a:1"])
        guard.end_step(step, was_applied=False, can_rescale=True)
    assert guard.streak == 1


def test_weights_that_are_not_finite_are_not_saved(line):
    trainer = build(line("sft", "--max_steps 1 --save_strategy steps"))
    name, weight = next((name, p) for name, p in trainer.model.named_parameters() if p.requires_grad)
    weight.data[0, 0] = torch.inf
    with pytest.raises(UserError, match=name):
        trainer.train()
    assert not list(Path("out").glob("*/checkpoint-*"))
