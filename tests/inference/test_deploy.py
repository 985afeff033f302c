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
from tests.running import ROOT, argv, assert_same_steps, environment, free_port, recorded, swiftrl

KEY, SYSTEM = "a-key-for-this-test", """the "{{ 7 * 6 }}" \\ %} mat é"""
JSON = {"type": "json_object"}


@contextmanager
def deployed(flags):
    port, scratch = (
        free_port(),
        Path(tempfile.mkdtemp()),
    )  # a test's own folder is too long a path for the servers' sockets
    line = [sys.executable, "-m", "swiftrl", "deploy", "--port", str(port), *shlex.split(flags)]
    with open("server.log", "w") as log:
        # PYTHONPATH is set so that the server does not get the older transformers of `make test-extras`.
        variables = environment(TMPDIR=str(scratch), VLLM_CPU_OMP_THREADS_BIND="nobind", PYTHONPATH=str(ROOT))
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


def assert_refused(client, body, name):
    response = requests.post(f"{client.base_url}chat/completions", json=body, headers=client.auth_headers, timeout=60)
    assert response.status_code == 400 and name in response.json()["error"]["message"], response.text


def assert_refuses_malformed(client, asked):
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    for messages in ("a", [], [{"content": "a"}], [{"role": "user"}], tiny.chat([{"type": "text"}]), tiny.chat(image)):
        assert_refused(client, asked | {"messages": messages}, "messages")
    assert_refused(client, asked | {"temprature": 0}, "temprature")
    assert_refused(client, [asked], "JSON object")


@pytest.mark.slow
def test_transformers_serves_a_checkpoint_and_leaves_its_files_alone(trained, model_folder):
    checkpoint = trained(f"--tuner_type full --system {shlex.quote(SYSTEM)}")
    before = {file: file.read_bytes() for file in checkpoint.iterdir() if file.is_file()}
    with deployed(f"--model {checkpoint} --infer_backend pt --max_new_tokens 6 --served_model_name me/it") as client:
        assert_serves(client, "me/it", plain.load(checkpoint), model_folder(), max_tokens=6)
        asked = {"model": "me/it", "messages": tiny.chat("a"), "max_tokens": 2}
        for fields in ({"n": 2}, {"logprobs": True}, {"response_format": JSON}, {"tool_choice": "none"}):
            assert_refused(client, asked | fields, *fields)
        assert_refuses_malformed(client, asked)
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
        asked = {"model": "tuned", "messages": tiny.chat("a")}
        assert_refuses_malformed(client, asked)
        assert_refused(client, asked | {"tool_choice": "required"}, "tool_choice")
        first, _ = client.chat.completions.create(**asked, n=2, temperature=1, logprobs=True).choices
        assert first.logprobs.content[0].logprob < 0
        assert client.chat.completions.create(**asked, response_format=JSON).choices[0].message.content[0] == "{"
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="another").models.list()
        assert (
            requests.post(str(client.base_url.join("/tokenize")), json={"prompt": "a"}, timeout=30).status_code == 401
        )


@pytest.mark.vllm
def test_vllm_serves_several_adapters_and_their_base_teaches_as_a_local_model_does(trained, model_folder, rows):
    """The two share one server, since starting it takes a minute."""
    base = model_folder("qwen2", wide=True)
    first = trained(f"--system {shlex.quote(SYSTEM)} --learning_rate 1", base, out="first")
    second = trained("--lora_rank 20 --use_rslora true --learning_rate 0.3 --seed 1", base, out="second")
    with deployed(f"--adapters one={first} two={second} --served_model_name base --max_logprobs 24") as client:
        question, texts = tiny.chat("why the cat"), set()
        for name, adapters, system in (("one", [first], SYSTEM), ("two", [second], None), ("base", [], None)):
            choice = client.chat.completions.create(model=name, messages=question, max_tokens=1, logprobs=True).choices[
                0
            ]
            messages = [{"role": "system", "content": system}] * bool(system) + question
            best = plain.logits(plain.load(base, *adapters), plain.inputs(base, messages))[0, -1].log_softmax(0).max()
            # vLLM's CPU build applies adapters in half precision.
            assert choice.logprobs.content[0].logprob == pytest.approx(best.item(), abs=0.02), name
            texts.add(round(best.item(), 1))
        assert len(texts) == 3
        assert main(argv("grpo", base, rows, f"--teacher_model_server {client.base_url}")) == 2  # which of the three?
        for method, flags in (
            ("grpo", "--per_device_train_batch_size 8"),
            ("gkd", "--gkd_logits_topk 24 --lmbda 0.5 --max_steps 3"),
            ("gkd", "--gkd_logits_topk 5 --lmbda 0 --seq_kd true --top_k 1 --stop_words qqq"),
        ):
            words = argv(method, model_folder(), rows, f"--max_steps 2 --gradient_accumulation_steps 2 {flags}")
            served = recorded([*words, "--teacher_model_server", str(client.base_url), "--teacher_model", "base"])
            assert_same_steps(served, recorded([*words, "--teacher_model", base]))


def test_adapters_that_vllm_would_apply_in_part_are_refused(trained, model_folder, capsys, monkeypatch):
    monkeypatch.setattr("swiftrl.commands.deploy.require_package", lambda *args: None)
    first = trained(out="first")
    for index, (flags, model, words) in enumerate(
        [("--modules_to_save norm", None, "modules_to_save"), ("", model_folder("qwen2"), "for each base")]
    ):
        second = trained(flags, model, out=str(index))
        line = f"deploy --infer_backend vllm --port {free_port()} --adapters a={first} b={second}"
        assert main(line.split()) == 2 and words in capsys.readouterr().err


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


@pytest.mark.vllm
def test_vllm_on_two_ranks_compares_as_the_built_in_sampler_does(trained, model_folder, rows):
    checkpoint = trained("--learning_rate 1", model_folder("qwen2", wide=True))
    line = f"compare {checkpoint} --val_dataset {rows} --metric acc --max_new_tokens 6 --output_dir"
    assert main(f"{line} own".split()) == 0
    done = swiftrl(f"{line} vllm --infer_backend vllm --write_batch_size 3".split(), NPROC_PER_NODE="2")
    assert done.returncode == 0, done.stderr[-5000:]
    own, theirs = (
        [Path(name, f"{side}.jsonl").read_text() for side in ("before", "after")] for name in ("own", "vllm")
    )
    assert own == theirs and own[0] != own[1]
