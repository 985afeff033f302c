"""Checkpoints, and resuming from them, in one process."""

import json
import resource
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from swiftrl import checkpoints
from swiftrl.cli import main
from swiftrl.train.trainer import StepMixin
from tests import tiny, tiny_vision
from tests.resume_helpers import SIX_STEPS, assert_resumes_exactly, ran, steps, tensors
from tests.running import argv, logged, weights

FULL = "--tuner_type full"


@pytest.fixture
def line(model_folder, tmp_path):
    def line(method="sft", flags="", family="llama", rows=8):
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(rows))
        batch = "--per_device_train_batch_size 2 --gradient_accumulation_steps 2"
        return argv(method, model_folder(family), data, f"{SIX_STEPS} {batch} {flags}")

    return line


@pytest.mark.parametrize(
    ("method", "flags", "family", "rows"),
    [
        ("sft", "--lora_dropout 0.3 --neftune_noise_alpha 5 --val_size 2 --eval_steps 2", "llama", 10),
        ("sft", f"{FULL} --group_by_length true", "moe", 7),
        ("sft", "--lora_dropout 0.3 --streaming true", "llama", 40),
        ("dpo", f"{FULL} --sync_ref_model true --ref_model_sync_steps 2", "qwen2", 12),
        ("kto", "--per_device_train_batch_size 1", "llama", 5),
        ("grpo", "--num_iterations 2", "llama", 5),  # a rollout spans the checkpoint
        ("grpo", FULL, "llama", 2),  # in the second epoch
        ("grpo", "--steps_per_generation 3 --num_generations 2 --dynamic_sample true", "llama", 4),  # short last steps
        ("ppo", "--num_ppo_epochs 2 --lora_dropout 0.1", "llama", 8),
        ("ppo", f"{FULL} --num_ppo_epochs 1 --num_mini_batches 2", "qwen2", 9),
    ],
)
def test_three_and_three_steps_are_six(method, flags, family, rows, line):
    assert_resumes_exactly((method, line(method, flags, family, rows)))


def test_a_rollout_with_images_spans_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDEO_MIN_TOKEN_NUM", "2")
    tiny_vision.save("qwen2_5_vl", tmp_path / "model")
    flags = f"{SIX_STEPS} {FULL} --freeze_vit false --per_device_train_batch_size 8 --num_iterations 2"
    assert_resumes_exactly(("seeing", argv("grpo", "model", tiny_vision.write_rows(tmp_path / "data"), flags)))


def test_auto_cuts_the_logs_passes_over_flaws_and_knows_the_end(line, capsys):
    words = line("grpo", "--save_steps 2 --log_completions true")
    folder = ran(words)
    logs, final = steps(folder), tensors(folder / "checkpoint-6")
    completions = (folder / "completions.jsonl").read_text()
    assert main(words) == 0 and "has finished" in capsys.readouterr().out

    (folder / "finished").unlink()  # as if killed after its last save
    assert main(words) == 0 and steps(folder) == logs and not (folder / "checkpoint-7").exists()

    (folder / "finished").unlink()
    (folder / "checkpoint-6/optimizer.pt").write_bytes(b"cut")
    (folder / "checkpoint-4/adapter_model.safetensors").unlink()
    with (folder / "logging.jsonl").open("a") as log:
        log.write('{"loss": 0.')
    assert main([*words, "--resume_from_checkpoint", str(folder / "checkpoint-6")]) == 2
    assert "is not whole: its optimizer.pt" in capsys.readouterr().err
    assert main(words) == 0
    printed, notes = capsys.readouterr()
    assert notes.count("passing over") == 2 and f"Resume   from {folder / 'checkpoint-2'}" in printed
    assert list(Path("out").iterdir()) == [folder.relative_to(Path.cwd())]
    assert steps(folder) == logs and (folder / "completions.jsonl").read_text() == completions
    assert len(logged(folder, "train_runtime")) == 1
    assert all(map(torch.equal, tensors(folder / "checkpoint-6").values(), final.values()))


