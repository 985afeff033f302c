"""Rewards in processes of their own."""

import math
import os
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from swiftrl.cli import main
from swiftrl.data.rows import Row
from swiftrl.errors import UserError
from swiftrl.options.parser import parse
from swiftrl.rewards.plugins import load_plugins
from swiftrl.rewards.pool import Pool
from swiftrl.rewards.styles import Sample
from tests import tiny
from tests.resume_helpers import SIX_STEPS, ran, steps
from tests.running import argv, build, logged

SAMPLES = [Sample(Row("a.jsonl", n, {}, tiny.chat("q")), text, [1], False) for n, text in enumerate(["a", "bad", "cc"])]
HEAD = "import asyncio, ctypes, os, pathlib, re, subprocess, sys, threading, time\nfrom swiftrl.rewards import *\n"


def state(rows=0):
    return SimpleNamespace(global_step=rows, log_history=[{"loss": n} for n in range(rows)])


@pytest.fixture
def pool():
    made = []

    def pool(source, flags=""):
        Path("mine.py").write_text(HEAD + textwrap.dedent(source))
        load_plugins(["mine.py"])
        line = "rlhf --rlhf_type grpo --model m --dataset d --per_device_train_batch_size 8 --external_plugins mine.py"
        made.append(Pool.of(parse(f"{line} --reward_funcs mine {flags}".split()), "words", {"--dataset": set()}))
        return made[-1]

    yield pool
    for each in made:
        each.close(0)


def scores(pool, rows=0):
    return [own[0] for own in pool.submit(SAMPLES, state(rows), 0).result().scores]


def is_gone(pid):
    for _ in range(100):
        if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize("timeout", [0, 60])
def test_one_lasting_process_and_its_main_thread(timeout, pool):
    made = pool(
        """
        class Mine(ORM):
            def __init__(self, tokenizer):
                self.calls = len(tokenizer)
            def __call__(self, completions, trainer_state):
                assert threading.current_thread() is threading.main_thread()
                self.calls += len(completions)
                return [os.getpid(), self.calls, sum(row["loss"] for row in trainer_state.log_history)]
        orms["mine"] = Mine
        """,
        f"--reward_timeout {timeout}",
    )
    (pid, *first), (same, *second) = scores(made, 3), scores(made, 5)
    assert made.labels == ["Mine"] and (first, second) == ([8, 3], [11, 10])
    assert pid == same and (pid == os.getpid()) == (timeout == 0)


def test_a_worker_imports_no_torch(pool):
    assert scores(pool("@reward\ndef mine(completions): return ['torch' in sys.modules] * 3")) == [0, 0, 0]


def test_mistakes_are_found_at_the_start(pool):
    with pytest.raises(UserError, match="needs the column `answer`"):
        pool("@reward\ndef mine(completions, answer): ...")


FAILURES = {
    "while True: pass": "gave no answer in 1 s",
    "re.match('(a+)+b', 'a' * 99)": "gave no answer in 1 s",  # native code, which holds the interpreter's lock
    "os.kill(os.getpid(), 9)": "ended its process (Killed)",
    "ctypes.string_at(0)": "ended its process (Segmentation fault)",
    "os._exit(3)": "ended its process (exit code 3)",
}


@pytest.mark.parametrize(("action", "message"), FAILURES.items())
def test_a_worker_that_hangs_or_dies_is_replaced(action, message, pool):
    made = pool(
        f"""
        @reward
        def mine(completions, trainer_state):
            if trainer_state.global_step == 1:
                pathlib.Path("child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
                {action}
            return [os.getpid(), len(trainer_state.log_history), 0]
        """,
        "--reward_timeout 1 --reward_on_error skip",
    )
    first = scores(made)[0]
    failed = made.submit(SAMPLES, state(1), 0).result()
    assert message in str(failed.error) and failed.failed == {0, 1, 2} and not failed.is_fatal
    assert ("mine.py" in failed.error.details) == ("os." not in action)
    assert is_gone(int(first)) and is_gone(int(Path("child").read_text()))
    assert scores(made, 2)[1] == 2


RAISING = """
    @reward
    {kind} mine(completions):
        found = []
        for text in completions:
            found.append({{"a": 1, "cc": 2}}[text])
        return found
"""


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("timeout", [0, 60])
def test_an_exception_costs_only_its_completion(kind, timeout, pool):
    made = pool(RAISING.format(kind=kind), f"--reward_on_error skip --reward_timeout {timeout}")
    result = made.submit(SAMPLES, state(), 0).result()
    assert result.failed == {1} and result.error.sample == 1 and "KeyError: 'bad'" in result.error.details
    assert result.scores[::2] == [[1], [2]] and math.isnan(result.scores[1][0])


def test_second_calls_share_one_time_limit(pool):
    source = """
        @reward
        def mine(completions):
            open("calls", "a").write("x")
            time.sleep(0.6)
            raise OSError("it is down")
    """
    result = pool(source, "--reward_on_error skip --reward_timeout 1").submit(SAMPLES * 5, state(), 0).result()
    assert len(result.failed) == 15 and len(Path("calls").read_text()) <= 3


