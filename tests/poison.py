"""Runs in which some steps are not finite."""

import torch
from transformers import TrainerCallback

from swiftrl.errors import Stopped
from swiftrl.model import shards
from tests.running import assembled


def poisoned(case):
    """Whether each step changed the weights, whether they end finite, the folder, and why any stop came."""
    words, what, bad_steps, mark = case  # only pieces with that text
    run = assembled(words)
    trainer, changed, before = run.trainer, [], []
    trainer.accelerator.end_training = lambda: None
    compute, last = trainer.compute_loss, trainer.args.process_index == trainer.args.world_size - 1

    def weights():
        return torch.cat([shards.local(p).flatten().float() for p in trainer.model.parameters() if p.requires_grad])

    def compute_loss(model, batch):
        text = trainer.processing_class.decode(batch.get("prompt_ids", batch.get("input_ids")).flatten())
        loss = compute(model, batch)
        if not (last and trainer.state.global_step + 1 in bad_steps and mark in text):
            return loss
        return loss + torch.inf if what == "loss" else loss + (loss - loss.detach()).sqrt()

    class Watch(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            before[:] = [weights()]

        def on_step_end(self, *args, **kwargs):
            changed.append(not weights().equal(before[0]))

    trainer.compute_loss, stopped = compute_loss, None
    trainer.add_callback(Watch())
    try:
        run.train()
    except Stopped as error:
        stopped = str(error)
    return changed, bool(weights().isfinite().all()), run.folder.path, stopped
