"""Check swiftrl on one GPU in under 10 minutes, with no network and no downloaded weights: `make gpu-check`.

It runs the `gpu` tests, the parity check in bfloat16, and SFT, DPO and GRPO beside stock TRL. With vLLM installed it
tests sleep and weight sync too. Each part has a time limit, and the JSON file is written again as each one ends.
"""

import argparse
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any, TextIO

from gpu_workloads import FULL, TOY

ROOT = Path(__file__).resolve().parents[2]
# Seconds: for everything, for each group of tests, and for any other part.
TOTAL, TESTS, PART = 570, 170, 90

Figures = dict[str, Any]


class PartFailed(Exception):
    pass


class Report:
    def __init__(self, path: Path, seconds: float) -> None:
        self.path, self.deadline = path, time.monotonic() + seconds
        self.parts: dict[str, Figures] = {}
        self._lock = Lock()

    def run(self, name: str, part: Callable[[float], Figures], limit: float, keep_free: float = 0) -> bool:
        """`keep_free` seconds of the total are left for later parts."""
        started = time.monotonic()
        limit = min(limit, self.deadline - keep_free - started)
        try:
            figures = part(limit) if limit > 0 else {"error": "not run: the time was up"}
        except PartFailed as failure:
            figures = {"error": str(failure)}
        with self._lock:
            self.parts[name] = {
                "ok": "error" not in figures,
                "seconds": round(time.monotonic() - started, 1),
                **figures,
            }
            draft = self.path.with_suffix(".tmp")
            draft.write_text(json.dumps(self.parts, indent=2) + "\n")
            draft.replace(self.path)
            print(f"{name:<28} {json.dumps(self.parts[name])}", flush=True)
        return "error" not in figures


class Worker:
    """One process of gpu_worker.py. After a crash or a timeout, the next part gets a new one."""

    def __init__(self, command: list[str], log: Path) -> None:
        self.command, self.log = command, log
        self._running: tuple[subprocess.Popen[str], TextIO] | None = None
        log.write_text("")

    def __call__(self, words: list[str], limit: float) -> Figures:
        process, results = self._running = self._running or self._start()
        with suppress(BrokenPipeError):
            print(json.dumps(words), file=process.stdin, flush=True)
        if not select.select([results], [], [], limit)[0]:
            self.stop()
            raise PartFailed(f"it took longer than {limit:.0f} s; see {self.log.name}")
        if not (line := results.readline()):
            self.stop()
            raise PartFailed(f"{last_line(self.log)}; see {self.log.name}")
        figures, is_clean = json.loads(line)
        if not is_clean:
            self.stop()
        return figures

    def stop(self) -> None:
        if self._running:
            kill(self._running[0])
            self._running[1].close()
        self._running = None

    def _start(self) -> tuple[subprocess.Popen[str], TextIO]:
        ours, theirs = os.pipe()
        process = start([*self.command, str(theirs)], self.log, stdin=subprocess.PIPE, pass_fds=[theirs])
        os.close(theirs)
        return process, os.fdopen(ours)


def start(command: list[str], log: Path, **settings: Any) -> subprocess.Popen[str]:
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *map(os.path.abspath, sys.path[1:])]),
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
    }
    with log.open("a") as stream:
        return subprocess.Popen(
            command,
            cwd=ROOT,
            env=variables,
            stdout=stream,
            stderr=stream,
            text=True,
            start_new_session=True,
            **settings,
        )


def kill(process: subprocess.Popen[str]) -> None:
    """With all that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def last_line(log: Path) -> str:
    """Of the last traceback, if the last part has one."""
    lines = log.read_text(errors="replace").rpartition("\n==== part ")[2].strip().splitlines() or ["no output"]
    return ([line for line in lines if re.match(r"[\w.]+(Error|Exception)\b", line)] or lines)[-1][:300]


def run_tests(selection: list[str], log: Path, limit: float) -> Figures:
    log.write_text("")
    pytest = ["env", "OMP_NUM_THREADS=1", sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider"]
    process = start([*pytest, *selection], log)
    try:
        process.wait(limit)
    except subprocess.TimeoutExpired:
        raise PartFailed(f"it took longer than {limit:.0f} s; see {log.name}") from None
    finally:
        kill(process)
    if process.returncode:
        raise PartFailed(f"{last_line(log).strip('= ')}; see {log.name}")
    return {"tests": last_line(log).strip("= ")}


def check(report: Report, logs: Path, scratch: str, simulate: bool) -> None:
    scale, slowness = (TOY, 3) if simulate else (FULL, 1)
    worker = [str(Path(__file__).with_name("gpu_worker.py")), "toy" if simulate else "full", scratch]
    python = [sys.executable, "-m", "tests.simulated_cuda"] if simulate else [sys.executable]
    workers = {
        "swiftrl": Worker([*python, *worker], logs / "swiftrl.log"),
        # By default transformers would download kernels for it.
        "trl": Worker(["env", "USE_HUB_KERNELS=NO", *python, *worker], logs / "trl.log"),
    }
    # Only these files are imported, so the packages that other tests need may be missing.
    files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    processes = str(min(8, max(1, len(os.sched_getaffinity(0)) // 2)))
    tests = {
        "tests": ["-m", "gpu and not real_gpu", "--numprocesses", processes, *files],
        "tests/deepspeed": ["-m", "real_gpu and not vllm", "--numprocesses", "3", *files],
    }
    if simulate:  # `make test-simulated` runs the others
        tests = {"tests": ["-p", "tests.simulated_cuda.plugin", "-m", "gpu", "tests/rollout/test_weights.py"]}
    for_vllm = TESTS if find_spec("vllm") and not simulate else 0

    def in_worker(tool: str, name: str, *words: str) -> bool:
        return report.run(name, partial(workers[tool], list(words)), PART * slowness, keep_free=for_vllm)

    def in_pytest(name: str, selection: list[str]) -> bool:
        return report.run(name, partial(run_tests, selection, logs / f"{name.replace('/', '-')}.log"), TESTS)

    try:
        if not in_worker("trl", "machine", "machine"):
            return
        with ThreadPoolExecutor() as pool:  # nothing is timed yet, so the tests run while the models are written
            testing = [pool.submit(in_pytest, *item) for item in tests.items()]
            models = [model for model in scale.models if in_worker("trl", f"{model}/write", "write", model)]
            for model in models:
                in_worker("swiftrl", f"{model}/parity", "parity", model)
        for future in testing:
            future.result()
        for model in models:
            for method in ("sft", "dpo", "grpo"):
                for tool in workers:
                    in_worker(tool, f"{model}/{method}/{tool}", tool, model, method)
    finally:
        for each in workers.values():
            each.stop()
    if for_vllm:
        in_pytest("tests/vllm", ["-m", "gpu and vllm", "tests/with_vllm/test_colocated.py"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--output", type=Path, default=Path("output/gpu-check/gpu-check.json"), help="logs go beside it"
    )
    parser.add_argument("--seconds", type=float, default=TOTAL, help="the time limit for everything")
    parser.add_argument("--simulate", action="store_true", help="toy sizes on the simulated GPU; no figure means much")
    options = parser.parse_args()
    output = options.output.resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    report = Report(output, options.seconds)
    with tempfile.TemporaryDirectory(prefix="swiftrl-gpu-check-") as scratch:  # 23 GiB of weights
        check(report, output.parent, scratch, options.simulate)
    failed = [name for name, figures in report.parts.items() if not figures["ok"]]
    print(f"\n{output}\n" + (f"Failed: {', '.join(failed)}" if failed else "Every part passed."))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
