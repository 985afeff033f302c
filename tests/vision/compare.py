"""One step of a trainer, from perturbed weights, against `plain.py` on eager transformers."""

import copy

import pytest
import torch
from peft import get_peft_model
from transformers import AutoConfig, AutoProcessor, TrainerCallback

from tests.rewards_plugin import checksum
from tests.running import argv, assert_close, build, record
from tests.tiny_vision import ROWS
from tests.vision import plain


class Start(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.weights = copy.deepcopy(model.state_dict())


def compare(method, folder, data, flags, rows=ROWS):
    """`data` is the file of `rows`. Returns the trainer."""
    size = len(rows) // 2 * (4 if method == "grpo" else 1)
    batch = f"--per_device_train_batch_size {size} --gradient_accumulation_steps 2"
    trainer, start, responses = build(argv(method, folder, data, f"{batch} --max_steps 1 {flags}")), Start(), []
    trainer.add_callback(start)
    if method == "grpo":
        generate = trainer.method.generation.engine.generate
        trainer.method.generation.engine.generate = lambda *arguments: (
            responses.extend(generate(*arguments)) or responses
        )
    scored, loss_of = [], trainer.method.loss
    trainer.method.loss = lambda outputs, units: scored.append(outputs.values["log_probs"]) or loss_of(outputs, units)
    ours = record(trainer)

    processor = AutoProcessor.from_pretrained(folder)
    load = trainer.runner.source.auto_class.from_pretrained
    config = AutoConfig.from_pretrained(folder)
    config = getattr(config, "thinker_config", config)
    policy, reference = (load(folder, config=copy.deepcopy(config), attn_implementation="eager") for _ in range(2))
    if hasattr(trainer.model, "peft_config"):
        policy = get_peft_model(policy, copy.deepcopy(trainer.model.peft_config["default"]))
    policy.load_state_dict(start.weights)
    sampled = ()
    if method == "grpo":
        ids = [completion.token_ids for completion in responses]
        rewards = checksum([processor.decode(response).removesuffix("<|im_end|>") for response in ids])
        sampled = [ids[first : first + 4] for first in range(0, len(ids), 4)], torch.tensor(rewards).view(-1, 4)
        assert ours.logs[0]["sampler/log_prob_gap"] < 1e-4
    loss = getattr(plain, f"{method}_loss")(policy, reference, processor, rows, *sampled)
    loss.backward()
    if method == "sft":  # the trainer takes the rows in another order
        assert_close(torch.cat(scored).sort().values, plain.learnt_log_probs(policy, processor, rows).sort().values)

    assert ours.losses[0] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    expected = dict(policy.named_parameters())
    largest = max(gradient.norm() for gradient in ours.gradients[0].values())
    assert largest > 1e-3
    for name, parameter in trainer.model.named_parameters():
        if parameter.requires_grad:
            theirs = expected[name].grad
            assert (theirs is None) == (name not in ours.gradients[0]), name
            # A key's bias has no gradient in exact arithmetic, so all that is left of it is rounding.
            if theirs is not None and max(theirs.norm(), ours.gradients[0][name].norm()) > 1e-6 * largest:
                assert_close(ours.gradients[0][name], theirs, name)
    return trainer
