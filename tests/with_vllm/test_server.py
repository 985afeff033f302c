"""`swiftrl rollout`, with a real server on loopback."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import requests

from swiftrl.cli import main
from swiftrl.errors import UserError
from swiftrl.rollout.vllm.client import PROTOCOL, PROTOCOL_HEADER, Client
from tests import tiny, tiny_vision
from tests.distributed.test_zero import ZERO3
from tests.running import argv, build, environment, free_port, on_ranks
from tests.with_vllm.watching import ROOMS, STEPS, assert_engine_follows, watched, words

pytestmark = pytest.mark.vllm
KEY = "a-key-for-this-test"
YARN = "--rope_scaling yarn --max_model_len 1024"


@contextmanager
def serving(model, folder, flags=""):
    port = free_port()
    line = f"-m swiftrl rollout --model {model} --port {port} --torch_dtype float32 --vllm_max_model_len 250 {flags}"
    with open(folder / "server.log", "w") as log:
        variables = environment(VLLM_API_KEY=KEY, VLLM_CPU_OMP_THREADS_BIND="nobind")
        server = subprocess.Popen([sys.executable, *line.split()], env=variables, stdout=log, stderr=log)
    server.url, server.flags = f"http://127.0.0.1:{port}", f"--vllm_mode server --vllm_server_port {port}"
    family = []
    try:
        while not Client(server.url, 1)._healthy():
            assert server.poll() is None, (folder / "server.log").read_text()[-5000:]
            time.sleep(0.5)
        family = server.family = psutil.Process(server.pid).children(recursive=True)
        yield server
    finally:
        for process in [server, *family]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


@pytest.fixture(scope="module")
def server(model_folder, tmp_path_factory):
    flags = f"--vllm_enable_lora true --vllm_max_lora_rank 8 {YARN}"
    with serving(model_folder("qwen2", wide=True), tmp_path_factory.mktemp("server"), flags) as server:
        yield server


@pytest.fixture
def line(server, model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(24))
    return lambda flags="": words(model_folder("qwen2", wide=True), rows, f"{server.flags} {YARN} {flags}")


def test_one_server_follows_one_run_after_another(line, tmp_path):
    kept, merged = "--save_strategy steps --save_steps 2 --add_version false", "--vllm_enable_lora false"
    apart = watched(line(kept))
    assert_engine_follows(apart)
    assert all(".lora_" in name for sent in apart.syncs[1:] for name in sent)
    assert_engine_follows(watched(line(f"{merged} --resume_from_checkpoint out/checkpoint-2")), first_step=2)
    (runs, _), _ = on_ranks(watched, [line(f"--tuner_type full --learning_rate 0.03 {ZERO3}")], tmp_path)
    assert_engine_follows(runs[0])
    assert not list(tmp_path.rglob(".weights-*"))
    assert not any(KEY.encode() in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())


def test_episodes_go_through_the_server_turn_by_turn(line):
    seen = watched(line(ROOMS))
    assert_engine_follows(seen)
    assert min(seen.logged("num_turns")) > 1


@pytest.mark.parametrize(("flags", "period"), [("", 1), ("--num_iterations 2 --max_steps 6", 2)])
def test_overlap_is_one_rollout_stale_and_takes_its_ratio_against_the_sampler(line, flags, period, tmp_path):
    trainer = build(line(f"--async_generate true --val_dataset {tmp_path}/rows.jsonl#1 --eval_steps 2 {flags}"))
    policies, trained, submitted = {}, [], []
    engine = trainer.method.generation.engine
    submit, loss = engine.submit, trainer.method.loss

    def noting_submit(requests, sampling):
        submitted.append((trainer.state.global_step, trainer.model.training))
        return submit(requests, sampling)

    def noting_loss(outputs, units):
        if trainer.model.training:
            policies[trainer.state.global_step] = {n: p.detach().clone() for n, p in trainer.model.state_dict().items()}
            trained.append((trainer.state.global_step, units[0].inputs))
        return loss(outputs, units)

    engine.submit, trainer.method.loss = noting_submit, noting_loss
    trainer.train()
    steps = trainer.state.max_steps
    assert [step for step, training in submitted if training] == [0, *range(0, steps - period, period)]
    prompts = [trainer.train_dataset[step // period]["prompt"] for step, _ in trained]
    assert [episode.prompt for _, episode in trained] == prompts
    for step, episode in trained:
        trainer.model.load_state_dict(policies[max(0, (step // period - 1) * period)])
        length = len(episode.completion)
        logits = trainer.model(input_ids=tiny.torch.tensor([episode.prompt + episode.completion])).logits
        plain = (logits[0, -length - 1 : -1] / 0.8).log_softmax(dim=-1)[range(length), episode.completion]
        assert (episode.old_log_probs - plain).abs().max() < 1e-4
    logs = trainer.state.log_history
    assert max(row.get("eval_sampler/log_prob_gap", 0) for row in logs) < 1e-4  # evaluation is never stale
    gaps = [row["sampler/log_prob_gap"] for row in logs if "loss" in row]
    assert gaps[0] < 1e-4 and min(gaps[1:]) > 1e-2


@pytest.mark.parametrize(
    ("method", "flags"),
    [("ppo", "--num_ppo_epochs 1"), ("ppo", "--num_ppo_epochs 1 --tuner_type full"), ("gkd", "--lmbda 1")],
)
def test_ppo_and_gkd_sample_from_the_current_policy(method, flags, server, line, model_folder):
    teacher = f"--teacher_model {model_folder()}" * (method == "gkd")
    flags += f" {STEPS} {server.flags} {YARN} {teacher} --gradient_accumulation_steps 1 --learning_rate 0.05"
    seen = watched(argv(method, model_folder("qwen2", wide=True), "rows.jsonl", flags))
    assert len(seen.syncs) == 4 and max(seen.logged("sampler/log_prob_gap")) < 1e-4 < min(seen.logged("grad_norm"))
    assert not any("score" in name for sent in seen.syncs for name in sent)


def test_every_route_but_health_needs_the_key(server):
    header = {PROTOCOL_HEADER: PROTOCOL}
    assert requests.get(f"{server.url}/health").status_code == 200
    routes = "/swiftrl/begin /swiftrl/read /swiftrl/finish /swiftrl/generate /tokenize /invocations /v1/completions"
    for wrong in ({}, {"authorization": "Bearer another"}):
        for route in routes.split():
            answer = requests.post(f"{server.url}{route}?trainer=a", json={"whole": True}, headers=header | wrong)
            assert answer.status_code == 401, route
        assert requests.get(f"{server.url}/metrics", headers=wrong).status_code == 401
    right = {"authorization": f"Bearer {KEY}"}
    assert requests.post(f"{server.url}/swiftrl/info", headers=header | right).status_code == 200
    assert requests.post(f"{server.url}/swiftrl/info", headers=right).status_code == 409
    assert requests.post(f"{server.url}/collective_rpc", headers=right).status_code == 404
    assert KEY not in " ".join(psutil.Process(server.pid).cmdline())
    for process in [psutil.Process(server.pid), *server.family]:
        listening = {socket.laddr.ip for socket in process.net_connections() if socket.status == "LISTEN"}
        assert listening <= {"127.0.0.1"}


def test_mistakes_name_the_server(server, line, model_folder, monkeypatch, capsys):
    def refused(flags):
        assert main(line(flags)) == 2
        error = capsys.readouterr().err
        assert server.url in error
        return error

    assert "model_type is qwen2, and the policy's is llama" in refused(f"--model {model_folder('llama', wide=True)}")
    assert "rope_scaling is yarn x 4, and the policy's is None" in refused("--rope_scaling default")
    assert "--vllm_max_lora_rank 16" in refused("--lora_rank 16")
    first = build(line("--max_steps 1"))
    first.train()
    build(line("--max_steps 1")).train()
    with pytest.raises(UserError, match="another run has taken it over"):
        first.train()
    monkeypatch.delenv("VLLM_API_KEY")
    assert "Set VLLM_API_KEY" in refused("")


def test_images_and_a_server_that_dies(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDEO_MIN_TOKEN_NUM", "2")
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    data = tiny_vision.write_rows(tmp_path / "data")
    tiny_vision.save("qwen3_vl", model := tmp_path / "model", wide=True)
    with serving(model, tmp_path) as server:
        flags = f"{server.flags} --freeze_vit false --per_device_train_batch_size 24"
        assert_engine_follows(watched(words(model, data, flags)))
        trainer = build(words(model, data, flags))
        os.kill(server.pid, signal.SIGTERM)
        server.wait(60)
        assert not psutil.wait_procs(server.family, timeout=20)[1]
        with pytest.raises(UserError, match=f"{server.url}: the connection was lost"):
            trainer.train()


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_weights_go_over_nccl(model_folder, tmp_path, monkeypatch):
    if tiny.torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a card for each side")
    rows, model = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(24)), model_folder("qwen2", wide=True)
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with serving(model, tmp_path, "--vllm_enforce_eager true --vllm_gpu_memory_utilization 0.2") as server:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        ((seen,),), _ = on_ranks(watched, [words(model, rows, f"{server.flags} --use_cpu false")], tmp_path, 1)
    assert_engine_follows(seen, tolerance=1e-2)
