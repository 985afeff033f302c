"""Real servers on loopback, asked through the openai client, and infer on vLLM."""

import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import psutil
import pytest
import requests

from swiftrl.cli import main
from tests import tiny, tiny_vision
from tests.inference import plain
from tests.running import environment, free_port, swiftrl

KEY, SYSTEM = "a-key-for-this-test", """the "{{ 7 * 6 }}" \\ %} mat é"""


@contextmanager
def deployed(flags):
    port, scratch = (
        free_port(),
        Path(tempfile.mkdtemp()),
    )  # a test's own folder is too long a path for the servers' sockets
    line = [sys.executable, "-m", "swiftrl", "deploy", "--port", str(port), *shlex.split(flags)]
    with open("server.log", "w") as log:
        variables = environment(TMPDIR=str(scratch), VLLM_CPU_OMP_THREADS_BIND="nobind")
        server = psutil.Popen(line, env=variables, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
    try:
        while not _is_up(port):
            assert server.poll() is None, Path("server.log").read_text()[-5000:]
            time.sleep(0.5)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0, timeout=120)
    finally:
        family = server.children(recursive=True) if server.poll() is None else []
        with suppress(psutil.NoSuchProcess):
            server.terminate()
        server.wait(60)
        left = [p for p in psutil.wait_procs(family, 10)[1] if p.status() != psutil.STATUS_ZOMBIE]
        for process in left:
            process.kill()
        folders = list(scratch.glob("swiftrl-*"))
        shutil.rmtree(scratch)
    assert not left and not folders


def _is_up(port):
    with suppress(requests.ConnectionError):
        return requests.get(f"http://127.0.0.1:{port}/health", timeout=30).ok
    return False


def assert_serves(client, name, model, base, **limit):
    def expected(system):
        return plain.greedy(model, base, plain.inputs(base, [{"role": "system", "content": system}, *question]), 6)

    def letters(text):  # servers differ in what they make of half a character, and of spaces at the ends
        return "".join(character for character in text if character.isascii() and character.isalnum())

    question = tiny.chat("why the cat")
    assert [each.id for each in client.models.list()] == [name] and letters(expected(SYSTEM)) != letters(expected("no"))
    completion = client.chat.completions.create(model=name, messages=question, **limit)
    assert letters(completion.choices[0].message.content) == letters(expected(SYSTEM))
    parts = client.chat.completions.create(
        model=name, messages=[{"role": "system", "content": "no"}, *question], stream=True, **limit
    )
    assert letters("".join(part.choices[0].delta.content or "" for part in parts if part.choices)) == letters(
        expected("no")
    )


@pytest.mark.slow
def test_transformers_serves_a_checkpoint_and_leaves_its_files_alone(trained, model_folder):
    checkpoint = trained(f"--tuner_type full --system {shlex.quote(SYSTEM)}")
    before = {file: file.read_bytes() for file in checkpoint.iterdir() if file.is_file()}
    with deployed(f"--model {checkpoint} --infer_backend pt --max_new_tokens 6 --served_model_name me/it") as client:
        assert_serves(client, "me/it", plain.load(checkpoint), model_folder(), max_tokens=6)
    assert "--max_new_tokens: no effect below 1024" in Path("server.log").read_text()
    assert all(file.read_bytes() == content for file, content in before.items())


def test_what_a_server_cannot_do_is_said_first(model_folder, capsys, monkeypatch):
    line = f"deploy --model {model_folder()} --infer_backend transformers --port {free_port()}"
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for flags, words in (
            (f"--port {busy.getsockname()[1]}", "cannot be listened on"),
            (f"--api_key {KEY}", "checks no key"),
            ("--served_model_name ../up", "plain --served_model_name"),
        ):
            assert main(f"{line} {flags}".split()) == 2 and words in capsys.readouterr().err
    monkeypatch.setattr("swiftrl.commands.deploy.find_spec", lambda name: None)
    assert main(line.split()) == 2 and "pip install" in capsys.readouterr().err


@pytest.mark.vllm
def test_vllm_serves_an_adapter_behind_a_key(trained, model_folder):
    base = model_folder("qwen2", wide=True)
    checkpoint = trained(f"--modules_to_save embed_tokens --system {shlex.quote(SYSTEM)}", base)
    with deployed(f"--adapters tuned={checkpoint} --api_key {KEY} --max_new_tokens 6") as client:
        assert_serves(client, "tuned", plain.load(base, checkpoint), base)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="another").models.list()
        assert (
            requests.post(str(client.base_url.join("/tokenize")), json={"prompt": "a"}, timeout=30).status_code == 401
        )


@pytest.mark.vllm
def test_vllm_answers_about_images_as_the_built_in_sampler_does(trained, tmp_path):
    tiny_vision.save("qwen2_5_vl", tmp_path / "model", wide=True)
    data = tiny_vision.write_rows(tmp_path / "data", tiny_vision.ROWS[:4])
    checkpoint = trained("--freeze_vit false", tmp_path / "model", data)
    line = f"infer --adapters {checkpoint} --val_dataset {data} --max_new_tokens 6 --result_path"
    assert main(f"{line} own.jsonl".split()) == 0
    done = swiftrl(f"{line} vllm.jsonl --infer_backend vllm --stream true".split())
    assert done.returncode == 0, done.stderr[-5000:]
    assert tiny.read_jsonl(Path("vllm.jsonl")) == tiny.read_jsonl(Path("own.jsonl"))
