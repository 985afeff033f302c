"""Stopping and resuming runs, in the tests' process or on ranks."""

import signal

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from swiftrl.errors import Stopped
from tests import tiny
from tests.running import assembled

# Shuffled, with a schedule that falls, and long enough to reach later epochs.
SIX_STEPS = (
    "--max_steps 6 --save_strategy steps --save_steps 100 --lr_scheduler_type cosine --dataset_shuffle true "
    "--train_dataloader_shuffle true --adam_epsilon 1e-8 --learning_rate 0.003 --max_grad_norm 1 "
    "--resume_from_checkpoint auto"
)


class StopAt(TrainerCallback):
    """As if SIGTERM had reached the last rank alone."""

    def __init__(self, trainer, step):
        self.trainer, self.step = trainer, step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.step and args.process_index == args.world_size - 1:
            self.trainer.stop_request.number = signal.SIGTERM


def ran(words, stop_at=None):
    """The run's folder. Its process group stays open."""
    run = assembled(words)
    run.trainer.accelerator.end_training = lambda: None
    if stop_at is None:
        run.train()
    else:
        run.trainer.add_callback(StopAt(run.trainer, stop_at))
        with pytest.raises(Stopped, match=f"stopped by SIGTERM after step {stop_at}"):
            run.train()
    return run.folder.path


def tensors(checkpoint):
    files = sorted(checkpoint.rglob("*.safetensors"))
    return {(file.parent.name[:9], name): tensor for file in files for name, tensor in load_file(file).items()}


def steps(folder):
    names = ("global_step/max_steps", "loss", "grad_norm", "learning_rate", "reward", "kl")
    return [tuple(map(row.get, names)) for row in tiny.read_jsonl(folder / "logging.jsonl") if "step_time" in row]


def assert_resumes_exactly(case):
    name, words = case
    whole = ran([*words, "--output_dir", f"whole-{name}"])
    broken = [*words, "--output_dir", f"broken-{name}"]
    folder = ran(broken, stop_at=3)
    assert ran(broken) == folder
    halfway, got, expected = map(tensors, (folder / "checkpoint-3", folder / "checkpoint-6", whole / "checkpoint-6"))
    assert steps(folder) == steps(whole) and len(steps(whole)) == 6
    assert got.keys() == expected.keys() and all(torch.equal(got[key], expected[key]) for key in got)
    assert not all(torch.equal(got[key], halfway[key]) for key in got)
    return steps(folder)
