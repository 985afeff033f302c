import random
import re
import shlex
import subprocess
import sys
from dataclasses import FrozenInstanceError

import pytest

from swiftrl.errors import UserError
from swiftrl.options.flag import DERIVED, flags_of
from swiftrl.options.options import FLAG_GROUPS
from swiftrl.options.parser import parse

GRPO = "rlhf --rlhf_type grpo --reward_funcs format"


def options(line):
    command, *flags = shlex.split(line)
    return parse([command, "--model", "org/name", "--dataset", "rows.jsonl", *flags])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("sft", {"tuner_type": "lora", "lora_rank": 8, "lora_alpha": 32, "lora_dropout": 0.05, "learning_rate": 1e-4}),
        ("sft", {"lr_scheduler_type": "cosine", "weight_decay": 0.1, "adam_beta2": 0.95, "output_dir": "output/name"}),
        ("sft", {"gradient_accumulation_steps": 16, "eval_strategy": "no", "gradient_checkpointing": None}),
        ("rlhf --rlhf_type grpo --reward_funcs format", {"gradient_accumulation_steps": 8}),
        ("rlhf --rlhf_type grpo --reward_funcs format --per_device_train_batch_size 6", {"generation_batch_size": 24}),
        ("rlhf --rlhf_type grpo --reward_funcs format --steps_per_generation 8", {"gradient_accumulation_steps": 1}),
        ("sft --per_device_train_batch_size 3", {"gradient_accumulation_steps": 6}),
        ("sft --train_type full", {"tuner_type": "full", "learning_rate": 1e-5}),
        ("sft --val_dataset v --save_steps 7", {"eval_strategy": "steps", "eval_steps": 7}),
        (
            "sft --val_dataset v --save_strategy epoch --split_dataset_ratio .1",
            {"eval_strategy": "epoch", "split_dataset_ratio": 0},
        ),
        ("sft --padding_free false", {"share_prefix": False}),
        (r"sft --system 'a\nb'", {"system": "a\nb"}),
        ("sft --torch_dtype bfloat16", {"bf16": True, "fp16": False}),
        ("sft --torch_dtype float32", {"bf16": False, "fp16": False}),
        ("sft --attn_impl flash_attn --enable_cache", {"attn_impl": "flash_attention_2", "load_from_cache_file": True}),
        ("sft --columns \"{'a': 'b'}\" --sequence_parallel_size 1 --use_galore false", {"columns": {"a": "b"}}),
        ("sft --model_kwargs '{\"max_pixels\": 602112}'", {"env": {"MAX_PIXELS": "602112"}}),
        ("sft --custom_register_path b.py --external_plugins a.py", {"external_plugins": ["a.py", "b.py"]}),
        ("sft --mystery 3 --ignore_args_error true --save_total_limit -1", {"save_total_limit": None}),
        ("rlhf --rlhf_type simpo", {"beta": 2.0, "loss_type": "simpo"}),
        ("rlhf --rlhf_type orpo", {"beta": 0.1, "loss_scale": "default"}),
        ("rlhf --loss_type sigmoid sft --loss_weights 1 0.5", {"loss_type": ["sigmoid", "sft"]}),
        ("rlhf --response_length 7 --max_new_tokens 8 --max_completion_length 9", {"max_completion_length": 7}),
        ("rlhf --advantage_estimator rloo", {"scale_rewards": "none", "kl_in_reward": True}),
        ("rlhf --scale_rewards false --vllm_server_host h", {"scale_rewards": "none", "vllm_mode": "server"}),
        ("pt", {"use_chat_template": False, "loss_scale": "all"}),
        ("rlhf", {"rlhf_type": "dpo", "beta": 0.1, "lora_dropout": 0, "loss_scale": "last_round"}),
        (
            f"{GRPO} --per_device_train_batch_size 8",
            {
                "beta": 0.04,
                "temperature": 0.9,
                "top_k": -1,
                "gradient_accumulation_steps": 1,
                "truncation_strategy": "left",
            },
        ),
        (f"{GRPO} --generation_batch_size 16 --per_device_train_batch_size 2", {"steps_per_generation": 8}),
    ],
)
def test_ms_swifts_defaults(line, expected):
    resolved = options(line).as_dict()
    assert DERIVED not in resolved.values()
    assert {name: resolved[name] for name in expected} == expected


