"""Every command on a GPU, real or simulated, with the hub offline."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from peft import PeftModel
from transformers import AutoModelForCausalLM

from swiftrl.cli import main
from tests import tiny, tiny_vision
from tests.agents.playing import SCHEDULED, talker
from tests.architectures import ARCHITECTURES
from tests.running import COMMANDS, build, logged, reward_models, weights

pytestmark = pytest.mark.gpu
FAST = "no padding, each prompt once, variable-length attention"


@pytest.mark.parametrize("method", COMMANDS)
def test_every_method_trains_on_the_fast_path(method, run):
    printed = run(method, "--split_dataset_ratio 0.25 --eval_steps 2")
    assert FAST in printed.out and torch.cuda.get_device_name() in printed.out
    assert "no gradient checkpointing" in printed.out and "Falling back" not in printed.err
    assert all(0 < norm < 1000 for norm in logged(Path("out"), "grad_norm"))
    assert logged(Path("out"), "eval_loss")


@pytest.mark.parametrize("family", ["qwen3", "hybrid"])
def test_episodes_train_on_the_fast_path(family, run):
    """Later turns are prefilled after their KV cache, and Qwen3's template makes each a sequence of its own."""
    model = talker(Path("talker"), "qwen3", family)
    printed = run("grpo", f"--model {model} {SCHEDULED} --multi_turn_scheduler asking --max_turns 3 --max_steps 1")
    assert FAST in printed.out and logged(Path("out"), "num_turns") == [3]
    assert logged(Path("out"), "sampler/log_prob_gap")[0] < 0.05 and logged(Path("out"), "grad_norm")[0] > 0


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_a_gpu_computes_what_the_cpu_does(method, run):
    """In float32, where a GPU takes SDPA and TRL's Triton head."""
    flags = "--torch_dtype float32 --lora_dropout 0 --max_steps 1 --dataset_shuffle false"
    for device, cpu in (("gpu", "false"), ("cpu", "true")):
        run(method, f"{flags} --use_cpu {cpu} --output_dir {device}")
        AcceleratorState._reset_state(reset_partial_state=True)
    for name in ("loss", "grad_norm"):
        assert logged(Path("gpu"), name) == pytest.approx(logged(Path("cpu"), name), rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_a_vision_model_trains_on_the_fast_path(method, run, tmp_path):
    tiny_vision.save("qwen2_5_vl", "seeing")
    printed = run(method, f"--model seeing --dataset {tiny_vision.write_rows(tmp_path / 'data')} --max_steps 1")
    assert FAST in printed.out and "Falling back" not in printed.err
    assert logged(Path("out"), "grad_norm")[0] > 0


# One for each branch that a GPU takes. With ALL_ARCHITECTURES=1 the others run too.
ON_A_GPU = {"qwen3_5_vl", "nemotron_h", "lfm2", "gpt_oss", "gemma2", "gemma3_vl", "llama4", "glm_moe_dsa"}


@pytest.mark.parametrize(
    "architecture", [each for each in ARCHITECTURES if str(each) in ON_A_GPU or os.getenv("ALL_ARCHITECTURES")], ids=str
)
def test_each_architecture_trains(architecture, run, request, tmp_path):
    """GRPO runs the sampler, the reference and the policy."""
    flags = f"--model {architecture.folder(request)} --dataset {architecture.data(tmp_path)} --max_steps 1"
    printed = run("grpo", f"{flags} --max_completion_length 4 --save_strategy no")
    if architecture.family in ("qwen4", "glm_moe_dsa", "deepseek_v4"):
        assert "padded batches" in printed.out
    else:
        assert FAST in printed.out and "Falling back" not in printed.err
    assert 0 < logged(Path("out"), "grad_norm")[0] < 1000
    has_delta_net = architecture.family.startswith(("hybrid", "qwen3_5", "qwen3_next", "qwen4"))
    assert ("flash-linear-attention is not installed" in printed.err) == (has_delta_net and not find_spec("fla"))


@pytest.mark.real_gpu
@pytest.mark.parametrize("method", ["sft", "grpo"])
@pytest.mark.parametrize(
    ("package", "flags"),
    [
        ("bitsandbytes", "--quant_bits 4"),
        ("bitsandbytes", "--quant_bits 8"),
        ("bitsandbytes", "--tuner_type full --optim paged_adamw_8bit"),
        ("liger_kernel", "--use_liger_kernel true"),
    ],
)
def test_other_packages_kernels_train_on_the_fast_path(package, flags, method, run, model_folder):
    pytest.importorskip(package)
    printed = run(method, f"--model {model_folder('qwen2', wide=True)} {flags}")
    assert FAST in printed.out and "Falling back" not in printed.err
    assert all(0 < norm < 1000 for norm in logged(Path("out"), "grad_norm"))


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("sft", "--tuner_type full --optimizer muon"),
        ("sft", "--callbacks activation_cpu_offload"),
        ("grpo", "--tuner_type oft --tuner_kwargs '{\"oft_block_size\": 4}' --chord_sft_dataset rows.jsonl"),
    ],
)
@pytest.mark.real_gpu
def test_other_optimizers_and_tuners_train(method, flags, run):
    assert FAST in run(method, flags).out
    assert all(0 < norm < 1000 for norm in logged(Path("out"), "grad_norm"))