def test_a_checkpoint_without_a_manifest_resumes_only_by_name(line, capsys):
    whole, folder = ran(line("grpo", "--output_dir whole")), ran(line("grpo"), stop_at=3)
    (folder / "checkpoint-3/checkpoint.json").unlink()
    shutil.rmtree(folder / "checkpoint-3/method_state")
    args = json.loads((file := folder / "checkpoint-3/args.json").read_text())
    file.write_text(json.dumps({name: v for name, v in args.items() if not name.startswith(("data_fi", "reward_on"))}))
    assert steps(ran(line("grpo", f"--resume_from_checkpoint {folder}/checkpoint-3"))) == steps(whole)[3:]
    assert main(line("grpo", f"--output_dir {folder} --add_version false")) == 2
    assert "it has no checkpoint.json" in capsys.readouterr().err


def test_what_differs_is_named(line, capsys):
    folder = ran(line(), stop_at=3)
    harmless = "--per_device_train_batch_size 4 --gradient_accumulation_steps 1 --gradient_checkpointing true"
    words = line(flags=f"{harmless} --learning_rate 0.5")
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("cat", "dog"))
    assert main(words) == 2
    error = capsys.readouterr().err
    assert [text.split(":")[0] for text in error.splitlines()[1:-1]] == ["  --learning_rate", "  the data"]
    assert "0.003, against 0.5" in error and len(steps(folder)) == 3
    assert main([*words, "--resume_from_checkpoint", str(folder / "checkpoint-3")]) == 0
    assert "--learning_rate: 0.003" in capsys.readouterr().err and len(list(Path("out").iterdir())) == 2

    moved = line(flags=f"{harmless} --dataset moved.jsonl --output_dir {folder} --add_version false")
    Path("rows.jsonl").rename("moved.jsonl")
    assert main(moved) == 0 and len(steps(folder)) == 6


@pytest.mark.parametrize(("flags", "family"), [("", "llama"), (FULL, "moe")])
def test_weights_alone(flags, family, line, capsys):
    words = line("dpo", f"{flags} --save_only_model true --save_steps 3", family)
    whole = ran(words)
    words += ["--resume_from_checkpoint", str(whole / "checkpoint-3")]
    assert main(words) == 2 and "add --resume_only_model true" in capsys.readouterr().err
    got, expected = steps(ran([*words, "--resume_only_model", "true"])), steps(whole)[3:]
    assert got[0] == expected[0]  # the weights, the reference, the rows and the rate are those of the fourth step
    assert got[1][1] != expected[1][1] and [row[3] for row in got] == [row[3] for row in expected]


def test_a_stop_saves_the_optimizer_whatever_the_flags(line):
    folder = ran(line(flags="--save_only_model true --save_strategy no"), stop_at=2)
    assert (folder / "checkpoint-2/optimizer.pt").is_file()