def test_every_spelling_of_a_value_reads_the_same():
    for seed in range(100):
        rng = random.Random(seed)
        rank, strict, rate = rng.randint(1, 99), rng.random() < 0.5, rng.random()
        truth = rng.choice(
            ["true", "True", "YES", "t", "y", "1"] if strict else ["false", "FALSE", "no", "f", "n", "0"]
        )
        words = ["--lora_rank 1000"]  # the last of a repeated flag wins
        for name, value in rng.sample([("lora_rank", rank), ("strict", truth), ("learning_rate", f"{rate:.17e}")], 3):
            words.append(f"--{name.replace('_', rng.choice('_-'))}{rng.choice(' =')}{value}")
        got = options(f"sft {' '.join(words)} --save_only_model --target_modules q_proj v-proj")
        assert (got.lora_rank, got.strict, got.learning_rate) == (rank, strict, rate)
        assert (got.save_only_model, got.target_modules) == (True, ["q_proj", "v-proj"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sft --learning_rat 1", "Did you mean --learning_rate?"),
        ("stf", "Did you mean sft?"),
        ("sft --tuner_type lroa", "Did you mean lora?"),
        ("sft --lora_rank 1.5", "whole number"),
        ("sft --lora_rank 0", "at least 1"),
        ("sft --learning_rate nan", "takes a number"),
        ("sft --strict maybe", "true or false"),
        ("sft --lora_rank", "expected one argument"),
        ("sft --system You are kind", "Quote a value"),
        ("sft --system absent.txt", "cannot be read"),
        ("sft --beta 0.1", "swiftrl rlhf"),
        ("sft --deepspeed zero4", "Did you mean zero"),
        ("sft --task_type decision --use_ray true", "generative_reranker.\n--use_ray is not supported"),
        ("sft --tuner_type adalora", "--tuner_type adalora is not supported"),
        ("sft --device_map auto", "--device_map is not supported"),
        ("sft --average_tokens_across_devices false", "--average_tokens_across_devices is not supported"),
        ("sft --loss_scale default+hermez", "Did you mean hermes?"),
        ("sft --columns a=b", "takes a JSON object"),
        ("sft --streaming true", "Add --max_steps"),
        ('sft --model_kwargs \'{"ld_preload": "x"}\'', "may not set LD_PRELOAD"),
        ("rlhf --init_weights pissa", "starting policy"),
        ("rlhf --loss_type dapo", "not a loss of dpo"),
        (f"{GRPO} --multi_turn_func x", "--multi_turn_func is not supported. Use --multi_turn_scheduler"),
        ("sft --padding_free false --share_prefix true", "needs packed rows"),
        ("sft --warmup_ratio 0.1 --warmup_steps 5", "not both"),
        ("sft --eval_on_start true", "needs validation data"),
        ("rlhf --rlhf_type grpo", "needs a reward"),
        (f"{GRPO} --reward_weights 1 2", "2 values for 1 rewards"),
    ],
)
def test_mistakes_name_their_fix(line, message):
    with pytest.raises(UserError, match=re.escape(message)):
        options(line)


def test_every_suggested_batch_works(monkeypatch):
    suggested = 0
    for seed in range(60):
        rng = random.Random(seed)
        monkeypatch.setenv("NPROC_PER_NODE", str(world := rng.randint(1, 4)))
        batch, steps = rng.randint(1, 7), rng.randint(1, 5)
        knob = rng.choice(["gradient_accumulation_steps", "steps_per_generation", "generation_batch_size"])
        value = batch * world * steps if knob == "generation_batch_size" else steps
        line = f"{GRPO} --per_device_train_batch_size {batch} --{knob} {value} --num_generations {rng.randint(2, 9)}"
        try:
            options(line)
        except UserError as error:
            for name, values in re.findall(r"(--\w+) ([\d or]+)", str(error).partition("works:")[2]):
                for suggestion in values.split(" or "):
                    suggested += 1
                    cured = options(f"{line} {name} {suggestion}")
                    assert cured.generation_batch_size % cured.num_generations == 0
    assert suggested > 60


@pytest.mark.parametrize(
    "flags", ["--template qwen", "--num_generations 4", "--tuner_type full --lora_rank 4", "--eval_steps 5"]
)
def test_a_flag_without_effect_gets_one_line(flags, capsys):
    options(f"rlhf {flags}")
    (line,) = capsys.readouterr().err.splitlines()
    assert flags.split()[-2] in line


def test_help_explains_every_flag_without_heavy_imports():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "swiftrl", "rlhf", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert not re.search(r"\| +(torch|transformers|numpy|datasets|tqdm)$", done.stderr, re.MULTILINE)
    for topic in FLAG_GROUPS["rlhf"]:
        assert f"\n{topic.__doc__}:\n" in done.stdout
        for flag in flags_of(topic):
            assert f"  --{flag.name} " in done.stdout
            assert "".join(flag.spec.help.split()) in "".join(done.stdout.split())


def test_options_are_frozen():
    options = parse(["sft", "--model", "m", "--dataset", "d"])
    for name in ("learning_rate", "command", "no_such_flag"):
        with pytest.raises(FrozenInstanceError):
            setattr(options, name, 1)