def test_no_model_of_a_run_downloads_kernels(words, tmp_path):
    trainer = build(words("ppo", f"--tuner_type full --reward_model {tiny.classifier(tmp_path / 'judge')}"))
    models = trainer.runner.models.all + reward_models(trainer)
    assert len(models) == 4 and not any(model.train().eval().use_kernels for model in models)


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_a_resumed_run_ends_where_the_whole_run_does(method, run):
    run(method, "--save_steps 1")
    printed = run(method, "--resume_from_checkpoint out/checkpoint-1 --output_dir resumed")
    assert "as in the checkpoint's run" in printed.out
    # FlashAttention's backward pass adds in no fixed order.
    ours, theirs = (weights(Path(folder, "checkpoint-2")) for folder in ("resumed", "out"))
    assert sum((ours[name] - theirs[name]).abs().mean() for name in theirs) / len(theirs) < 1e-5


def test_teachers_channels_and_generated_scores(run, model_folder):
    teacher = f"--teacher_model {model_folder('llama')} --offload_teacher_model true"
    predicting = "--val_dataset rows.jsonl#2 --predict_with_generate true --metric acc --max_new_tokens 3"
    for method, flags, name in (
        ("grpo", teacher, "teacher_kl"),
        ("gkd", f"{teacher} --gkd_logits_topk 8 --seq_kd true --lmbda 0", "divergence"),
        ("dpo", f"{predicting} --enable_channel_loss true", "loss_rows"),
    ):
        assert "Falling back" not in run(method, f"{flags} --max_steps 1 --output_dir {method}").err
        assert 0 < logged(Path(method), name)[0] < 1000
    line = "compare dpo/checkpoint-1 gkd/checkpoint-1 --val_dataset rows.jsonl#2 --metric acc --max_new_tokens 3"
    assert logged(Path("dpo"), "eval_acc") == [0] and main(line.split()) == 0


def test_infer_and_export(run, model_folder, capsys):
    run("sft")
    infer = "infer --adapters out/checkpoint-2 --val_dataset rows.jsonl#3 --max_new_tokens 4 --result_path infer.jsonl"
    assert main(infer.split()) == 0
    assert main(["export", "--adapters", "out/checkpoint-2", "--merge_lora", "true", "--output_dir", "merged"]) == 0
    printed = capsys.readouterr()
    assert torch.cuda.get_device_name() in printed.out and "Falling back" not in printed.err
    assert len(tiny.read_jsonl(Path("infer.jsonl"))) == 3
    merged, base = (
        AutoModelForCausalLM.from_pretrained(name, dtype="float32", use_kernels=False)
        for name in ("merged", model_folder("qwen2"))
    )
    ids = torch.arange(10, 30)[None]
    before = base(ids).logits
    trained = PeftModel.from_pretrained(base, "out/checkpoint-2", torch_device="cpu")(ids).logits
    assert (merged(ids).logits - trained).norm() < 0.3 * (before - trained).norm()
