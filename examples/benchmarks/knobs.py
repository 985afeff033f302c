"""Time one GRPO workload under each layout and knob, and print a table.

    python knobs.py [--model MODEL] [--steps 5] [--only WORD ...] [-- --flag value ...]

Run it in an environment with DeepSpeed and vLLM, on an idle machine; on GPUs it needs two. A step's time is the mean
and the range of all steps but the first. Memory is the first rank's peak, as its log has it.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

FULL, VLLM, SERVER = "--tuner_type full", "--use_vllm true", "--use_vllm true --vllm_mode server"
CASES = {  # processes, and flags
    "Built-in sampler, full": (1, FULL),
    "Built-in sampler, LoRA": (1, ""),
    "vLLM, full": (1, f"{VLLM} {FULL}"),
    "vLLM, LoRA": (1, VLLM),
    "vLLM, LoRA, `--vllm_enable_lora true`": (1, f"{VLLM} --vllm_enable_lora true"),
    "vLLM, LoRA, `--sleep_level 1`": (1, f"{VLLM} --sleep_level 1"),
    "vLLM, LoRA, `--sleep_level 2`": (1, f"{VLLM} --sleep_level 2"),
    "vLLM, full, both offloads and `--gc_collect_after_offload`": (
        1,
        f"{VLLM} {FULL} --offload_model true --offload_optimizer true --gc_collect_after_offload true",
    ),
    "Server, LoRA": (1, SERVER),
    "Server, LoRA, `--async_generate true`": (1, f"{SERVER} --async_generate true"),
    "2 ranks, full": (2, FULL),
    "2 ranks, full, `zero2`": (2, f"{FULL} --deepspeed zero2"),
    "2 ranks, full, `zero3`": (2, f"{FULL} --deepspeed zero3"),
    "2 ranks, full, `zero3`, not gathered": (2, f"{FULL} --deepspeed zero3 --ds3_gather_for_generation false"),
    "2 ranks, vLLM, LoRA, `zero3`": (2, f"{VLLM} --deepspeed zero3"),
    "2 ranks, vLLM, LoRA, `zero3`, `--move_model_batches 1`": (2, f"{VLLM} --deepspeed zero3 --move_model_batches 1"),
}
PHASES = {"Handover": ("sync", "sleep", "offload"), "Generation": ("generate",), "Passes": ("reference", "train")}
SWIFTRL = [sys.executable, "-m", "swiftrl"]


@contextmanager
def server(model: str, wanted: bool) -> Iterator[list[str]]:
    """The flags that reach it. On GPUs it takes the second."""
    if not wanted:
        yield []
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    words = ["rollout", "--model", model, "--port", port, "--torch_dtype", "float32", "--vllm_max_model_len", "256"]
    with subprocess.Popen(
        SWIFTRL + words, env=os.environ | {"CUDA_VISIBLE_DEVICES": "1"}, stdout=subprocess.DEVNULL
    ) as process:
        try:
            yield ["--vllm_server_port", port]
        finally:
            process.terminate()


def measure(model: str, steps: int, processes: int, flags: list[str]) -> list[dict]:
    """Two prompts a step and four completions to each. They ask for more than fits, so all cases work alike."""
    with tempfile.TemporaryDirectory() as folder, server(model, "server" in flags) as address:
        prompts = [{"query": f"Write a long story about {count} red foxes."} for count in range(2, 2 + 2 * steps)]
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))
        words = f"""rlhf --rlhf_type grpo --dataset rows.jsonl --output_dir out --add_version false --max_steps {steps}
            --reward_funcs checksum --num_generations 4 --per_device_train_batch_size {8 // processes}
            --max_completion_length 32 --torch_dtype float32 --lora_rank 16 --learning_rate 1e-6
            --gradient_checkpointing false --logging_steps 1 --save_strategy no --report_to none""".split()
        words += ["--model", model, "--external_plugins", str(Path(__file__).resolve().with_name("reward.py"))]
        variables = os.environ | {"NPROC_PER_NODE": str(processes)}
        subprocess.run(SWIFTRL + words + flags + address, cwd=folder, env=variables, stdout=sys.stderr, check=True)
        rows = map(json.loads, Path(folder, "out", "logging.jsonl").read_text().splitlines())
        return [row for row in rows if "step_time" in row][1:]


def table_row(name: str, rows: list[dict]) -> str:
    times = [row["step_time"] for row in rows]
    phases = [fmean(sum(row[f"time/{part}"] for part in parts) for row in rows) for parts in PHASES.values()]
    cells = [name, f"{fmean(times):.1f} ({min(times):.1f} to {max(times):.1f})", *(f"{s:.2f}" for s in phases)]
    return f"| {' | '.join(cells)} | {rows[-1]['memory(GiB)']:.1f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=[""], help="cases whose names hold one of these")
    parser.add_argument("flags", nargs="*", help="further flags for every run")
    options = parser.parse_args()
    print(f"| Case | Step | {' | '.join(PHASES)} | GiB |\n{'|---' * (len(PHASES) + 3)}|")
    for name, (processes, flags) in CASES.items():
        if any(word in name for word in options.only):
            rows = measure(options.model, options.steps, processes, flags.split() + options.flags)
            print(table_row(name, rows), flush=True)
