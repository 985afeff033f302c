"""Loss and every gradient, on batches that mix image sizes, two clips of different lengths, and plain text."""

import copy

import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback

from tests.rewards_plugin import checksum
from tests.running import argv, assert_close, build, record
from tests.tiny_vision import ROWS
from tests.vision import plain

TOWERS = {
    "frozen": "--tuner_type lora",
    "aligner": "--tuner_type full --freeze_aligner false",
    "lora": "--tuner_type lora --freeze_vit false --freeze_aligner false --gradient_checkpointing true",
    "full": "--tuner_type full --freeze_vit false --freeze_aligner false",
}


class Start(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.weights = copy.deepcopy(model.state_dict())


def compare(method, folder, data, flags):
    batch = f"--per_device_train_batch_size {12 if method == 'grpo' else 3} --gradient_accumulation_steps 2"
    trainer, start, responses = build(argv(method, folder, data, f"{batch} --max_steps 1 {flags}")), Start(), []
    trainer.add_callback(start)
    if method == "grpo":
        generate = trainer.method.generation.engine.generate
        trainer.method.generation.engine.generate = lambda *arguments: (
            responses.extend(generate(*arguments)) or responses
        )
    ours = record(trainer)

    processor = AutoProcessor.from_pretrained(folder)
    policy, reference = (AutoModelForImageTextToText.from_pretrained(folder) for _ in range(2))
    if hasattr(trainer.model, "peft_config"):
        policy = get_peft_model(policy, copy.deepcopy(trainer.model.peft_config["default"]))
    policy.load_state_dict(start.weights)
    sampled = ()
    if method == "grpo":
        ids = [completion.token_ids for completion in responses]
        rewards = checksum([processor.tokenizer.decode(response).removesuffix("<|im_end|>") for response in ids])
        sampled = [ids[first : first + 4] for first in range(0, len(ids), 4)], torch.tensor(rewards).view(-1, 4)
        assert ours.logs[0]["sampler/log_prob_gap"] < 1e-4
    loss = getattr(plain, f"{method}_loss")(policy, reference, processor, ROWS, *sampled)
    loss.backward()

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
    return trainer.runner.mode


@pytest.mark.parametrize("tower", TOWERS)
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "idefics3"])
def test_the_shared_path(family, method, tower, vision_folder, data, capsys):
    assert compare(method, vision_folder(family), data, TOWERS[tower]).share_prefix
    assert "Falling back" not in capsys.readouterr().err


@pytest.mark.parametrize(("method", "tower"), [("sft", "full"), ("dpo", "aligner"), ("grpo", "frozen")])
@pytest.mark.parametrize(
    ("family", "flags", "path"),
    [
        ("llava", "", "no padding, each prompt once, SDPA"),
        ("internvl", "", "no padding, each prompt once, SDPA"),
        ("gemma3", "", "padded batches, each image encoded once"),
        ("qwen3_5", "", "padded batches, each image encoded once"),
        ("qwen2_5_vl", "--padding_free false", "padded batches"),
        ("idefics3", "--padding_free false", "padded batches"),
        ("qwen3_vl", "--share_prefix false", "no padding, prompts not shared, SDPA"),
        (
            "qwen3_vl",
            "--max_tokens_per_micro_batch 50 --dataloader_num_workers 1",
            "no padding, each prompt once, SDPA",
        ),
    ],
)
def test_other_models_and_paths(family, flags, path, method, tower, vision_folder, data, capsys):
    assert str(compare(method, vision_folder(family), data, f"{TOWERS[tower]} {flags}")) == path
    assert ("Falling back" in capsys.readouterr().err) == (family in ("gemma3", "qwen3_5"))