def test_a_reward_can_end_its_own_children(pool):
    source = """
        import multiprocessing
        @reward
        def mine(completions):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            child.start()
            child.join(0.5)
            child.terminate()
            child.join()
            return [child.exitcode] * 3
    """
    assert scores(pool(source, "--reward_timeout 30")) == [-15] * 3


def test_a_wrong_count_is_never_skipped(pool):
    made = pool("@reward\ndef mine(completions): return [1]", "--reward_on_error skip")
    assert made.submit(SAMPLES, state(), 0).result().is_fatal


def test_async_calls_are_bounded(pool):
    source = """
        running = [0]
        async def each(solution_str):
            running[0] += 1
            await asyncio.sleep(0.05)
            seen = running[0]
            running[0] -= 1
            return {"score": seen}
    """
    assert max(scores(pool(source, "--reward_funcs mine.py:each --reward_concurrency 2"))) == 2


@pytest.fixture
def line(model_folder, tmp_path):
    def line(source, flags=""):
        Path("mine.py").write_text(HEAD + "from zlib import crc32\n" + textwrap.dedent(source))
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(30))
        own = "--external_plugins mine.py --reward_funcs mine --reward_timeout 1800 --per_device_train_batch_size 12"
        return argv("grpo", model_folder(), data, f"{SIX_STEPS} {own} {flags}")

    return line


def test_groups_are_scored_as_they_finish_and_stay_in_order(line):
    source = """
        @reward
        def mine(completions, solution):
            with open("calls", "a") as calls:
                print(os.getpid(), len(completions), len(set(solution)), file=calls)
            time.sleep(crc32(completions[0].encode()) % 5 / 100)
            return [crc32(text.encode()) / 2**32 for text in completions]
    """
    expected = steps(ran(line(source, "--output_dir whole --reward_timeout 0")))
    Path("calls").unlink()
    trainer, events = build(line(source, "--reward_num_workers 2")), []
    engine = trainer.method.generation.engine
    start, generate = trainer.method.rewards.scoring.start, engine.generate
    trainer.method.rewards.scoring.start = lambda *arguments: [events.append("submitted"), start(*arguments)]
    engine.generate = lambda *arguments: [generate(*arguments), events.append("sampled")][0]
    trainer.train()
    trainer.close()
    pids, *sizes = map(set, zip(*map(str.split, Path("calls").read_text().splitlines()), strict=True))
    assert len(pids) == 2 and sizes == [{"4"}, {"1"}] and all(is_gone(int(pid)) for pid in pids)
    assert events[:4] == ["submitted"] * 3 + ["sampled"] and steps(trainer.folder.path) == expected


def test_rewards_run_while_the_reference_does(line):
    source = """
        @reward
        def mine(completions):
            while not os.path.exists("scored"):
                time.sleep(0.01)
            return list(map(len, completions))
    """
    trainer = build(line(source, "--max_steps 1 --reward_timeout 60"))
    scored = trainer.runner.run_without_gradients
    trainer.runner.run_without_gradients = lambda *arguments: [scored(*arguments), Path("scored").touch()][0]
    assert trainer.train().global_step == 1


FLAKY = """
    @reward
    def mine(completions, solution, trainer_state):
        for place, text in enumerate(completions):
            if os.path.exists("broken") and trainer_state.global_step == 2 and text == max(completions, key=len):
                raise KeyError("no such answer")
        return [crc32(text.encode()) / 2**32 for text in completions]
"""


def test_a_failure_saves_a_checkpoint_that_resumes_exactly(line, capsys):
    """Rollouts last three micro-batches and steps two, so the step that fails has begun on the rollout before."""
    flags = "--per_device_train_batch_size 4 --gradient_accumulation_steps 2 --steps_per_generation 3"
    source = FLAKY.replace("== 2", "== 1")
    expected = steps(ran(line(source, f"{flags} --output_dir whole")))
    Path("broken").touch()
    assert main(line(source, flags)) == 2
    error = capsys.readouterr().err
    assert error.startswith("swiftrl: error: the reward mine raised KeyError") and 'mine.py", line' in error
    assert "The completion, for " in error and "rows.jsonl:" in error and "checkpoint-1 is whole" in error
    Path("broken").unlink()
    assert steps(ran(line(source, flags))) == expected


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_skipping_leaves_the_completion_out_and_counts_it(method, line, capsys):
    source = """
        @reward
        def mine(completions, response_token_ids):
            return [1 / (ids[0] % 3) for ids in response_token_ids]
    """
    flags = f"--rlhf_type {method} --gradient_accumulation_steps 1 --num_iterations 1 --reward_funcs mine format"
    folder = ran(line(source, f"{flags} --reward_on_error skip --log_completions true --max_steps 2"))
    completions = tiny.read_jsonl(folder / "completions.jsonl")
    lost = [row["mine"].count(None) for row in completions]
    assert sum(lost) and [row["Format"].count(None) for row in completions] == lost
    assert logged(folder, "frac_reward_failed") == pytest.approx([count / 12 for count in lost])
    assert f"{sum(lost)} completions were left unscored" in capsys.readouterr().err
