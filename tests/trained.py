"""Fixtures for the commands that follow training: infer, deploy, export and report."""

import pytest

from swiftrl.cli import main
from tests import tiny, tiny_vision
from tests.running import argv

SAVED = "--save_strategy steps --add_version false --max_steps 2 --gradient_accumulation_steps 2 --learning_rate 0.2"


@pytest.fixture
def rows(tmp_path):
    return tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(8))


@pytest.fixture
def trained(model_folder, rows, tmp_path):
    """A checkpoint that has moved well away from its start."""

    def trained(flags="", model=None, data=None, method="sft", out="out"):
        assert main(argv(method, model or model_folder(), data or rows, f"{SAVED} --output_dir {out} {flags}")) == 0
        return tmp_path / out / "checkpoint-2"

    return trained


@pytest.fixture
def seeing(tmp_path):
    """A vision-language model's folder, and rows with images."""
    tiny_vision.save("qwen2_5_vl", tmp_path / "seeing")
    return str(tmp_path / "seeing"), tiny_vision.write_rows(tmp_path / "data", tiny_vision.ROWS[:4])
