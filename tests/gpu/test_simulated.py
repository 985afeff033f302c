"""What only the simulated GPU can count or arrange: host synchronisations, several GPUs, and too little memory."""

import gc
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from swiftrl.runs.memory import PeakMemory
from tests import tiny
from tests.conftest import ROOT
from tests.running import assembled, build, environment, logged, weights
from tests.simulated_cuda.state import gpu

pytestmark = pytest.mark.simulated
MIB, GIB = 2**20, 2**30
# For a step of one micro-batch: a few more than each makes now. The sampler has a budget of its own.
SYNC_BUDGETS = {
    "sft": 16, "dpo": 18, "kto": 18, "orpo": 16, "simpo": 16, "cpo": 16, "rm": 17, "grpo": 26, "ppo": 33, "gkd": 21,
}  # fmt: skip
SAMPLER_BUDGET = 2  # for ten tokens


@pytest.fixture(autouse=True)
def restored_gpu(monkeypatch):
    for name in ("count", "total", "taken", "hidden"):
        monkeypatch.setattr(gpu, name, getattr(gpu, name))


def leave_allocatable(size):
    """The driver goes on reporting the rest as free, so only an OOM shows the limit."""
    gc.collect()
    gpu.hidden = gpu.free - int(size)


def stored(folder="out"):
    args = json.loads(Path(folder, "args.json").read_text())
    return args["max_tokens_per_micro_batch"], args["gradient_checkpointing"]


@pytest.fixture
def long_rows(tmp_path):
    """Flags for a step whose activations outweigh everything else."""
    rows = [{"messages": tiny.chat(f"{index} " + "the cat sat " * 30, "a dog " * 8)} for index in range(16)]
    return f"--dataset {tiny.write_jsonl(tmp_path / 'long.jsonl', rows)} --lora_dropout 0 --dataset_shuffle false"


@pytest.fixture
def peak_of(run):
    def peak_of(flags):
        gc.collect()
        before = gpu.allocated
        run("sft", f"{flags} --output_dir measured --overwrite_output_dir true")
        return gpu.peak - before

    return peak_of


def test_the_simulator_notices_a_mix_up_a_synchronisation_and_an_oom():
    on_gpu, before = torch.ones(3, device="cuda"), gpu.syncs.total()
    with pytest.raises(RuntimeError, match="same device"):
        on_gpu + torch.ones(3)
    assert (2 * on_gpu).sum().item() == 6 and gpu.syncs.total() == before + 1
    leave_allocatable(MIB)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(MIB, device="cuda")


def second_steps_syncs(words):
    """The host synchronisations of step 2, by the line that made them."""
    run, steps = assembled(words), []

    class Count(TrainerCallback):
        def on_log(self, *args, logs, **kwargs):
            steps.append(Counter(gpu.syncs))

    run.trainer.add_callback(Count())
    run.train()
    return steps[1] - steps[0]


@pytest.mark.parametrize("method", SYNC_BUDGETS)
def test_a_step_keeps_to_its_budget_of_host_synchronisations(method, words):
    flags = {"gkd": "--lmbda 1", "ppo": "--num_ppo_epochs 1"}.get(method, "") + " --save_strategy no"
    one = "--per_device_train_batch_size 8 --gradient_accumulation_steps 1 --max_tokens_per_micro_batch 9999"
    eight = "--per_device_train_batch_size 1 --gradient_accumulation_steps 8 --max_tokens_per_micro_batch 1"
    whole = second_steps_syncs(words(method, f"{flags} {one}"))
    in_sampler = sum(count for line, count in whole.items() if "/rollout/" in line)
    assert in_sampler <= SAMPLER_BUDGET, whole.most_common()
    assert whole.total() - in_sampler <= SYNC_BUDGETS[method], whole.most_common()

    # The clock waits for the GPU before and after a reference's pass. Nothing else waits in a micro-batch.
    split = second_steps_syncs(words(method, f"{flags} {eight} --output_dir split"))
    added = sum(count for line, count in (split - whole).items() if "/rollout/" not in line)
    assert added <= (2 * 7 if method in ("dpo", "kto") else 0), (split - whole).most_common()


def test_one_process_trains_on_one_of_two_gpus_though_bitsandbytes_has_started_cuda(run):
    gpu.count = 2
    printed = run("dpo", "--max_steps 1")
    assert "bitsandbytes" in sys.modules
    assert printed.err.count("using one of 2 GPUs") == 1 and "DPO on 8 pairs" in printed.out


