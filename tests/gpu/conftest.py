import shlex

import pytest

from swiftrl.cli import main
from tests import tiny
from tests.running import COMMANDS


@pytest.fixture
def words(model_folder, tmp_path):
    """A command in bfloat16, with no speed flag."""
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(16))

    def words(method, flags=""):
        teacher = f"--teacher_model {model_folder('llama')}" if method == "gkd" else ""
        return shlex.split(
            f"{COMMANDS[method]} --model {model_folder('qwen2')} {teacher} --dataset {data} --torch_dtype bfloat16 "
            "--gradient_accumulation_steps 8 --max_steps 2 --learning_rate 1e-3 --logging_steps 1 --report_to none "
            f"--write_report false --add_version false --output_dir out {flags}"
        )

    return words


@pytest.fixture
def run(words, capsys):
    """Run a command, and return what it printed."""

    def run(method, flags="", code=0):
        capsys.readouterr()
        assert main(words(method, flags)) == code, capsys.readouterr().err
        return capsys.readouterr()

    return run
