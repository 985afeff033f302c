"""Runs that are recorded with the released version, and repeated or resumed with this one.

To record them, copy this file into a checkout of that version, and run it there as a module with the archive's path.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

from tests import tiny, tiny_vision
from tests.running import argv, build, each, on_ranks, weights

COMMON = (
    "--max_steps 3 --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --dataset_shuffle true "
    "--train_dataloader_shuffle true --max_tokens_per_micro_batch 4096 --lora_rank 2 --target_modules q_proj down_proj "
    "--save_strategy steps --add_version false --max_grad_norm 100 --learning_rate 0.2 --external_plugins reward.py"
)
ZERO3 = "--deepspeed zero3"
# Each is resumed after step 1, which for those with rollouts is in the middle of one.
RESUMED = {
    "sft": ("sft", "--lora_dropout 0.1"),
    "dpo": ("dpo", "--lora_dropout 0.1"),
    "kto": ("kto", "--per_device_train_batch_size 1 --gradient_accumulation_steps 3"),
    "grpo": ("grpo", "--lora_dropout 0.1 --loss_type dapo --steps_per_generation 4 --overlong_filter true"),
    "ppo": ("ppo", "--num_ppo_epochs 2"),
    "grpo-images": ("grpo", "--model vlm --dataset images/rows.jsonl --num_iterations 2"),
}
RESUMED_ON_TWO_RANKS = {
    "sft-zero3": ("sft", f"--lora_dropout 0.1 {ZERO3}"),
    "grpo-zero3": ("grpo", f"--num_iterations 2 {ZERO3}"),
}
REPEATED_ON_TWO_RANKS = {
    **{f"{method}-two": (method, ZERO3) for method in ("dpo", "kto", "orpo", "simpo", "cpo", "rm", "grpo", "ppo")},
    "gkd-two": ("gkd", f"--teacher_model teacher --lmbda 0.5 {ZERO3}"),
}
CASES = RESUMED | RESUMED_ON_TWO_RANKS | REPEATED_ON_TWO_RANKS


def trained(name, flags=""):
    """The logged losses and gradient norms, and the last weights."""
    method, own = CASES[name]
    trainer = build(argv(method, "policy", "rows.jsonl", f"{COMMON} {own} --output_dir {name} {flags}"))
    if not trainer.options.resume_from_checkpoint:
        tiny.perturb(trainer.model)
    trainer.train(resume_from_checkpoint=trainer.options.resume_from_checkpoint)
    trainer.accelerator.wait_for_everyone()
    logs = [row for row in trainer.state.log_history if "loss" in row]
    last = weights(Path(trainer.args.output_dir, "checkpoint-3"))
    return {
        "losses": [row["loss"] for row in logs],
        "gradient_norms": [row["grad_norm"] for row in logs],
        "weights": torch.cat([last[key].flatten() for key in sorted(last)]).tolist(),
    }


def saving_each_step(name):
    return trained(name, "--save_steps 1")


def record(archive):
    for folder, family in (("policy", "llama"), ("teacher", "qwen3")):
        tiny.model(family).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    tiny_vision.save("qwen2_5_vl", Path("vlm"))
    tiny_vision.write_rows(Path("images"), tiny_vision.ROWS[:2])
    tiny.write_jsonl(Path("rows.jsonl"), tiny.rows(12))
    shutil.copy(Path(tiny.__file__).with_name("rewards_plugin.py"), "reward.py")
    inputs = list(Path().iterdir())

    names = [*RESUMED_ON_TWO_RANKS, *REPEATED_ON_TWO_RANKS]
    (on_two, _), _ = on_ranks(each, [(saving_each_step, name) for name in names], Path.cwd())
    results = dict(zip(names, on_two, strict=True)) | {name: saving_each_step(name) for name in RESUMED}
    Path("results.json").write_text(json.dumps(results))
    with tarfile.open(archive, "w:xz") as stored:
        for path in [*inputs, "results.json", *(f"{name}/checkpoint-1" for name in RESUMED | RESUMED_ON_TWO_RANKS)]:
            stored.add(path, filter=lambda member: None if member.name.endswith("zero_to_fp32.py") else member)


if __name__ == "__main__":
    from tests.train.released_runs import record as importable  # the ranks find its functions by their module's name

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        importable(sys.argv[1])
