"""The benchmark's own arithmetic. Its runs are too long for the tests."""

import json
import sys
from argparse import ArgumentTypeError
from functools import partial

import pytest
import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

from swiftrl.options.parser import parse
from tests import tiny
from tests.conftest import ROOT

TOOL = """
import json, pathlib, sys
rows = [{"loss": 1, "time/train": 2}, {"loss": 1, "time/train": 4}, {"train_runtime": 7, "train_loss": 1}]
pathlib.Path(sys.argv[-1], "logging.jsonl").write_text("\\n".join(map(json.dumps, rows)))
"""
WORKER = """
import json, os, sys, time
for line in sys.stdin:
    if "crash" in line:
        raise ValueError("planted")
    time.sleep(60 * ("hang" in line))
    os.write(int(sys.argv[1]), b"[{}, true]\\n")
"""


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "benchmarks")


def test_every_workload_is_a_command(tmp_path):
    from growth import PAIRS
    from workloads import WORKLOADS

    for load, flags in [
        *((load, "") for load in WORKLOADS.values()),
        *(run for pair in PAIRS.values() for run in pair),
    ]:
        assert parse([*load.words(tmp_path), *flags.split()]).method == load.method


def test_a_run_is_read_from_its_log(tmp_path):
    from measure import measure

    figures = measure([sys.executable, "-c", TOOL], tmp_path / "log")
    assert (figures.step_s, figures.passes_s) == (3.5, 3)
    assert measure([sys.executable, "-c", "exit(1)"], tmp_path / "log") is None


def test_a_run_that_uses_up_the_memory_is_ended(tmp_path, monkeypatch):
    import measure

    monkeypatch.setattr(measure, "SPARE_GIB", float("inf"))
    assert measure.measure([sys.executable, "-c", "import time; time.sleep(60)" + TOOL], tmp_path / "log") is None
    assert "memory was nearly used up" in (tmp_path / "log").read_text()


def test_ratios_are_against_the_best_peer_that_ran():
    from compare import against_best
    from measure import Figures

    def runs(*seconds):
        return [Figures(step, 0, 0, 0, 0) for step in seconds]

    tools = {"swiftrl": runs(1, 2, 9), "trl": runs(8), "ms-swift": runs(10), "trl-vllm": []}
    assert against_best(tools, "step_s") == 0.25
    assert against_best({"swiftrl": runs(1)}, "step_s") is None


def test_a_workload_can_name_its_peers():
    from compare import TOOLS, selection

    assert selection("dpo") == ("dpo", list(TOOLS))
    assert selection("grpo-long:trl-vllm:ms-swift") == ("grpo-long", ["swiftrl", "trl-vllm", "ms-swift"])
    for word in ("dpo:verl", "ppo"):
        with pytest.raises(ArgumentTypeError, match="give one of"):
            selection(word)


def test_the_needed_products_are_those_that_torch_counts():
    from limit import _forward
    from peft import LoraConfig, get_peft_model
    from workloads import LORA_RANK

    config = hf.LlamaConfig(**tiny.SIZES)
    model = get_peft_model(hf.LlamaForCausalLM(config), LoraConfig(r=LORA_RANK, target_modules="all-linear"))
    with FlopCounterMode(display=False) as counter:
        model(input_ids=torch.ones(1, 10, dtype=torch.long))
    assert _forward(config.to_dict(), 0, [10])[0] == counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def test_gpu_check_loses_only_the_part_that_crashes_or_hangs(tmp_path):
    from gpu_check import Report, Worker

    report = Report(tmp_path / "report.json", seconds=60)
    worker = Worker([sys.executable, "-c", WORKER], tmp_path / "log")
    for name in ("first", "crash", "hang", "last"):
        report.run(name, partial(worker, [name]), limit=1 if name == "hang" else 30)
        assert list(json.loads(report.path.read_text()))[-1] == name
    report.run("late", partial(worker, ["late"]), limit=30, keep_free=60)
    worker.stop()
    errors = {name: part.get("error") for name, part in json.loads(report.path.read_text()).items()}
    assert errors == {
        "first": None, "crash": "ValueError: planted; see log", "hang": "it took longer than 1 s; see log",
        "last": None, "late": "not run: the time was up",
    }  # fmt: skip
