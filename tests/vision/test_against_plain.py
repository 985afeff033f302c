"""Loss and every gradient, on batches that mix image sizes, two clips of different lengths, and plain text."""

import pytest

from swiftrl.model import families
from tests.vision.compare import compare

TOWERS = {
    "frozen": "--tuner_type lora",
    "aligner": "--tuner_type full --freeze_aligner false",
    "lora": "--tuner_type lora --freeze_vit false --freeze_aligner false --gradient_checkpointing true",
    "full": "--tuner_type full --freeze_vit false --freeze_aligner false",
}


@pytest.mark.parametrize("tower", TOWERS)
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "idefics3"])
def test_the_shared_path(family, method, tower, vision_folder, data, capsys):
    assert compare(method, vision_folder(family), data, TOWERS[tower]).runner.mode.share_prefix
    assert "Falling back" not in capsys.readouterr().err


@pytest.mark.parametrize(("method", "tower"), [("sft", "full"), ("dpo", "aligner"), ("grpo", "frozen")])
@pytest.mark.parametrize(
    ("family", "flags", "path"),
    [
        ("llava", "", "no padding, each prompt once, SDPA"),
        ("internvl", "", "no padding, each prompt once, SDPA"),
        ("gemma3", "", "no padding, each prompt once, SDPA"),
        ("qwen3_5", "", "no padding, each prompt once, SDPA"),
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
    assert str(compare(method, vision_folder(family), data, f"{TOWERS[tower]} {flags}").runner.mode) == path
    assert "Falling back" not in capsys.readouterr().err


@pytest.mark.parametrize(("method", "tower"), [("dpo", "aligner"), ("grpo", "frozen")])
def test_an_unknown_image_mask_is_padded(method, tower, vision_folder, data, capsys, monkeypatch):
    monkeypatch.delitem(families.IMAGE_ATTENTION, "gemma3")
    mode = compare(method, vision_folder("gemma3"), data, TOWERS[tower]).runner.mode
    assert str(mode) == "padded batches, each image encoded once"
    assert "image tokens use their own attention mask" in capsys.readouterr().err
