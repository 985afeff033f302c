"""Every method on images and clips: the packed path against padded batches, in which the model encodes them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests import tiny, tiny_vision
from tests.running import argv, assert_close, assert_same_steps, build, record, reward_model_of

ROWS = [row | {"label": index % 2 == 0} for index, row in enumerate(tiny_vision.ROWS)]
BATCH = "--per_device_train_batch_size 3 --gradient_accumulation_steps 2 --max_steps 1"
TOWER = "--freeze_vit false --freeze_aligner false"


@pytest.fixture
def data(tmp_path, monkeypatch):
    """With the models `policy` and `other`, whose towers differ too."""
    monkeypatch.setenv("VIDEO_MIN_TOKEN_NUM", "2")
    for name in ("policy", "other"):
        tiny_vision.save("qwen2_5_vl", name)
    tiny.perturb(AutoModelForImageTextToText.from_pretrained("policy"), seed=7).save_pretrained("other")
    return tiny_vision.write_rows(tmp_path / "data", ROWS)


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("dpo", "--ref_model other --precompute_ref_log_probs true"),
        ("kto", "--ref_model other --freeze_aligner false"),
        ("orpo", ""),
        ("simpo", TOWER),
        ("cpo", "--tuner_type full"),
        ("rm", f"{TOWER} --tuner_type full"),
        ("ppo", "--num_generations 2 --max_steps 2 --freeze_aligner false"),
        ("ppo", "--critic_model other"),
        ("gkd", "--teacher_model other --lmbda 0.6 --max_steps 3"),
        ("grpo", "--num_generations 2 --dynamic_sample true --loss_type dapo --ref_model other"),
    ],
)
def test_packed_equals_padded(method, flags, data):
    packed, padded = (
        record(build(argv(method, "policy", data, f"{BATCH} {flags} --padding_free {free}"))) for free in (True, False)
    )
    assert_same_steps(packed, padded)
    assert sum(packed.trained_tokens) < sum(padded.trained_tokens)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_reward_model_that_sees(tuner, data):
    """As --reward_model it gives what it gave in training, and what the processor and the plain model give."""
    stills = tiny_vision.write_rows(Path("stills"), ROWS[:3])
    flags = f"{BATCH} --tuner_type {tuner} --save_strategy steps --val_dataset {stills}"
    trainer = build(argv("rm", "other", stills, flags))
    record(trainer)
    checkpoint = Path(trainer.args.output_dir, "checkpoint-1")
    ppo = build(argv("ppo", "policy", data, f"{BATCH} --reward_model {checkpoint}"))
    shown = [[str(Path("stills", name).resolve()) for name in row.get("images", [])] for row in ROWS[:3]]
    with torch.no_grad():
        scores = reward_model_of(ppo)([row | {"images": paths} for row, paths in zip(ROWS, shown, strict=False)])
    (logged,) = [row["eval_rewards/chosen"] for row in trainer.state.log_history if "eval_loss" in row]
    assert sum(scores) / 3 == pytest.approx(logged, abs=1e-5)
    assert "checkpoint-1" in str(ppo.method.rewards.scoring.labels)
    assert record(ppo).logs[0]["rewards/checkpoint-1/std"] > 0
    if tuner == "full":
        processor, model = (kind.from_pretrained(checkpoint) for kind in (AutoProcessor, AutoModelForImageTextToText))
        question = [{"type": "image"}, {"type": "text", "text": "how is the cat"}]
        text = processor.apply_chat_template(tiny.chat(question, "red"))
        inputs = processor(text=text, images=[tiny_vision.IMAGES["a.png"]], do_resize=False, return_tensors="pt")
        head = load_file(checkpoint / "model.safetensors")["score.weight"][0]
        assert_close(scores[0], (model.model(**inputs).last_hidden_state[0, -1] @ head).detach())
