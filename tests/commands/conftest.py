import shlex

import pytest

from swiftrl.cli import main
from tests import tiny
from tests.running import COMMANDS


@pytest.fixture
def words(model_folder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(12))

    def words(method, flags=""):
        return shlex.split(
            f"{COMMANDS.get(method, method)} --model {model_folder()} --dataset {data} --output_dir out --use_cpu true "
            f"--per_device_train_batch_size 4 --gradient_accumulation_steps 2 --logging_steps 1 "
            f"--report_to none --write_report false {flags}"
        )

    return words


@pytest.fixture
def run(words, tmp_path):
    def run(method, flags=""):
        assert main(words(method, flags)) == 0
        return max((tmp_path / "out").glob("v*"), key=lambda path: int(path.name[1:].split("-")[0]))

    return run
