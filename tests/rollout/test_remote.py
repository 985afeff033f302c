"""The trainer's side of a server, and `swiftrl rollout`'s refusals. None of this needs vLLM."""

import random
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
import torch

from swiftrl.cli import main
from swiftrl.errors import UserError
from swiftrl.rollout.engine import Completion, Output, Request, Sampling
from swiftrl.rollout.vllm import jobs
from swiftrl.rollout.vllm.client import Client
from swiftrl.rollout.vllm.remote import Remote
from swiftrl.runs.clock import PhaseClock
from tests import tiny
from tests.running import argv, free_port


def test_jobs_come_back_from_their_bytes():
    for seed in range(30):
        rng = random.Random(seed)
        images = [
            jobs.MediaInput(-key, "image", [key, key + 1], {"pixel_values": torch.randn(key, 3)}) for key in (1, 2)
        ]
        work = [
            jobs.VllmJob(
                rng.choices(range(99), k=5), rng.randint(1, 8), 9, seed, rng.choices(images, k=rng.randint(0, 2))
            )
            for _ in range(rng.randint(1, 4))
        ]
        got, sampling = jobs.from_bytes(jobs.to_bytes(work, Sampling(0.7, stop_words=("\u732b\n",))))
        assert repr(got) == repr(work)
        assert (sampling.temperature, sampling.stop_words) == (0.7, ["\u732b\n"])


def test_only_the_parts_of_one_group_are_joined():
    work = [jobs.VllmJob([1], 2, 9, 10, []), jobs.VllmJob([1], 2, 9, 12, []), jobs.VllmJob([1], 2, 9, 50, [])]
    work.append(jobs.VllmJob([2], 2, 9, 52, []))
    assert [(job.seed, job.count) for job in jobs.joined(work)] == [(10, 4), (50, 2), (52, 2)]


class EchoServer:
    """Its completions repeat the prompt. It holds back a call with the prompt [0] until it is released."""

    def __init__(self):
        self.calls, self.released = [], threading.Event()

    def call(self, route, asked, body):
        work, _ = jobs.from_bytes(body)
        self.calls.append([job.ids for job in work])
        if work[0].ids == [0]:
            assert self.released.wait(30)
        return [[vars(Completion(job.ids, [0.0], False))] * job.count for job in work]


def test_a_slow_request_holds_back_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr("swiftrl.rollout.vllm.remote.check_servers", mock.Mock())
    first, second = servers = EchoServer(), EchoServer()
    weights, version = mock.Mock(model=tiny.model("llama")), mock.Mock(current=True)
    remote = Remote(None, dict.fromkeys(servers), weights, version, tmp_path, PhaseClock())
    requests = [Request([token], 2, 9, 0) for token in range(3)]
    groups = [[Completion([token], [0.0], False)] * 2 for token in range(3)]
    with remote.session(Sampling()) as session:
        session.add_request(requests[0])
        for index in (1, 2):
            session.add_request(requests[index])
            assert session.step() == [Output(index, groups[index], True)]
        first.released.set()
        assert session.has_unfinished() and session.step() == [Output(0, groups[0], True)]
        assert not session.has_unfinished()
    assert (sorted(first.calls), second.calls) == ([[[0]], [[2]]], [[[1]]])
    expected = [completion for group in groups for completion in group]
    assert remote.generate(requests, Sampling()) == expected and first.calls[-1] == [[0], [2]]
    outputs = []
    assert remote.generate(requests, Sampling(), outputs.append) == expected and len(outputs) == 3
    assert remote.generate([], Sampling()) == remote.generate([], Sampling(), outputs.append) == []


def test_an_unreachable_server_is_named_before_anything_is_made(model_folder, tmp_path, capsys):
    rows, port = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(4)), free_port()
    flags = f"--per_device_train_batch_size 4 --use_vllm true --vllm_mode server --vllm_server_port {port}"
    assert main(argv("grpo", model_folder(), rows, f"{flags} --vllm_server_timeout 0.2")) == 2
    assert f"http://127.0.0.1:{port}: it did not answer in 0.2 s. Start it with" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_another_kind_of_server_and_one_that_freezes_are_named():
    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/health" else 404)
            self.end_headers()

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Other) as server:
        client = Client(f"http://127.0.0.1:{server.server_port}", 0.5)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(UserError, match=f"{client.url}: it answered 404"):
            client.connect()
        server.shutdown()  # it still listens
        with pytest.raises(UserError, match=f"{client.url}: it has not answered for"):
            client.call("generate")


def test_rollout_refuses_an_open_address_without_a_key_and_a_busy_port(monkeypatch, capsys):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    assert main(["rollout", "--model", "m", "--host", "0.0.0.0"]) == 2
    assert "Set VLLM_API_KEY" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert main(["rollout", "--model", "m", "--port", str(busy.getsockname()[1])]) == 2
    assert "Give another --port" in capsys.readouterr().err
