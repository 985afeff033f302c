"""A config means what the same text means on the command line, and LLaMA-Factory's keys what they mean there."""

import json
import random
import shlex
from pathlib import Path

import pytest

from swiftrl.cli import main
from swiftrl.errors import UserError
from swiftrl.options import environment
from swiftrl.options.options import FLAG_GROUPS, flags_in
from swiftrl.options.parser import parse

TEXTS = {
    str: "0123 12:30 1.10 1e3 0x1F 0o17 1_000 yes No on OFF true 2024-01-01 2024-13-45 .inf .nan = None null +1 a,b",
    int: "0123 010 1_000 12:30 0x10 1e3 2.0 +4 08 null",
    float: "0123 1e-5 1E-5 .5 1.10 0.1_0 1:30 .inf 00.5 None",
    bool: "true True yes on OFF no n 0 1 maybe",
}
FACTORY = "train --model_name_or_path m --dataset d --print_config true"


def outcome(words, name):
    try:
        return getattr(parse(["rlhf", *words]), name)
    except UserError as error:
        return str(error)


@pytest.mark.parametrize("seed", range(4))
def test_a_value_is_the_same_from_a_file_and_from_the_command_line(seed):
    rng, base = random.Random(seed), {"model": "m", "dataset": "d"}
    flags = [flag for flag in flags_in(*FLAG_GROUPS["rlhf"]).values() if flag.kind in TEXTS and flag.name not in base]
    for flag in rng.sample(flags, 60):
        texts = rng.choices([*TEXTS[flag.kind].split(), *flag.spec.choices], k=1 + flag.is_list)
        if ("null" in texts and not flag.optional) or flag.name == "hub_token":  # in a file, null leaves a flag out
            continue
        if texts == ["null"] and flag.default is not None:
            continue
        written = "".join(f"\n  - {text}" for text in texts) if flag.is_list else texts[0]
        Path("run.yaml").write_text(f"model: m\ndataset: d\n{flag.name}: {written}\n")
        typed = outcome(["--model", "m", "--dataset", "d", f"--{flag.name}", *texts], flag.name)
        assert outcome(["run.yaml"], flag.name) == typed, (flag.name, texts)


def test_mappings_hold_what_json_would(monkeypatch):
    Path("run.yaml").write_text(
        "model: m\ndataset: d\nseed: 0123\nrun_name: 12:30\noutput_dir: 1.10\n"
        "columns: {2024-01-01: query, no: response}\n"
        "lr_scheduler_kwargs: {<<: {a: 1, min_lr: 1}, min_lr: 1e-6, b: [true, '2', 010, 5_000]}\nENV: {FPS: 1.10}\n"
    )
    options = parse(["sft", "run.yaml"])
    assert (options.seed, options.run_name, options.output_dir) == (123, "12:30", "1.10")
    assert options.columns == {"2024-01-01": "query", "no": "response"}
    assert options.lr_scheduler_kwargs == {"a": 1, "min_lr": 1e-6, "b": [True, "2", "010", 5000]}
    assert environment.media_settings() == {"FPS": "1.10"}


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 10))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "learning_rate: 1e-5\nseed: 1\nlearning_rate: 1e-3", "`learning_rate` is there twice"),
        ("a.yaml", "learning_rate: 1e-5\nlearning-rate: 1e-3", "`learning_rate` is there twice"),
        ("a.yaml", "columns: {a: query, a: response}", "`a` is there twice"),
        ("a.yaml", "train_type: lora\ntuner_type: full", "are one setting"),
        ("a.json", '{"seed": 1, "seed": 2}', "`seed` is there twice"),
        ("a.yaml", ALIASES, "over 20,000 values"),
        ("a.yaml", "system: &a [*a]", "cannot be parsed"),
    ],
    ids=range(7),
)
def test_an_ambiguous_or_endless_config_is_refused(name, text, cause):
    Path(name).write_text(text)
    with pytest.raises(UserError, match=cause):
        parse(["sft", name])


@pytest.mark.parametrize("text", ["{my question: query}", '{"a": {"b": 1}'])
def test_a_repair_of_json_never_guesses(text):
    with pytest.raises(UserError, match="takes a JSON object"):
        parse(["sft", "--model", "m", "--dataset", "d", "--columns", text])


def resolved(line, capsys):
    code = main(shlex.split(f"{FACTORY} {line}"))
    printed, notes = capsys.readouterr()
    return json.loads(printed) if code == 0 else notes


def test_llama_factorys_keys_as_flags(capsys):
    line = (
        "--stage sft --do_train True --finetuning_type lora --template default --flash_attn auto --cutoff_len 512 "
        "--packing False --enable_thinking True --bf16 True --plot_loss True --include_num_input_tokens_seen True "
        "--optim adamw_torch --lora_target all --lora_rank=4 --max_length 7 --dataset a,b --use_galore False "
        "--galore_rank 16 --ppo_target 6.0 --pref_loss sigmoid --temperature 0.95 --ppo_epochs 4 --ld_alpha None "
        "--kto_chosen_weight 1.0 --reward_model_type lora --model_revision main --mix_strategy concat"
    )
    found = resolved(line, capsys)
    assert [found[name] for name in ("max_length", "lora_alpha", "dataset")] == [512, 8, ["a", "b"]]
    assert "`ppo_target` in the command line is not supported" in resolved("--ppo_target 3", capsys)
    assert "Did you mean lora_dropout" in resolved("--lora_dropuot 0", capsys)
    assert "`do_sample`" in resolved("--do_sample false", capsys)


def test_llama_factorys_ppo_samples_as_it_does_there(capsys):
    found = resolved("--stage ppo --reward_model r --reward_model_type full", capsys)
    assert [found[name] for name in ("temperature", "top_p", "top_k", "max_completion_length")] == [0.95, 0.7, 50, 1024]
    assert resolved("--stage ppo --reward_model r --top_p 0.9", capsys)["top_p"] == 0.9


@pytest.mark.parametrize("method", ["--stage kto", "--stage dpo --pref_loss orpo"])
def test_an_sft_term_is_never_dropped(method, capsys):
    assert "`pref_ftx`" in resolved(f"{method} --pref_ftx 0.5", capsys)


def test_more_of_ms_swifts_flags_resolve():
    line = "rlhf --model m --dataset d --loss_type discopop --discopop_tau 0.2"
    assert parse(line.split()).discopop_tau == 0.2


@pytest.mark.parametrize(
    ("variables", "stops"),
    [
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=8", True),
        ("SLURM_PROCID=3 SLURM_NTASKS=8", True),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", False),  # a batch script
        ("SLURM_PROCID=1 SLURM_NTASKS=2 NNODES=2", False),
        ("SLURM_PROCID=3 SLURM_NTASKS=8 LOCAL_RANK=3", False),
    ],
)
def test_sruns_tasks_do_not_each_train_alone(variables, stops, monkeypatch, capsys):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    monkeypatch.setattr("swiftrl.cli.leave", lambda failure: None)
    assert main(["sft", "--model", "m", "--dataset", "d", "--resume_from_checkpoint", "absent"]) == 2
    assert ("NPROC_PER_NODE" in capsys.readouterr().err) == stops


def test_auto_is_one_process_a_gpu(monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "auto")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    assert parse(["sft", "--model", "m", "--dataset", "d"]).world_size == 4
