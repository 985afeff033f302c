"""The flags of FSDP2 and of sequence, tensor and expert parallelism, and what is refused before any weights load."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from swiftrl.errors import UserError
from swiftrl.model.divisors import check_divisors
from swiftrl.model.source import open_config
from swiftrl.model.tuner import freeze, skeleton
from swiftrl.options.parser import parse
from swiftrl.options.zero import zero_config
from swiftrl.runs.differences import differences
from swiftrl.runs.resume import check_resumable

GRPO, FULL = "rlhf --rlhf_type grpo --reward_funcs accuracy", "--tuner_type full"
TENSOR, EXPERT = f"{FULL} --deepspeed zero1 --deepspeed_autotp_size", f"{FULL} --deepspeed zero2 --expert_parallel_size"
ACCELERATE = """distributed_type: FSDP
downcast_bf16: 'no'
fsdp_config:
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_offload_params: true
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_version: 2
num_processes: 2
"""


@pytest.fixture
def parsed(monkeypatch):
    def parsed(line, ranks=8, model="m"):
        monkeypatch.setenv("NPROC_PER_NODE", str(ranks))
        return parse([*shlex.split(line), "--model", str(model), "--dataset", "d"])

    return parsed


def test_batch_sizes_mean_what_they_mean_in_ms_swift(parsed):
    batch = "--per_device_train_batch_size 4 --gradient_accumulation_steps 8"
    assert parsed(f"sft {batch} --sequence_parallel_size 4").global_batch == 64
    assert parsed(f"sft {batch} {TENSOR} 2 --sequence_parallel_size 4").global_batch == 32
    assert parsed(f"sft {batch} {EXPERT} 4").global_batch == 256
    rollouts = parsed(f"{GRPO} {batch} --sequence_parallel_size 4 --num_generations 32")
    assert rollouts.global_batch == rollouts.generation_batch_size == 256
    before = parsed(f"sft {batch}").as_dict()
    assert differences(before, parsed(f"sft {batch} --sequence_parallel_size 2").as_dict()) == [
        "the global batch: 256, against 128"
    ]
    regrouped = parsed(f"sft {batch} --sequence_parallel_size 2 --gradient_accumulation_steps 16")
    assert differences(before, regrouped.as_dict()) == []


def test_each_way_of_asking_for_fsdp(parsed, monkeypatch, capsys):
    settings = {"fsdp_version": 2, "state_dict_type": "SHARDED_STATE_DICT", "activation_checkpointing": True}
    Path("swift.json").write_text(json.dumps({"_note": "x", "fsdp": "full_shard auto_wrap", "fsdp_config": settings}))
    Path("accelerate.yaml").write_text(ACCELERATE.replace("\n", "\r\n"), encoding="utf-8-sig")
    for flags, expected in {
        "--fsdp fsdp2": ("fsdp2", None),
        "--fsdp true": ("fsdp2", None),
        "--fsdp false": (None, None),
        "--fsdp fsdp2_offload": ("fsdp2_offload", None),
        "--fsdp 'full_shard auto_wrap offload'": ("fsdp2_offload", None),
        "--fsdp swift.json --gradient_checkpointing false": ("fsdp2", True),  # which ms-swift asks for beside it
        "--fsdp accelerate.yaml": ("fsdp2_offload", None),
        """--fsdp full_shard --fsdp_config '{"cpu_offload": true}'""": ("fsdp2_offload", None),
    }.items():
        options = parsed(f"sft {flags}")
        assert (options.fsdp, options.gradient_checkpointing) == expected, flags
    assert capsys.readouterr().err == ""
    launched = {"ACCELERATE_USE_FSDP": "true", "FSDP_OFFLOAD_PARAMS": "true", "FSDP_VERSION": "1"}
    for name, value in (launched | {"FSDP_SHARDING_STRATEGY": "SHARD_GRAD_OP"}).items():
        monkeypatch.setenv(name, value)
    assert parsed("sft").fsdp == "fsdp2_offload"
    said = capsys.readouterr().err
    assert "uses FSDP2" in said and "as with full_shard" in said


def test_a_deepspeed_config_may_give_the_size(parsed):
    config = {"zero_optimization": {"stage": 2}, "tensor_parallel": {"autotp_size": 2}}
    options = parsed(f"sft {FULL} --deepspeed '{json.dumps(config)}'")
    assert options.deepspeed_autotp_size == zero_config(options)["tensor_parallel"]["autotp_size"] == 2
    assert "tensor_parallel" not in zero_config(replace(options, deepspeed_autotp_size=1))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sft --sequence_parallel_size 3", "does not divide the 8 processes. Use 2 or 4"),
        (f"sft {TENSOR} 4 --sequence_parallel_size 4", "the 2 tensor-parallel groups. Use 2"),
        ("sft --sequence_parallel_size 2 --padding_free false", "splits packed rows"),
        ("sft --fsdp fsdp2 --deepspeed zero2", "Keep one"),
        ("sft --fsdp fsdp2 --quant_bits 4", "quantised"),
        ("sft --fsdp fsdp2 --fp16 true", "Use --torch_dtype bfloat16"),
        ("sft --fsdp fsdp2 --optim adafactor", "Use one of adamw_torch"),
        ("sft --fsdp fsdp3", "Did you mean fsdp2?"),
        ("sft --fsdp 'hybrid_shard auto_wrap'", "--zero_hpz_partition_size"),
        ("""sft --fsdp fsdp2 --fsdp_config '{"xla": true}'""", "`xla` is not supported"),
        ("""sft --fsdp_config '{"cpu_offload": true}'""", "needs --fsdp fsdp2"),
        ("sft --deepspeed zero1 --deepspeed_autotp_size 2", "Add --tuner_type full"),
        (f"sft {FULL} --deepspeed_autotp_size 2", "needs --deepspeed zero1 or zero2"),
        (f"sft {EXPERT} 2 --deepspeed zero3", "needs --deepspeed zero1 or zero2"),
        ("sft --deepspeed zero2 --expert_parallel_size 2", "needs --deepspeed zero0"),
        (f"sft {EXPERT} 2 --deepspeed_autotp_size 2", "Keep one"),
        (f"rlhf --rlhf_type kto {TENSOR} 2", "is for SFT, DPO and GRPO"),
        (f"sft {TENSOR} 2 --save_on_each_node true", "does not go with --save_on_each_node"),
        ("""sft --deepspeed '{"sequence_parallel_size": 2}'""", "Use the flag"),
        ("""sft --deepspeed '{"tensor_parallel": {"autotp_size": "2"}}'""", "whole number"),
    ],
)
def test_flags_that_are_refused(line, words, parsed):
    with pytest.raises(UserError) as error:
        parsed(line)
    assert words in str(error.value)


@pytest.mark.parametrize(
    ("family", "flags", "words"),
    [
        (
            "llama",
            "--sequence_parallel_size 8",
            "does not divide 4, which follows from the model's number of heads. Use 4",
        ),
        ("llama", f"{TENSOR} 4", "number of key heads. Use 2"),
        ("llama", f"{TENSOR} 2 --sequence_parallel_size 4", "does not divide 2"),
        ("moe", f"{EXPERT} 8", "number of experts. Use 4"),
        ("llama", f"{EXPERT} 2", "only the mixtures"),
        ("moe", f"{TENSOR} 2", "Use --fsdp fsdp2"),
        ("moe", f"{EXPERT} 2 --freeze_parameters_regex experts", "all are frozen"),
        ("deepseek_v3", f"{EXPERT} 2 --router_aux_loss_coef 0.1", "no logits"),
        ("deepseek_v4", "--sequence_parallel_size 2", "cannot be packed"),
    ],
)
def test_models_that_are_refused(family, flags, words, parsed, model_folder):
    options = parsed(f"sft {flags}", model=model_folder(family))
    source = open_config(options)
    freeze(options, source, model := skeleton(options, source))
    with pytest.raises(UserError) as error:
        check_divisors(options, source, model)
    assert words in str(error.value)


@pytest.mark.parametrize(
    ("folder", "stored", "flags", "words"),
    [
        ("fsdp_shards", {"world_size": 4}, "--fsdp fsdp2", "with --fsdp on 4 ranks"),
        ("fsdp_shards", {"world_size": 8}, "", "with --fsdp on 8 ranks"),
        ("global_step1", {"expert_parallel_size": 4}, f"{EXPERT} 2", "with --expert_parallel_size 4"),
        ("global_step1", {"world_size": 8}, f"{TENSOR} 2", "with --deepspeed_autotp_size 1"),
    ],
)
def test_a_checkpoint_resumes_only_in_its_own_layout(folder, stored, flags, words, parsed):
    Path("checkpoint", folder).mkdir(parents=True)
    Path("checkpoint/args.json").write_text(json.dumps(stored))
    Path("checkpoint/trainer_state.json").write_text('{"global_step": 1}')
    with pytest.raises(UserError, match=f"{words}.*--resume_only_model"):
        check_resumable(parsed(f"sft {flags} --resume_from_checkpoint checkpoint"))
