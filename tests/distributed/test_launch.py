"""Starting ranks, and ending them when one fails. Each test is a real launch."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from swiftrl.commands.failures import Failure, first_failure
from tests import tiny
from tests.running import argv, environment, free_port, logged, swiftrl

FAILING = """
import os, pathlib, signal, time
from swiftrl.rewards import reward

@reward
def failing(completions, trainer_state):
    if trainer_state.global_step == 2 and int(os.environ.get("RANK", 1)):
        pathlib.Path("failed").touch()
        {action}
    return [len(text) for text in completions]
"""


@pytest.fixture
def start(model_folder, tmp_path):
    """Start a run whose second rank does `action` in its third step. Nothing of it may be left afterwards."""
    rows, family = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(12)), set()

    def follow(launcher):
        """A rank that outlived its launcher could no longer be found from it."""
        with suppress(psutil.NoSuchProcess):
            while launcher.is_running():
                family.update([launcher, *launcher.children(recursive=True)])
                time.sleep(0.5)

    def start(action, flags="", launcher=(), **variables):
        Path("failing.py").write_text(FAILING.format(action=action))
        flags = f"--external_plugins failing.py --reward_funcs failing --per_device_train_batch_size 4 {flags}"
        flags += " --reward_timeout 120"  # so that the reward runs in a worker process, as it does by default
        command = [sys.executable, *launcher, "-m", "swiftrl", *argv("grpo", model_folder(), rows, flags)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        run = subprocess.Popen(command, env=environment(**variables), start_new_session=True, **pipes)
        threading.Thread(target=follow, args=(psutil.Process(run.pid),), daemon=True).start()
        return run

    yield start
    left = list(filter(is_alive, psutil.wait_procs(list(family), timeout=3)[1]))
    for process in left:
        process.kill()
    assert not left


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def seconds_since_failure():
    return time.time() - Path("failed").stat().st_mtime


def test_a_ranks_error_is_the_first_thing_shown(start):
    run = start("raise KeyError('no such answer')", "--deepspeed zero3", NPROC_PER_NODE="2")
    printed, errors = run.communicate(timeout=300)
    assert run.returncode == 2 and seconds_since_failure() < 60
    note, _, errors = errors.partition("\n")
    assert note.startswith("note: memory allows --deepspeed None")
    assert errors.startswith("swiftrl: error: ") and "no such answer" in errors.splitlines()[0]
    assert "swiftrl/" not in errors and len(errors.splitlines()) < 15  # the plugin's traceback, and none of ours
    assert "checkpoint-2 is whole" in errors and errors.splitlines()[-1].startswith("  NPROC_PER_NODE=2 swiftrl rlhf")
    assert printed.count("step  2/18") == 1


def test_two_nodes_train_and_both_end_when_a_rank_is_killed(start):
    shared = {"NNODES": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    nodes = [start("os.kill(os.getppid(), signal.SIGKILL)", NODE_RANK=rank, **shared) for rank in "01"]
    (printed, _), (silent, errors) = (node.communicate(timeout=300) for node in nodes)
    assert all(node.returncode for node in nodes) and seconds_since_failure() < 60
    assert "rank 1 ended with SIGKILL" in errors
    assert "2 x CPU" in printed and not silent
    (folder,) = Path("out").iterdir()
    assert len(logged(folder, "loss")) == 2


def wait_for_failure(run):
    while not Path("failed").exists():
        assert run.poll() is None, run.stderr.read()
        time.sleep(0.2)


def test_sigterm_to_every_process_saves_and_says_how_to_resume(start):
    flags = "--deepspeed zero2 --dataloader_num_workers 1"
    run = start("while os.path.exists('failed'): time.sleep(0.1)", flags, NPROC_PER_NODE="2")
    wait_for_failure(run)
    for process in [launcher := psutil.Process(run.pid), *launcher.children(recursive=True)]:  # as Slurm does
        process.terminate()
    time.sleep(1)
    Path("failed").unlink()
    errors = run.communicate(timeout=120)[1]
    assert run.returncode == 143 and "stopped by SIGTERM after step 3" in errors, errors
    assert errors.endswith("--resume_from_checkpoint auto\n")
    assert len(list(Path("out").glob("*/checkpoint-3/global_step3/*optim_states.pt"))) == 2


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_a_second_ctrl_c_exits_at_once(ranks, start):
    run = start("time.sleep(600)", NPROC_PER_NODE=ranks)
    wait_for_failure(run)
    os.killpg(run.pid, signal.SIGINT)
    assert "Stopping after this step" in run.stderr.readline() + run.stderr.readline() and run.poll() is None
    os.killpg(run.pid, signal.SIGINT)
    run.communicate(timeout=20)
    assert run.returncode == 130


def test_a_rank_that_keeps_the_others_waiting_is_named(start):
    run = start("time.sleep(600)", "--ddp_timeout 15", NPROC_PER_NODE="2")
    errors = run.communicate(timeout=300)[1]
    assert run.returncode == 1 and "rank 0 waited longer than --ddp_timeout" in errors
    assert "rank 1 was in scoring, at step 3" in errors


def test_ranks_end_when_their_launcher_is_killed(start):
    run = start("time.sleep(600)", NPROC_PER_NODE="2")
    wait_for_failure(run)
    ranks = psutil.Process(run.pid).children(recursive=True)
    run.send_signal(signal.SIGKILL)
    run.communicate(timeout=60)  # which waits for all that hold its pipes
    assert len(ranks) >= 2


def test_under_accelerate_launch(start):
    launcher = f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {free_port()}"
    run = start("pass", "--max_steps 3", launcher.split())
    printed, errors = run.communicate(timeout=300)
    assert run.returncode == 0, errors
    assert printed.count("2 x CPU") == printed.count("step 3/3") == printed.count("Speed  ") == 1
    (folder,) = Path("out").iterdir()
    for row in tiny.read_jsonl(folder / "logging.jsonl")[:3]:
        assert row["time/wait"] > 0
        assert sum(value for name, value in row.items() if name.startswith("time/")) == pytest.approx(row["step_time"])


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"NPROC_PER_NODE": "two"}, "is not a count"),
        ({"NNODES": "2"}, "needs MASTER_ADDR and NODE_RANK"),
        ({"NNODES": "2", "NODE_RANK": "2", "MASTER_ADDR": "127.0.0.1"}, "from 0 to 1"),
        ({"NPROC_PER_NODE": "2", "MASTER_PORT": "99999"}, "is not a port"),
        ({"LOCAL_RANK": "0", "ACCELERATE_USE_DEEPSPEED": "true"}, "give swiftrl --deepspeed"),
    ],
)
def test_mistakes_in_the_variables(variables, message):
    done = swiftrl(["sft", "--model", "m", "--dataset", "d"], **variables)
    assert done.returncode == 2 and message in done.stderr


def test_which_failure_came_first(tmp_path):
    assert "rank 1 ended with exit code 3" in first_failure(tmp_path, {0: -15, 1: 3}).text
    (tmp_path / "failed-2").write_text(Failure(1, "lost its peer").written())
    (tmp_path / "failed-1").write_text(Failure(2, "the cause").written())
    assert first_failure(tmp_path, {0: 1, 1: 2, 2: -15}) == Failure(2, "the cause")
    assert "rank 2 ended with SIGSEGV" in first_failure(tmp_path, {0: 1, 1: -15, 2: -11}).text
