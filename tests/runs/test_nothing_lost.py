"""What a run may replace, and what it survives."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from datetime import datetime
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM

from swiftrl import checkpoints
from swiftrl.cli import main
from swiftrl.options.parser import parse
from swiftrl.runs.resume import resume_command
from tests import tiny, tiny_vision
from tests.resume_helpers import ran, steps, tensors
from tests.running import argv, environment, logged, weights

SAVING = "--max_steps 4 --save_strategy steps --save_steps 2 --gradient_accumulation_steps 1"
AUTO = "--resume_from_checkpoint auto"


@pytest.fixture
def line(model_folder):
    tiny.write_jsonl(Path("rows.jsonl"), tiny.rows(8))
    return lambda flags="", method="sft": argv(method, model_folder(), "rows.jsonl", f"{SAVING} {flags}")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_another_runs_folder_is_refused_and_another_tools_checkpoints_stay(line, capsys):
    for name in "AB":
        ran(line(f"--output_dir {name} --add_version false"))
    before, words = contents("B"), line("--output_dir B --add_version false --resume_from_checkpoint A/checkpoint-2")
    assert main(words) == 2 and "could overwrite" in capsys.readouterr().err and contents("B") == before

    for step in (2, 4):
        Path(f"B/checkpoint-{step}/checkpoint.json").unlink()
    assert main([*words, "--overwrite_output_dir", "true", "--save_total_limit", "1"]) == 0
    assert sorted(path.name for path in Path("B").glob("checkpoint-*")) == [f"checkpoint-{n}" for n in (2, 4, "4.old")]
    assert len(steps(Path("B"))) == 2


def test_overwriting_leaves_only_the_new_model(line):
    flags = "--add_version false --save_final_model true --overwrite_output_dir true"
    ran(line(flags))
    Path("out/README.md").write_text("mine")
    folder = ran(line(f"{flags} --tuner_type full"))
    loaded = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert all(loaded[name].equal(tensor) for name, tensor in weights(folder / "checkpoint-4").items())
    ran(line(flags))
    assert [file.name for file in folder.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert Path("out/README.md").read_text() == "mine"


def test_the_final_weights_replace_no_other_model_unasked(line, model_folder, capsys):
    flags = "--add_version false --save_final_model true"
    shutil.copytree(model_folder(), "base")
    assert main(line(f"{flags} --model base --output_dir base --overwrite_output_dir true")) == 2
    assert "would replace base" in capsys.readouterr().err
    Path("base/model.safetensors").rename("base/pytorch_model.bin")
    assert main(line(f"{flags} --output_dir base")) == 2 and "could overwrite" in capsys.readouterr().err
    Path("mine").mkdir()
    Path("mine/vocab.txt").touch()
    assert (ran(line(f"{flags} --output_dir mine")) / "vocab.txt").exists()


def test_only_flags_that_can_hold_a_secret_are_redacted(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "postgres")
    system = '{"role": "postgres x://a:b@c"}'
    options = parse(
        ["sft", "--model", "m", "--dataset", "d", "--system", system, '--model-kwargs={"MY_API_KEY":"abc123"}']
    )
    for text in (resume_command(options, Path("checkpoint-1")), str(options.as_dict())):
        assert system in text and "abc123" not in text


def test_a_damaged_checkpoint_falls_back_to_the_one_before(line, capsys):
    folder = ran(line(AUTO))
    logs, last = steps(folder), folder / "checkpoint-4"
    final = {name: tensor.clone() for name, tensor in tensors(last).items()}
    for name, damaged in (
        ("trainer_state.json", lambda data: data[:40]),
        ("adapter_model.safetensors", lambda data: data[:-64] + bytes(64)),
        ("optimizer.pt", lambda data: bytes(len(data))),
    ):
        (folder / "finished").unlink()
        (last / name).write_bytes(damaged((last / name).read_bytes()))
        assert main(line(AUTO)) == 0 and f"passing over {last}: its {name} is" in capsys.readouterr().err
        assert steps(folder) == logs and all(map(torch.equal, tensors(last).values(), final.values()))


def test_a_large_checkpoint_is_sampled_throughout(monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_CHECKED", 2**20)
    (draft := Path("run/.saving/checkpoint-1")).mkdir(parents=True)
    (draft / "trainer_state.json").write_text('{"global_step": 1}')
    (draft / "model.safetensors").write_bytes(b"x" * 2**23)
    checkpoints.publish(draft, {})
    saved = Path("run/checkpoint-1")
    assert not checkpoints.flaw(saved)
    (saved / "model.safetensors").write_bytes(b"x" * 2**22 + bytes(2**22))
    assert checkpoints.flaw(saved) == "its model.safetensors is damaged"


@pytest.mark.parametrize(
    ("method", "change"),
    [
        ("kto", lambda row: row | {"label": not row["label"]}),
        ("sft", lambda row: row | {"messages": [message | {"loss_scale": 2} for message in row["messages"]]}),
    ],
)
def test_all_that_is_learnt_from_is_compared(method, change, line, capsys):
    rows = [{"messages": tiny.chat("cat", "dog" * number), "label": number > 2} for number in range(1, 9)]
    tiny.write_jsonl(Path("rows.jsonl"), rows)
    words = line(f"{AUTO} --per_device_train_batch_size 2", method)
    ran(words, stop_at=2)
    tiny.write_jsonl(Path("rows.jsonl"), map(change, rows))
    assert main(words) == 2 and "labels, loss weights or media" in capsys.readouterr().err


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_dated_template_resumes_with_its_first_date(is_recorded, line, monkeypatch):
    Path("dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + tiny.CHATML)
    words = line(f"{AUTO} --chat_template dated.jinja --load_from_cache_file true")
    whole, folder = ran([*words, "--output_dir", "whole"]), ran(words, stop_at=2)
    if not is_recorded:
        args = json.loads((file := folder / "checkpoint-2/args.json").read_text())
        file.write_text(json.dumps({name: value for name, value in args.items() if name != "template_time"}))

    class Later(datetime):
        now = classmethod(lambda cls: cls(2099, 1, 1))

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Later)
    monkeypatch.setattr("swiftrl.options.environment.datetime", Later, raising=False)
    assert steps(ran(words)) == steps(whole) != steps(ran([*words, "--output_dir", "later"]))


def test_data_and_completions_are_never_redacted(line, monkeypatch, capsys):
    monkeypatch.setenv("PGPASSWORD", "postgres")
    tiny.write_jsonl(Path("rows.jsonl"), [{"messages": tiny.chat(f"postgres {n}?", "postgres")} for n in range(4)])
    assert main(["data", "--dataset", "rows.jsonl", "--output", "new.jsonl"]) == 0
    flags = "--val_size 1 --log_completions true --write_report true --system 'Know postgres' --output_dir postgres"
    folder = ran(line(f"{flags} --per_device_train_batch_size 4 --max_steps 1", "grpo"))
    assert "REDACTED" not in capsys.readouterr().out
    for name in ("args.json", "completions.jsonl", "val_dataset.jsonl", "report.html", Path("new.jsonl").absolute()):
        text = (folder / name).read_text()
        assert "postgres" in text and "REDACTED" not in text


def test_a_url_is_retried_fetched_once_and_never_written_out(tmp_path, monkeypatch):
    tiny_vision.save("qwen2_5_vl", tmp_path / "model")
    Path("site").mkdir()

    Image.new("RGB", (56, 56), "red").save("site/a.png")
    requests = Counter()

    class Flaky(SimpleHTTPRequestHandler):
        def do_GET(self):
            requests[self.path] += 1
            self.send_error(503) if requests[self.path] == 1 else super().do_GET()

        def log_message(self, *args):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SWIFT_TIMEOUT", "0")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Flaky, directory="site")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:swordfish@127.0.0.1:{server.server_port}/a.png?signature=marlin"
        rows = [{"messages": tiny.chat(f"<image>{number}", "red"), "images": [url]} for number in range(4)]
        data = tiny.write_jsonl(Path("rows.jsonl"), rows)
        flags = f"{SAVING} --max_steps 1 --val_size 1 --per_device_train_batch_size 4 --num_iterations 2"
        folder = ran(argv("grpo", "model", data, f"{flags} --log_completions true --write_report true"))
        assert list(requests.values()) == [2] and not (folder / "skipped_rows.jsonl").exists()
        for source in ("--load_data_args true", f"--val_dataset {data}"):
            assert main(f"infer --adapters {folder}/checkpoint-1 {source} --max_new_tokens 1".split()) == 0
        server.shutdown()
    assert not [path for path, data in contents(folder).items() if b"swordfish" in data or b"marlin" in data]


def test_damaged_weights_and_a_full_disk_are_named(line, model_folder, monkeypatch, capsys):
    os.truncate(shutil.copytree(model_folder(), Path("cut")) / "model.safetensors", 5000)
    assert main(line("--model cut")) == 2 and "cut has damaged weights" in capsys.readouterr().err

    def full(*args, **kwargs):
        Path("/dev/full").write_text("event")

    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.flush", full)
    assert main(line("--report_to tensorboard")) == 2 and "No space left" in capsys.readouterr().err


def test_the_lock_of_a_killed_compiler_holds_nobody_up(monkeypatch):
    from torch.utils import cpp_extension, file_baton

    from swiftrl.distributed import zero

    monkeypatch.setattr(cpp_extension, "FileBaton", file_baton.FileBaton, raising=False)  # as before torch 2.14
    monkeypatch.setitem(sys.modules, "deepspeed", Mock())
    monkeypatch.setattr("torch.distributed.get_backend", lambda: "gloo")
    Path("lock").touch()
    zero.join_ranks()
    lock = cpp_extension.FileBaton("lock")
    assert lock.try_acquire()
    lock.release()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["1", "2"])
def test_a_live_run_keeps_its_folder_and_outlasts_its_terminal(ranks, line, capsys):
    Path("tmp").mkdir()
    words = line("--max_steps 100000 --save_steps 100000 --add_version false")
    variables = environment(NPROC_PER_NODE=ranks, TMPDIR=str(Path("tmp").absolute()))
    killed = "from swiftrl.scratch import *; own_folder(); os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", killed], env=variables)
    (abandoned,) = Path("tmp").iterdir()
    command = [sys.executable, "-m", "swiftrl", *words]
    without_nohup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=variables, preexec_fn=without_nohup, **pipes) as run:
        try:
            assert any(text.startswith(b"Batching") for text in run.stdout)
            run.stdout.close()
            while run.poll() is None and not (Path("out/logging.jsonl").exists() and logged(Path("out"), "loss")[5:]):
                threading.Event().wait(0.2)
            assert main([*words, "--overwrite_output_dir", "true"]) == 2
            assert "another run is writing" in capsys.readouterr().err
            run.send_signal(signal.SIGHUP)
            assert run.wait(120) == 129
        finally:
            run.kill()
    assert not checkpoints.flaw(Path("out/last-checkpoint")) and not abandoned.exists()
    assert not [*Path("tmp").glob("swiftrl-*"), *Path("tmp").glob("torchelastic*")]
