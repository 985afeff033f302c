"""The Python entry point, from a wheel: the checkout is not on the path."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import swiftrl
from tests import tiny
from tests.conftest import ROOT
from tests.running import logged


@pytest.mark.slow
def test_a_wheel_trains_and_infers_from_python(model_folder, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(8))
    shutil.copytree(ROOT / "swiftrl", "source/swiftrl", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("swiftrl-*.whl")), "installed", "zip")
    Path("where.py").write_text("import swiftrl; open('where', 'w').write(swiftrl.__file__)")
    env = {"PYTHONPATH": tmp_path / "installed"}

    run = swiftrl.run(
        "sft", env=env, model=Path(model_folder()), dataset=(rows,), val_size=2, max_steps=2, system="-be brief",
        external_plugins=["where.py"], use_cpu=True, columns={"label": "mark"}, lora_rank=None, report_to="none",
    )  # fmt: skip
    assert Path("where").read_text().startswith(str(tmp_path / "installed"))
    assert run.checkpoint == run.folder / "checkpoint-2" and (run.folder / "report.html").is_file()
    assert [run.metrics[name] for name in ("loss", "eval_loss")] == [
        logged(run.folder, n)[-1] for n in ("loss", "eval_loss")
    ]

    answered = swiftrl.run(
        "infer", env=env, adapters=run.checkpoint, load_data_args=True, max_new_tokens=1, metric="acc"
    )
    results = tiny.read_jsonl(next(answered.folder.iterdir()))
    assert len(results) == 2 and results[0]["messages"][0]["content"] == "-be brief" and answered.checkpoint is None
    assert (answered.metrics["acc"], answered.metrics["completions/mean_length"]) == (0, 1)


def test_a_failure_carries_the_command_lines_message_and_code():
    with pytest.raises(swiftrl.Failed, match="Did you mean --learning_rate") as failure:
        swiftrl.run("sft", model="m", dataset="d", lerning_rate=1)
    assert (failure.value.exit_code, failure.value.folder) == (2, None)
    with pytest.raises(swiftrl.Failed, match="not 'deploy'"):
        swiftrl.run("deploy")
    assert swiftrl.__all__ == ["Failed", "Result", "__version__", "run"]
