"""Model-written code stays inside bubblewrap, and within its limits."""

import os
import shutil
import socket
import subprocess
import uuid
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from swiftrl import sandbox as module
from swiftrl.agents.python_code import code_in
from swiftrl.errors import UserError
from swiftrl.rewards import PythonTests
from swiftrl.sandbox import Sandbox
from tests.agents.playing import QUESTION, call, play

ADD = "def add(a, b):\n    return a + b\n"


@pytest.fixture(scope="module")
def sandbox():
    try:
        Sandbox(20, 256).check()
    except UserError as refusal:
        plain = ["bwrap", "--unshare-all", "--unshare-user", "--disable-userns", "--ro-bind", "/", "/", "true"]
        assert not shutil.which("bwrap") or subprocess.run(plain).returncode, refusal  # or the fault is ours
        pytest.skip(f"this machine cannot confine a program: {refusal}")
    return Sandbox(20, 256)


def test_it_refuses_to_run_unconfined(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="apt install bubblewrap"):
        Sandbox(1, 256).check()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(UserError, match=r"(?s)never run without it.*No permissions"):
        PythonTests(SimpleNamespace(sandbox_timeout=1, sandbox_memory=256))


def test_code_sees_no_file_and_no_variable_of_the_users(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "hunter2")
    (secret := tmp_path / "secret.txt").write_text("hunter2")
    for path in (secret, __file__):
        assert "FileNotFoundError" in sandbox.run(f"print(open({str(path)!r}).read())").errors
    assert "hunter2" not in sandbox.run("import os; print(os.environ)").output
    for path in ("/note", "/dev/note", os.__file__):
        assert "Error" in sandbox.run(f"open({path!r}, 'a')").errors
    assert sandbox.run("open('note', 'w').write('a'); print(open('note').read())").output == "a\n"
    assert sandbox.run("import os; print(os.listdir())").output == "['main.py']\n"


def test_code_cannot_reach_a_listener_on_loopback(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = sandbox.run(f"import socket; socket.create_connection({listener.getsockname()}, 5)")
        assert "ConnectionRefusedError" in result.errors
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_an_endless_loop_ends_with_all_its_processes(sandbox):
    mark = uuid.uuid4().hex
    child = f"[sys.executable, '-c', 'while 1: pass', {mark!r}]"
    code = f"import subprocess, sys\nsubprocess.Popen({child}, start_new_session=True)"
    result = Sandbox(2, 256).run(f"{code}\nprint('started')\nwhile True: pass")
    assert (result.code, result.output) == (None, "started\n")
    left = [process for process in psutil.process_iter(["cmdline"]) if mark in str(process.info["cmdline"])]
    assert not psutil.wait_procs(left, timeout=10)[1]


def test_memory_processes_and_output_end_at_their_limits(sandbox):
    assert "MemoryError" in sandbox.run("bytearray(300 * 2**20)").errors
    assert sandbox.run("bytearray(100 * 2**20)").code == 0
    burst = (
        "import os, time\nfor n in range(100):\n    if not os.fork():\n        time.sleep(9); os._exit(0)\n    print(n)"
    )
    result = sandbox.run(burst)
    assert "BlockingIOError" in result.errors and 20 < len(result.output.split()) < module.MAX_PROCESSES
    result = sandbox.run("for _ in range(100): print('x' * 2**20)")
    assert result.code and len(result.output) == module.MAX_FILE_BYTES
    assert "No space left" in sandbox.run("for n in range(99): open(str(n), 'wb').write(bytes(2**22))").errors


def test_the_reward_runs_each_kind_of_tests(sandbox):
    reward = PythonTests(SimpleNamespace(sandbox_timeout=20, sandbox_memory=256))
    fenced = f"<think>```python\nno\n```</think>So:\n```python\n{ADD}```\nDone."
    cheats = [ADD.replace("+", "-"), "exit(0)", "import os; os._exit(0)", ""]
    assert reward([ADD, fenced, *cheats], tests=[["assert add(1, 2) == 3"]] * 6) == [1, 1, 0, 0, 0, 0]
    assert reward([ADD] * 4, test_list=["['assert add(1, 1) == 2']", None, [], [{"a": 1}]]) == [1, None, None, None]
    check = "def check(candidate):\n    assert candidate(1, 2) == 3"
    assert reward([ADD, cheats[0]], test=[check] * 2, entry_point=["add"] * 2) == [1, 0]
    cases = [{"input": "2\n", "output": "4\n"}, {"input": "3", "output": 9}]
    assert reward(["print(int(input()) ** 2)", "print(4)"], tests=[cases] * 2) == [1, 0]


@pytest.mark.parametrize(
    "text",
    [
        "```bash\npip install x\n```\nThen:\n```python\nf()\n```",
        "```python\nf()\n```\nOutput:\n```\n3\n```",
        "1. Write:\n   ```Python\n   f()\n   ```",
        "```py\ng()\n```\r\n```python3\r\nf()\n```",
        "```\nf()\n```",
    ],
)
def test_the_program_is_the_last_python_block(text):
    assert code_in(text) == "f()\n"


def test_the_tools(sandbox, talking):
    def run(name, code):
        return call(name, f'{{"code": "{code}"}}')

    script = [run("python", "print(6 * 7)"), run("python", "1 / 0"), run("python_tests", "add = min")]
    script += [run("python_tests", "add = max"), "yes"]
    (played,), _ = play(talking(), "--tools python python_tests", script, row=QUESTION | {"tests": "assert add(0, 1)"})
    results = [message["content"] for message in played.sample.messages if message["role"] == "tool"]
    assert results[0] == "42\n" and results[3] == "All tests passed."
    assert "ZeroDivisionError" in results[1] and "AssertionError" in results[2] and not Path("main.py").exists()
