"""Runs in which some steps are not finite."""

from dataclasses import replace

import torch
from transformers import TrainerCallback

from swiftrl.distributed import shards
from swiftrl.errors import Stopped
from tests.running import assembled


def poisoned(case):
    """Whether each step changed the weights, whether they end finite, the folder, and why any stop came."""
    words, what, bad_steps, mark = case  # only micro-batches with that text
    run = assembled(words)
    trainer, changed, before = run.trainer, [], []
    trainer.accelerator.end_training = lambda: None
    compute, last = trainer.method.loss, trainer.args.process_index == trainer.args.world_size - 1

    def weights():
        return torch.cat([shards.local(p).flatten().float() for p in trainer.model.parameters() if p.requires_grad])

    def poisoned_loss(outputs, units):
        text = trainer.processing_class.decode([token for each in outputs.batch.sequences for token in each.ids])
        loss = compute(outputs, units)
        if not (last and trainer.state.global_step + 1 in bad_steps and mark in text):
            return loss
        poison = torch.inf if what == "loss" else (loss.total - loss.total.detach()).sqrt()
        return replace(loss, total=loss.total + poison)

    class Watch(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            before[:] = [weights()]

        def on_step_end(self, *args, **kwargs):
            changed.append(not weights().equal(before[0]))

    trainer.method.loss, stopped = poisoned_loss, None
    trainer.add_callback(Watch())
    try:
        run.train()
    except Stopped as error:
        stopped = str(error)
    return changed, bool(weights().isfinite().all()), run.folder.path, stopped
