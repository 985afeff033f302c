"""`swiftrl plan`, --auto_parallel, and what every run says of its memory."""

import json
import os
import shlex
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest

from swiftrl.cli import main
from swiftrl.options.parser import split_hardware
from swiftrl.planning import hardware
from swiftrl.planning.hardware import PCIE, cluster_of
from tests import tiny
from tests.conftest import ROOT
from tests.running import argv, swiftrl


def nvml(has_nvlink):
    """The driver's answers for three A100s, each of which is known by its index."""

    def link_state(gpu, link):
        if not has_nvlink:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return link > 0

    def memory(gpu):
        used = (1000 * gpu + 24) * 2**20
        return SimpleNamespace(total=40 * 2**30, used=used, free=40 * 2**30 - used)

    return mock.patch.multiple(
        pynvml, nvmlInit=lambda: None, nvmlDeviceGetCount=lambda: 3, nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetUUID="GPU-ab{}".format, nvmlDeviceGetName=lambda gpu: "NVIDIA A100-SXM4-40GB",
        nvmlDeviceGetCudaComputeCapability=lambda gpu: (8, 0), nvmlDeviceGetMemoryInfo=memory,
        nvmlDeviceGetNvLinkState=link_state,
    )  # fmt: skip


@pytest.fixture
def rows(tmp_path):
    return tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(16))


def cluster(line):
    return cluster_of(split_hardware(shlex.split(line))[0])


def test_naming_hardware():
    assert str(cluster("--gpus 8xV100-16GB --nodes 2")) == "2 nodes of 8 x V100-16GB, NVLink"
    assert str(cluster("--gpus 4xa100-40gb-pcie")) == "4 x A100-40GB, PCIe"
    assert str(cluster("--gpus 64x4090")) == "8 nodes of 8 x RTX4090-24GB, PCIe"
    own = cluster("--gpus 2x48GB --gpu-tflops 90 --host_memory=100 --link_bandwidth 60")
    assert (round(own.gpu.gib), own.gpu.tflops, own.gpu.link, own.host_gib) == (47, 90, 60, 100)


@pytest.mark.parametrize("has_nvlink", [True, False])
def test_detecting_hardware(has_nvlink, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,GPU-ab2")
    with nvml(has_nvlink):
        found = cluster("")
    assert (found.per_node, found.gpu.gib, found.gpu.bandwidth) == (2, 40, 1555)
    assert found.free == (40960 - 2024) * 2**20  # on the fullest of them
    assert (found.gpu.link == PCIE) != has_nvlink
    assert cluster("--use_cpu true").is_cpu


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sft --model m --gpus 8xZ100", "Known GPUs: T4-16GB"),
        ("sft --model m --gpus 0xA100", "is not understood"),
        ("sft --model m --gpus 20xA100", "fill no nodes"),
        ("sft --model m --gpus 2xA100 --nodes 0", "at least 1"),
        ("--gpus 2xA100", "takes a training command"),
        ("sft --model @Qwen2.5-0.5B --gpus 1xV100 --torch_dtype bfloat16", "has no bfloat16"),
    ],
)
def test_mistakes(line, message, configs, capsys):
    assert main(["plan", *line.replace("@", f"{configs}/").split()]) == 2
    assert message in capsys.readouterr().err


def test_a_plan_needs_only_a_config(configs, capsys):
    line = f"plan rlhf --model {configs}/Qwen2.5-0.5B --dataset some/hub-id --max_length 4096 --gpus 8xV100-16GB"
    assert main([*line.split(), "--json", "true"]) == 0
    printed, notes = capsys.readouterr()
    plan = json.loads(printed)
    assert "some/hub-id is not on this machine" in notes
    assert plan["fits"] and plan["peak_gib"] < plan["usable_gib"] and plan["env"] == {"NPROC_PER_NODE": 8}
    assert plan["peak_gib"] == pytest.approx(sum(plan["memory_gib"]["training"].values()), abs=0.01)
    assert plan["step_seconds"] <= plan["given"]["step_seconds"] and plan["runners_up"]
    assert main([*line.split(), *shlex.split(plan["flags"])]) == 0
    text = capsys.readouterr().out
    assert "That is the layout as given" in text and "Times are estimates" in text
    assert all(f"  {phase} " in text for phase in ("reference", "training", "host RAM"))


def test_a_plan_reads_lengths_from_the_data(model_folder, rows, capsys):
    assert main(["plan", *argv("sft", model_folder(), rows)]) == 0
    words = tiny.tokenizer()
    longest = max(len(words.apply_chat_template(row["messages"], return_dict=False)) for row in tiny.rows(16))
    assert f"rows of up to {longest - 1} tokens (in the data)" in capsys.readouterr().out  # less the last newline


