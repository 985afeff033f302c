"""An evaluation is each held-out row exactly once."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from swiftrl.distributed import collectives
from tests import running, tiny

REWARD = """
def value(completions, solution, **kwargs):
    with open("calls.txt", "a") as calls:
        calls.write("".join(f"{each} " for each in solution))
    return [None if each == "1" else float(each) for each in solution]
"""
METHODS = {
    **dict.fromkeys(["sft", "dpo", "kto", "orpo", "simpo", "rm"], ""),
    "gkd": "--teacher_model {teacher}",
    "grpo": "--reward_funcs reward.py:value",
    "ppo": "--reward_funcs reward.py:value",
}
COMPARED = (
    "loss",
    "reward",
    "rewards/value/mean",
    "token_acc",
    "rewards/margins",
    "rewards/chosen",
    "kl",
    "divergence",
)


def evaluated(words):
    trainer = running.build(words)
    tiny.perturb(trainer.model)
    Path("calls.txt").write_text("")
    collectives.barrier()
    metrics = trainer.evaluate()
    collectives.barrier()
    if trainer.options.has_rewards:
        trainer.method.rewards.scoring.close(patience=1)
    calls = sorted(Path("calls.txt").read_text().split())
    collectives.barrier()
    return {name: metrics[f"eval_{name}"] for name in COMPARED if f"eval_{name}" in metrics}, calls


def command(method, model_folder, size):
    flags = METHODS[method].format(teacher=model_folder("qwen2"))
    flags += f" --val_dataset val.jsonl --per_device_eval_batch_size {size} --per_device_train_batch_size 2"
    return running.argv(method, model_folder(), "rows.jsonl", f"{flags} --gradient_accumulation_steps 2")


@pytest.fixture(autouse=True)
def files(tmp_path):
    tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(8, seed=1))
    tiny.write_jsonl(tmp_path / "val.jsonl", tiny.rows(5))
    (tmp_path / "reward.py").write_text(REWARD)


def test_neither_the_batch_size_nor_the_ranks_change_the_result(model_folder, tmp_path):
    cases = [(method, size) for method in METHODS for size in (1, 12)]
    (on_two, _), _ = running.on_ranks(evaluated, [command(m, model_folder, size) for m, size in cases], tmp_path)
    alone = {method: evaluated(command(method, model_folder, 3))[0] for method in METHODS}
    for (method, size), (metrics, calls) in zip(cases, on_two, strict=True):
        expected = dict(alone[method])
        if method in ("grpo", "ppo"):
            assert metrics["reward"] == metrics["rewards/value/mean"] == pytest.approx((0 + 2 + 3 + 4) / 4)
            assert calls == sorted("01234" * (4 if method == "grpo" else 1))
            expected = {"reward": expected["reward"]}  # their losses are normalised within a batch
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-4), (method, size)


def test_the_loss_is_the_mean_over_all_held_out_tokens(model_folder):
    model, tokenizer, losses = AutoModelForCausalLM.from_pretrained(model_folder()), tiny.tokenizer(), []
    for row in tiny.rows(5):
        ids = tokenizer.apply_chat_template(row["messages"], return_dict=False)[:-1]
        start = len(tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_dict=False))
        logits = model(torch.tensor([ids])).logits[0, start - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(ids[start:]), reduction="none").tolist()
    trainer = running.build([*command("sft", model_folder, 2), "--dataloader_drop_last", "true"])
    assert trainer.evaluate()["eval_loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)


def test_rows_that_a_reward_cannot_score_are_counted(model_folder, capsys):
    trainer = running.build(command("grpo", model_folder, 32))
    trainer.evaluate()
    trainer.close()
    printed = capsys.readouterr().err
    assert "the reward value gave no score for val.jsonl:2" in printed and "left 4 completions unscored" in printed


def test_a_validation_file_is_not_read_through_its_folder_and_shared_rows_are_counted(model_folder, capsys):
    Path("data").mkdir()
    tiny.write_jsonl(Path("data/chats.jsonl"), tiny.rows(8, seed=1) + tiny.rows(2))
    Path("val.jsonl").rename("data/extra.jsonl")
    trainer = running.build(running.argv("sft", model_folder(), "data", "--val_dataset ./data/extra.jsonl"))
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (10, 5)
    printed = capsys.readouterr().err
    assert "left out extra.jsonl (held out by --val_dataset)" in printed
    assert "2 of the 5 held-out rows are also in" in printed


def test_a_held_out_row_whose_image_vanishes_is_left_out_and_counted(tmp_path):
    from PIL import Image

    from tests import tiny_vision

    tiny_vision.save("qwen2_5_vl", tmp_path / "model")
    rows = []
    for index, colour in enumerate(("red", "green", "blue")):
        Image.new("RGB", (56, 56), colour).save(f"{colour}.png")
        rows.append({"messages": tiny.chat("<image>why", f"{colour} {index}"), "images": [f"{colour}.png"]})
    tiny.write_jsonl(Path("rows.jsonl"), rows[:1])
    losses = []
    for held_out in (rows[1:2], rows[1:]):
        tiny.write_jsonl(Path("val.jsonl"), held_out)
        trainer = running.build(running.argv("sft", "model", "rows.jsonl", "--val_dataset val.jsonl"))
        if len(held_out) == 2:
            Path("blue.png").unlink()
        losses.append(trainer.evaluate()["eval_loss"])
    assert losses[0] == pytest.approx(losses[1])
    assert json.loads((trainer.folder.path / "skipped_rows.jsonl").read_text())["line"] == 2


def test_an_evaluation_that_no_reward_could_score_does_not_end_the_run(model_folder):
    tiny.write_jsonl(Path("val.jsonl"), tiny.rows(2)[1:])
    run = running.assembled([*command("grpo", model_folder, 4), "--max_steps", "1", "--save_strategy", "steps"])
    run.train()
    assert run.trainer.checkpointer.last and not run.trainer.state.best_model_checkpoint
