"""Commands and config files written for other tools, under --print_config."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from swiftrl.cli import main
from swiftrl.options import unsupported
from swiftrl.options.flag import DERIVED
from swiftrl.options.options import FLAG_GROUPS, flags_in
from swiftrl.options.reference import markdown
from tests.conftest import ROOT

VISION_GRPO = """rlhf --rlhf_type grpo --model MODEL --train_type lora --freeze_aligner false --freeze_vit false
  --lora_rank 16 --lora_alpha 64 --dataset train.jsonl --val_dataset val.jsonl --acc_strategy seq
  --torch_dtype bfloat16 --num_train_epochs 5 --max_length 2048 --per_device_train_batch_size 2
  --per_device_eval_batch_size 2 --num_generations 4 --gradient_accumulation_steps 1 --eval_steps 2000
  --save_steps 2000 --learning_rate 1e-6 --save_total_limit 50 --logging_steps 5 --output_dir output
  --warmup_ratio 0.05 --dataloader_num_workers 8 --max_completion_length 1024 --external_plugins plugin.py
  --reward_funcs custom_acc custom_format --temperature 1.0 --top_p 1.0 --top_k 80 --log_completions true
  --async_generate false --move_model_batches 16 --offload_optimizer true --offload_model true
  --gc_collect_after_offload true --sleep_level 1 --num_infer_workers 2 --deepspeed zero3_offload
  --use_vllm true --vllm_gpu_memory_utilization 0.5 --vllm_max_model_len 2048 --tensor_parallel_size 2"""
VISION_SFT = """sft --model MODEL --dataset train.jsonl --val_dataset val.jsonl --acc_strategy seq --train_type lora
  --torch_dtype bfloat16 --num_train_epochs 10 --per_device_train_batch_size 2 --per_device_eval_batch_size 4
  --learning_rate 1e-4 --lora_rank 16 --lora_alpha 64 --target_modules all-linear --freeze_aligner false
  --freeze_vit false --gradient_accumulation_steps 16 --eval_steps 100 --save_steps 100 --save_total_limit 55
  --logging_steps 5 --max_length 2048 --warmup_ratio 0.05 --output_dir output --dataloader_num_workers 16"""
FACTORY_DPO = """model_name_or_path: MODEL
trust_remote_code: true
stage: dpo
do_train: true
finetuning_type: full
pref_beta: 0.1
pref_loss: sigmoid
deepspeed: ds_z3_offload_config.json   # hand-edited: micro-batch and accumulation are 1, not "auto"
dataset: comparisons                   # a name in data/dataset_info.json
template: qwen
cutoff_len: 4096
max_samples: 10000
overwrite_cache: true
preprocessing_num_workers: 4
dataloader_num_workers: 1
output_dir: output
logging_steps: 10
save_steps: 500
plot_loss: true
overwrite_output_dir: true
save_only_model: true
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
learning_rate: 5.0e-6
num_train_epochs: 3.0
lr_scheduler_type: cosine
warmup_ratio: 0.1
bf16: false
ddp_timeout: 180000000
resume_from_checkpoint: null
"""


@pytest.fixture
def resolves(capsys):
    def resolves(line, **expected):
        code = main([*shlex.split(line), "--print_config", "true"])
        printed = capsys.readouterr()
        assert code == 0, printed.err
        config = json.loads(printed.out)
        assert {name: config[name] for name in expected} == expected
        return config, printed.err

    return resolves


def test_a_3x_vision_grpo_command(resolves, monkeypatch):
    for name, value in {"CUDA_VISIBLE_DEVICES": "6,7", "NPROC_PER_NODE": "2", "MAX_PIXELS": "200704"}.items():
        monkeypatch.setenv(name, value)
    resolves(
        VISION_GRPO, tuner_type="lora", vllm_tensor_parallel_size=2, vllm_mode="colocate", generation_batch_size=4,
        deepspeed="zero3_offload", freeze_vit=False, sleep_level=1, env={"MAX_PIXELS": "200704"}, world_size=2,
    )  # fmt: skip


def test_print_config_opens_nothing_and_imports_no_torch(tmp_path):
    Path("run.yaml").write_text(FACTORY_DPO)
    for words in (shlex.split(VISION_SFT + " --adapters absent --report_to wandb"), ["train", "run.yaml"]):
        command = [sys.executable, "-X", "importtime", "-m", "swiftrl", *words, "--print_config", "true"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert json.loads(done.stdout)["model"] == "MODEL"
        assert not {"torch", "transformers", "datasets"} & {
            line.split()[-1] for line in done.stderr.splitlines() if line
        }
    assert os.listdir(tmp_path) == ["run.yaml"]


def test_a_llama_factory_dpo_file(resolves):
    Path("run.yaml").write_text(FACTORY_DPO)
    config, said = resolves(
        "train run.yaml", command="rlhf", rlhf_type="dpo", tuner_type="full", beta=0.1, loss_type="sigmoid",
        deepspeed="zero3_offload", dataset=["comparisons"], dataset_dir="data", max_length=4096, max_samples=10000,
        truncation_strategy="proportional", load_from_cache_file=False, dataset_num_proc=4, add_version=False,
        learning_rate=5e-6, weight_decay=0, adam_beta2=0.999, bf16=False, fp16=False, resume_from_checkpoint=None,
    )  # fmt: skip
    (command,) = [line for line in said.splitlines() if line.startswith("swiftrl ")]
    assert resolves(command.removeprefix("swiftrl "))[0] == config

    Path("ds_z3_offload_config.json").write_text("{}")
    resolves(
        "train run.yaml finetuning_type=lora lora_target=all cutoff_len=7000 resume_from_checkpoint=false --seed 1",
        tuner_type="lora", lora_alpha=16, lora_dropout=0, target_modules=["all-linear"], max_length=7000, seed=1,
        resume_from_checkpoint=None, deepspeed="ds_z3_offload_config.json",
    )  # fmt: skip


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            "",
            {
                "learning_rate": 5e-5,
                "lr_scheduler_type": "linear",
                "per_device_train_batch_size": 8,
                "max_length": 2048,
            },
        ),
        ("lora_rank: 32\nlora_target: q_proj, v_proj", {"lora_alpha": 64, "target_modules": ["q_proj", "v_proj"]}),
        ("learning_rate: 1e-4\nval_size: 30\neval_strategy: no", {"learning_rate": 1e-4, "val_size": 30}),
        ("stage: pt", {"command": "pt", "packing": True, "truncation_strategy": "split"}),
        ("stage: dpo\npref_loss: simpo", {"rlhf_type": "simpo", "beta": 0.1, "cpo_alpha": 0, "simpo_gamma": 0.5}),
        ("stage: kto\nkto_chosen_weight: 2", {"rlhf_type": "kto", "desirable_weight": 2}),
        ("stage: ppo\nreward_model: rm", {"reward_model": ["m"], "reward_adapters": ["rm"]}),
        ("finetuning_type: freeze\nbf16: true", {"trainable_layers": 2, "torch_dtype": "float32", "bf16": True}),
        ("quantization_bit: 4\nflash_attn: fa2", {"quant_method": "bnb", "attn_impl": "flash_attention_2"}),
        (
            "mask_history: true\nuse_unsloth: false\nsave_strategy: no",
            {"loss_scale": "last_round", "save_strategy": "no"},
        ),
        (
            "image_max_pixels: 262144\nfreeze_vision_tower: false",
            {"env": {"MAX_PIXELS": "262144"}, "freeze_vit": False},
        ),
    ],
)
def test_llama_factorys_keys_and_defaults(settings, expected, resolves):
    Path("run.yaml").write_text(f"model_name_or_path: m\ndataset: a,b\n{settings}")
    resolves("train run.yaml", dataset=["a", "b"], **expected)


def test_llama_factorys_media_defaults(resolves):
    Path("run.yaml").write_text("model_name_or_path: m\ndataset: a\ndataset_dir: .\nvideo_maxlen: 8")
    Path("dataset_info.json").write_text('{"a": {"file_name": "a.json", "columns": {"images": "pictures"}}}')
    variables = {"MAX_PIXELS": "589824", "VIDEO_MAX_PIXELS": "65536", "FPS_MAX_FRAMES": "8", "ROOT_IMAGE_DIR": "."}
    pattern = resolves("train run.yaml lora_target=q_proj,up_proj", env=variables)[0]["target_regex"]
    names = ["model.language_model.layers.0.mlp.up_proj", "model.visual.blocks.0.mlp.up_proj"]
    assert [bool(re.fullmatch(pattern, name)) for name in names] == [True, False]


def test_llama_factory_resumes_its_folder_and_uses_every_gpu(resolves, monkeypatch):
    Path("run.yaml").write_text("model_name_or_path: m\ndataset: a\noutput_dir: out")
    for step, state in ((9, '{"global_step": 9}'), (10, '{"global_step": 10}'), (11, '{"global_st')):
        Path(f"out/checkpoint-{step}").mkdir(parents=True)
        Path(f"out/checkpoint-{step}/trainer_state.json").write_text(state)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    assert "NPROC_PER_NODE=3 swiftrl sft" in resolves("train run.yaml", resume_from_checkpoint="out/checkpoint-10")[1]
    resolves("train run.yaml overwrite_output_dir=true", resume_from_checkpoint=None, world_size=3)


@pytest.mark.parametrize("line", ["rlhf run.yaml", "rlhf --config run.yaml", "rlhf --config=run.json"])
def test_flags_override_a_config_file(line, resolves, monkeypatch):
    config = {
        "ENV": {"NPROC_PER_NODE": 4, "MAX_PIXELS": 1}, "model": "m", "dataset": ["a", "b#5"], "train_type": "full",
        "learning_rate": "1e-6", "columns": {"x": "query"}, "system": "- be kind", "save_strategy": False, "beta": 0.3,
        "adapters": None,
    }  # fmt: skip
    for name in ("run.yaml", "run.json"):
        Path(name).write_text(json.dumps(config))
    monkeypatch.setenv("MAX_PIXELS", "2")
    resolves(
        f"{line} --beta 0.5 --tuner_type lora", dataset=["a", "b#5"], learning_rate=1e-6, columns={"x": "query"},
        system="- be kind", save_strategy="no", beta=0.5, tuner_type="lora", gradient_accumulation_steps=4,
        env={"MAX_PIXELS": "2"},
    )  # fmt: skip


@pytest.mark.parametrize(
    ("line", "content", "message"),
    [
        ("sft absent.yaml", "", "cannot be read"),
        ("sft run.yaml", "model: m\n  dataset: [", "run.yaml:2 is not valid YAML"),
        ("sft run.yaml", "- a", "holds no settings"),
        ("sft run.yaml", "model: m\ndataset: d\nlearning_rte: 1", "Did you mean --learning_rate?"),
        ("sft run.yaml", "ENV: {PYTHONPATH: x}", "may not set PYTHONPATH"),
        ("sft run.yaml", "stage: sft", "swiftrl train run.yaml"),
        ("train run.yaml", "model: m", "swiftrl sft run.yaml"),
        ("train run.yaml", "model_name_or_path: m\ncutof_len: 5", "Did you mean cutoff_len?"),
        ("train run.yaml", "model_name_or_path: m\nfinetuning_type: oft", "`finetuning_type: oft`"),
        ("train run.yaml", "model_name_or_path: m\ndataset: d\nuse_galore: true", "use_galore"),
        ("train run.yaml oops", "model_name_or_path: m", "key=value"),
    ],
)
def test_mistakes_in_config_files(line, content, message, capsys):
    Path("run.yaml").write_text(content)
    assert main([*line.split(), "--print_config"]) == 2
    assert message in capsys.readouterr().err


def test_every_flag_resolves_alone_or_with_what_it_needs(resolves):
    base = (
        "rlhf --rlhf_type grpo --model m --dataset d --val_dataset v --reward_funcs format "
        "--per_device_train_batch_size 8"
    )
    config, _ = resolves(base)
    for name, flag in flags_in(*FLAG_GROUPS["rlhf"]).items():
        value = config.get(name)
        assert value is not DERIVED
        if value not in (None, [], {}):
            words = shlex.join(map(str, value if isinstance(value, list) else [value]))
            for spelling in (name, *flag.spec.aliases):
                resolves(f"{base} --{spelling} {words}", **{name: value})


def test_no_flag_of_training_arguments_is_taken_for_a_misspelling():
    from transformers import TrainingArguments

    ours = {spelling for flag in flags_in(*FLAG_GROUPS["sft"]).values() for spelling in (flag.name, *flag.spec.aliases)}
    names = {field.name for field in fields(TrainingArguments) if field.init}
    assert {name for name in names - ours if not unsupported.is_known(name)} == set()


def test_the_flag_reference_is_current():
    assert (ROOT / "docs" / "flags.md").read_text(encoding="utf-8") == markdown(), "run `make docs`"