def test_a_llama_factory_file_is_planned(configs, capsys):
    file = ROOT / "examples/configs/llama_factory_sft.yaml"
    assert main(f"plan train {file} model_name_or_path={configs}/Qwen2.5-0.5B --gpus 2xA100 --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["fits"]


@pytest.mark.parametrize(
    ("flags", "kinds"),
    [
        ("--tuner_type full --max_length 4096 --gpus 1xRTX4090 --host_memory 32", ["RTX4090-24GB", "lora"]),
        ("--max_length 8192 --gpus 1xT4 --host_memory 8", ["T4-16GB", "--quant_bits 4"]),
        ("--max_length 32768 --gpus 1xRTX4090 --host_memory 64", ["RTX4090-24GB", "--max_length"]),
    ],
)
def test_what_would_fit_does(flags, kinds, configs, capsys):
    def plan(suggestion=""):
        os.environ.pop("NPROC_PER_NODE", None)
        assert main(f"plan sft --model {configs}/Qwen2.5-7B --json true {flags} {suggestion}".split()) == 0
        return json.loads(capsys.readouterr().out)

    refused = plan()
    assert not refused["fits"] and all(any(kind in suggestion for suggestion in refused["cures"]) for kind in kinds)
    for suggestion in refused["cures"]:
        count, _, card = suggestion.partition(" x ")
        host = f"--host_memory {int(count) * int(flags.split()[-1])}" if card else ""
        assert plan(f"--gpus {count}x{card} {host}" if card else suggestion)["fits"], suggestion


@pytest.mark.slow
def test_auto_parallel_sets_only_what_was_left_and_learns_the_same(model_folder, rows):
    line = f"sft --model {model_folder()} --dataset {rows} --max_steps 2 --lora_dropout 0 --report_to none".split()
    line += ["--add_version", "false", "--logging_steps", "1", "--use_cpu", "true"]
    done = swiftrl(
        [*line, "--output_dir", "auto", "--auto_parallel", "true", "--deepspeed", "None"], NPROC_PER_NODE="2"
    )
    assert done.returncode == 0, done.stderr
    args = json.loads(Path("auto/args.json").read_text())
    assert done.stdout.count(f"Layout   {args['auto_parallel_flags']}\n") == 1
    assert "--gradient_checkpointing" not in args["auto_parallel_flags"]  # the run chooses that, and the token budget
    assert args["gradient_checkpointing"] is False and args["max_tokens_per_micro_batch"] > 100
    assert "--deepspeed" not in args["auto_parallel_flags"]
    assert (args["per_device_train_batch_size"], args["gradient_accumulation_steps"]) == (1, 8)
    assert main([*line, "--output_dir", "plain"]) == 0
    ours, theirs = (tiny.read_jsonl(Path(name, "logging.jsonl"))[1] for name in ("auto", "plain"))
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)


def test_auto_parallel_stops_if_nothing_fits_and_other_runs_warn(model_folder, rows, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "host_total", lambda: hardware.GIB)
    line = argv("sft", model_folder(), rows, "--max_steps 1")
    assert main([*line, "--auto_parallel", "true"]) == 2
    assert "no layout fits 1 x CPU" in capsys.readouterr().err and not Path("out").exists()
    assert main(line) == 0
    assert "this run may not fit: training needs 1.0 GiB" in capsys.readouterr().err


def test_a_run_gives_its_estimate_and_names_needless_knobs(model_folder, rows, capsys):
    assert main(argv("sft", model_folder(), rows, "--max_steps 1 --gradient_checkpointing true")) == 0
    printed, notes = capsys.readouterr()
    assert printed.index("Memory   about 1.0 of") < printed.index("Model ") and "against 1.0 planned" in printed
    assert "memory allows --gradient_checkpointing false" in notes
    (folder,) = Path("out").iterdir()
    closing = tiny.read_jsonl(folder / "logging.jsonl")[-1]
    assert closing["planned_memory"] == round(json.loads((folder / "plan.json").read_text())["peak_gib"], 2)


def test_running_out_of_memory_is_explained(model_folder, rows, monkeypatch, capsys):
    from swiftrl.rollout import running_batch

    monkeypatch.setattr(running_batch, "sample_tokens", lambda logits, *_: logits.new_empty(2**50))
    assert main(argv("grpo", model_folder(), rows, "--per_device_train_batch_size 8")) == 2
    error = capsys.readouterr().err
    assert "out of memory in generation, at step 1" in error and "The plan was about" in error
    assert "Try --" in error and "Traceback" not in error