def test_pruning_keeps_the_newest_and_the_best(line, monkeypatch):
    seen, prune = [], checkpoints.prune

    def watched(run, *others):
        seen.append([path.name[11:] for path in checkpoints.checkpoints_in(run) if not checkpoints.flaw(path)])
        prune(run, *others)

    monkeypatch.setattr(checkpoints, "prune", watched)
    # The loss falls, so with this the first is the best.
    folder = ran(line(flags="--save_steps 2 --save_total_limit 1 --val_dataset rows.jsonl --greater_is_better true"))
    assert seen == [["2"], ["2", "4"], ["2", "4", "6"]]
    assert {path.name for path in folder.glob("*checkpoint*")} == {"checkpoint-2", "checkpoint-6", "last-checkpoint"}
    for name in ("checkpoint-2", "checkpoint-6"):
        state = json.loads((folder / name / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == str(folder / "checkpoint-2")


def test_early_stopping_counts_on_and_stays_stopped(line):
    words = line(flags="--save_steps 1 --val_dataset rows.jsonl --greater_is_better true --early_stop_interval 3")
    ran(words, stop_at=3)
    folder = ran(words)
    (folder / "finished").unlink()
    assert len(steps(ran(words))) == 4


def test_a_resumed_run_saves_and_stops_as_its_own_flags_say(line):
    ran(line(flags="--val_dataset rows.jsonl"), stop_at=3)
    folder = ran(line(flags="--val_dataset rows.jsonl --save_steps 1 --early_stop_interval 9"))
    assert list(map(checkpoints.step_of, checkpoints.checkpoints_in(folder))) == [3, 4, 5, 6]


def test_an_earlier_runs_later_steps_count_as_older(line):
    words = line(flags="--add_version false --save_steps 2 --save_total_limit 2")
    ran(words)
    folder = ran([*words, "--resume_from_checkpoint", "None", "--overwrite_output_dir", "true"], stop_at=1)
    assert list(map(checkpoints.step_of, checkpoints.checkpoints_in(folder))) == [6, 1]
    assert len(steps(ran(words))) == 6


def test_the_best_weights_are_those_that_are_written_at_the_end(line):
    flags = f"{FULL} --save_steps 2 --val_dataset rows.jsonl --greater_is_better true --load_best_model_at_end true"
    folder = ran(line(flags=f"{flags} --save_final_model true", family="moe"))
    torch.testing.assert_close(weights(folder), weights(folder / "checkpoint-2"), rtol=0, atol=0)


def test_a_checkpoint_names_what_lies_beneath_it(line, model_folder):
    beneath = []
    for place in range(3):
        start = f"--adapters {beneath[-1]}" if beneath else ""
        beneath.append(str(ran(line(flags=f"--max_steps 1 --output_dir out{place} {start}")) / "checkpoint-1"))
    record = json.loads(Path(beneath[-1], "checkpoint.json").read_text())
    assert (record["format_version"], record["base_model"], record["adapters"]) == (
        2,
        model_folder("llama"),
        beneath[:2],
    )


@pytest.mark.parametrize("limit", [20_000, 150_000])  # too little for the weights, and for the optimizer
def test_a_full_disk_leaves_the_last_checkpoint(limit, line, monkeypatch, capsys):
    save, limits = StepMixin._save_checkpoint, resource.getrlimit(resource.RLIMIT_FSIZE)

    def cramped(trainer, *arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]) if trainer.state.global_step == 4 else limits)
        try:
            save(trainer, *arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(StepMixin, "_save_checkpoint", cramped)
        assert main(line(flags=f"{FULL} --save_steps 2 --save_total_limit 1")) == 2
    error = capsys.readouterr().err
    (folder,) = Path("out").iterdir()
    assert "checkpoint-4 could not be written" in error and "checkpoint-2 is whole" in error
    assert [path.name for path in folder.iterdir() if path.is_dir() and not path.is_symlink()] == ["checkpoint-2"]
    assert main(shlex.split(error.splitlines()[-1])[1:]) == 0 and len(steps(folder)) == 6


def test_secrets_reach_no_file_and_no_message(line, monkeypatch, capsys):
    secrets = {name: f"sk-{name}-0123456789" for name in ("flag", "file", "unused", "kwargs", "shell")}
    monkeypatch.setenv("JUDGE_API_KEY", secrets["shell"])
    Path("run.yaml").write_text(
        f"hub_token: {secrets['file']}\nENV:\n  JUDGE_API_KEY: '{secrets['unused']}'\n  PAD_TOKEN: <pad>\nseed: 3\n"
    )
    Path("leaky.py").write_text(
        "import os\ndef leaky(completions, trainer_state):\n"
        "    known = [os.environ[name] for name in ('JUDGE_API_KEY', 'HF_TOKEN', 'MY_SECRET')]\n"
        "    assert not trainer_state.global_step, known\n"
        "    return [len(text) for text in completions]\n"
    )
    variables = shlex.quote(json.dumps({"my_secret": secrets["kwargs"]}))
    flags = f"--config run.yaml --hub_token {secrets['flag']} --model_kwargs {variables}"
    words = line("grpo", f"{flags} --reward_funcs leaky.py:leaky --report_to tensorboard")
    assert main([*words, "--print_config", "true"]) == 0 and main(words) == 2
    said = "".join(capsys.readouterr())
    assert "AssertionError: ['REDACTED', 'REDACTED', 'REDACTED']" in said and "auto # and your --hub_token" in said
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert {"run.yaml", "training_args.bin", "args.json"} <= {path.name for path in files}
    for text in (said.encode(), *(path.read_bytes() for path in files)):
        assert not any(secret.encode() in text for secret in secrets.values())
    assert "PAD_TOKEN: <pad>\nseed: 3" in next(Path("out").glob("*/run.yaml")).read_text()
