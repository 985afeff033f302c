"""Run one training command to its end, and read its time and memory. It is the same for every tool."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from resource import struct_rusage
from statistics import fmean
from typing import TextIO

import psutil

GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
HAS_GPU = bool(GPU and shutil.which("nvidia-smi")) and not subprocess.run("nvidia-smi", capture_output=True).returncode
SPARE_GIB = 0.6  # a run that leaves less is ended, since a machine without swap stalls before its kernel does that


@dataclass(frozen=True)
class Figures:
    step_s: float  # the trainer's `train_runtime` over its steps, the first included
    outside_s: float  # the rest of the process's life
    peak_gib: float  # the process's resident memory, or what the GPU has in use, read ten times a second
    completion_tokens: float
    passes_s: float  # forward and backward in a step, which only swiftrl logs
    stolen: float = 0  # the share of the cores' time that a virtual machine's host gave to others


def measure(command: list[str], log: Path) -> Figures | None:
    """None if it fails. The command gets an `--output_dir`, under which it must write a logging.jsonl."""
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": GPU, "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryDirectory() as output, log.open("w") as stream:
        watcher = _watch_gpu() if HAS_GPU else None
        started, stolen = time.perf_counter(), _stolen_seconds()
        process = subprocess.Popen([*command, "--output_dir", output], stdout=stream, stderr=stream, env=variables)
        process.returncode, usage = _wait(process.pid, stream)
        wall, peak = time.perf_counter() - started, usage.ru_maxrss / 2**20
        stolen = (_stolen_seconds() - stolen) / wall
        if watcher:
            watcher.terminate()
            peak = max(map(int, watcher.communicate()[0].split())) / 2**10
        lines = [line for path in Path(output).rglob("logging.jsonl") for line in path.read_text().splitlines()]
    if process.returncode:
        return None
    rows = list(map(json.loads, lines))
    runtime, steps = (
        next(row["train_runtime"] for row in rows if "train_runtime" in row),
        sum("loss" in r for r in rows),
    )
    means = [
        fmean([row[key] for row in rows if key in row] or [0]) for key in ("completions/mean_length", "time/train")
    ]
    return Figures(*(round(value, 2) for value in (runtime / steps, wall - runtime, peak, *means, stolen)))


def _wait(pid: int, log: TextIO) -> tuple[int, struct_rusage]:
    while not (ended := os.wait4(pid, os.WNOHANG))[0]:
        if psutil.virtual_memory().available < SPARE_GIB * 2**30:
            os.kill(pid, signal.SIGKILL)
            print("The benchmark ended this run: the machine's memory was nearly used up.", file=log)
            return os.wait4(pid, 0)[1:]
        time.sleep(0.1)
    return ended[1:]


def _stolen_seconds() -> float:
    """So far, on average over the cores that this process may use."""
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    counts = map(str.split, Path("/proc/stat").read_text().splitlines())
    return fmean(int(line[8]) for line in counts if line[0] in cores) / os.sysconf("SC_CLK_TCK")


def _watch_gpu() -> subprocess.Popen:
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=100"]
    return subprocess.Popen(["nvidia-smi", f"--id={GPU}", *query], stdout=subprocess.PIPE, text=True)