def test_another_programs_memory_is_left_out_of_the_choice(run, long_rows):
    run("sft", f"{long_rows} --max_steps 1")
    assert stored()[0] > 1000 and not stored()[1]
    gpu.taken = gpu.free - int(GIB / 0.9) - 3 * MIB  # the plan's runtime and margin, and a little more
    printed = run("sft", f"{long_rows} --max_steps 1 --output_dir tight")
    assert "chosen for 1.1 GiB of free memory" in printed.out and "do not fit" not in printed.err
    assert stored("tight") != stored()


def test_a_run_that_just_fits_row_by_row_with_checkpointing_still_trains(run, long_rows, peak_of):
    lean = peak_of(f"{long_rows} --gradient_checkpointing true --max_tokens_per_micro_batch 1")
    expected = logged(Path("measured"), "grad_norm")
    assert peak_of(long_rows) > 2 * lean
    leave_allocatable(1.01 * lean)
    printed = run("sft", long_rows)
    assert "do not fit. Using" in printed.err and "with gradient checkpointing, after an OOM" in printed.out
    assert "out of memory at step" not in printed.err
    assert logged(Path("out"), "grad_norm") == pytest.approx(expected, rel=0.02)


def test_a_resume_repeats_the_choice_bit_for_bit_or_says_that_it_cannot(run, long_rows, peak_of):
    flags = f"{long_rows} --lora_dropout 0.1 --save_steps 1"
    needed = peak_of(flags)
    leave_allocatable(needed / 2)
    run("sft", flags)
    assert stored() == stored("out/checkpoint-1") != stored("measured")

    gpu.hidden = 0
    run("sft", f"{flags} --resume_from_checkpoint out/checkpoint-1 --output_dir roomier")
    assert stored("roomier") == stored()
    torch.testing.assert_close(weights(Path("roomier/checkpoint-2")), weights(Path("out/checkpoint-2")), rtol=0, atol=0)

    leave_allocatable(needed / 2)
    printed = run("sft", f"{flags} --resume_from_checkpoint measured/checkpoint-1 --output_dir tighter")
    assert "no longer bit for bit" in printed.err and stored("tighter") == stored()


def test_memory_that_goes_in_the_middle_of_a_run_costs_no_step(words, long_rows, peak_of, capsys):
    needed, run = peak_of(long_rows), assembled(words("sft", long_rows))

    class Take(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            leave_allocatable(needed / 3)

    run.trainer.add_callback(Take())
    run.train()
    assert "out of memory at step 2. Going on with" in capsys.readouterr().err
    assert stored("out/checkpoint-2") == stored() != stored("measured")
    for name in ("loss", "grad_norm", "token_acc"):
        assert logged(Path("out"), name) == pytest.approx(logged(Path("measured"), name), rel=0.02)


def test_a_row_that_cannot_fit_stops_the_run_before_step_1(run, tmp_path, peak_of):
    rows = [{"messages": tiny.chat(str(index), "a dog " * 60)} for index in range(8)]  # longer than the parity check's
    long_rows = f"--dataset {tiny.write_jsonl(tmp_path / 'long.jsonl', rows)} --max_steps 1"
    leave_allocatable(0.8 * peak_of(f"{long_rows} --gradient_checkpointing true --max_tokens_per_micro_batch 1"))
    printed = run("sft", long_rows, code=2)
    assert "not even one row of" in printed.err and "--max_length" in printed.err
    assert "step 1" not in printed.out


def test_beside_vllm_the_peak_is_what_the_driver_lost():
    peak = PeakMemory(torch.device("cuda"), beside_vllm=True)
    gpu.taken += 3 * GIB  # a KV cache that torch does not know of
    peak.sample()
    gpu.taken -= 3 * GIB
    assert peak.gib == pytest.approx(3, abs=0.1)


def test_cudnn_attention_is_off(words):
    torch.backends.cuda.enable_cudnn_sdp(True)
    build(words("sft"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_gpu_check_at_toy_size(tmp_path):
    command = [sys.executable, ROOT / "examples/benchmarks/gpu_check.py", "--simulate", "--output", "check.json"]
    done = subprocess.run(command, env=environment(SIMULATED_GPUS="1"), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    parts = json.loads(Path("check.json").read_text())
    assert parts["machine"]["torch"] == torch.__version__.partition("+")[0] and "passed" in parts["tests"]["tests"]
    for model in ("toy", "toy-VL"):
        assert "variable-length" in parts[f"{model}/parity"]["path"]
        for method in ("sft", "dpo", "grpo"):
            ours, theirs = (parts[f"{model}/{method}/{tool}"] for tool in ("swiftrl", "trl"))
            assert all(
                part[name] > 0 for part in (ours, theirs) for name in ("step_s", "tokens_per_s", "mfu", "peak_gib")
            )
            assert ours["planned_gib"] and ours["first_loss"] == pytest.approx(theirs["first_loss"], abs=0.05)
