"""DeepSpeed's and vLLM's flags, checked without either."""

import json
from pathlib import Path

import pytest

from swiftrl.errors import UserError
from swiftrl.options.engines import server_urls
from swiftrl.options.groups.scale import ZERO_PRESETS
from swiftrl.options.zero import offloads, zero_config, zero_stage
from swiftrl.rollout.vllm.settings import engine_arguments
from swiftrl.runs.resume import check_resumable
from tests.options.test_parser import GRPO as BARE
from tests.options.test_parser import options

GRPO = f"{BARE} --per_device_train_batch_size 8"
VLLM = f"{GRPO} --use_vllm true"


def test_presets():
    parsed = [options(f"sft --deepspeed {name}") for name in ZERO_PRESETS]
    assert [(zero_stage(o), offloads(o, "optimizer"), offloads(o, "param")) for o in parsed] == [
        *((stage, False, False) for stage in range(4)),
        (2, True, False),
        (3, True, True),
    ]


def test_a_hand_edited_file_is_kept_but_for_what_a_run_needs():
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": False, "stage3_prefetch_bucket_size": 99}
    fixed = {"train_micro_batch_size_per_gpu": 8, "gradient_accumulation_steps": 1, "zero_optimization": zero}
    Path("z.json").write_text(json.dumps(fixed), encoding="utf-8-sig")
    config = zero_config(options(f"{GRPO} --deepspeed z.json"))
    assert (config["train_micro_batch_size_per_gpu"], config["gradient_clipping"]) == (8, "auto")
    assert list(config["zero_optimization"].values()) == [3, True, 0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sft --deepspeed zero_3", "Did you mean zero3?"),
        ("""sft --deepspeed '{"gradient_accumulation_steps": 3}'""", "to 3, and the flags make it 16"),
        ("""sft --deepspeed '{"gradient_clipping": 0.3}'""", "`gradient_clipping` to 0.3"),
        ("""sft --deepspeed '{"zero_optimization": {"stage": "3"}}'""", "no stage '3'"),
        ("""sft --deepspeed '{"zero_optimization": 3}'""", "must be a JSON object"),
        ("""sft --deepspeed '{"pipeline": {}}'""", "not supported"),
        ("""sft --deepspeed '{"optimizer": {}}' --optim adafactor""", "would override --optim"),
        ("sft --deepspeed zero3 --quant_bits 4", "cannot shard quantised"),
        ("sft --deepspeed zero3 --zero_hpz_partition_size 2", "must divide the 1 processes"),
        (f"{VLLM} --vllm_tensor_parallel_size 2", "does not divide the 1 processes"),
        (f"{VLLM} --async_generate true", "Start `swiftrl rollout`"),
        (f"{VLLM} --vllm_enable_lora true --tuner_type full", "takes plain LoRA"),
        (f"{VLLM} --vllm_server_host a b c --vllm_server_port 1 2", "one for each host"),
        (f"{VLLM} --vllm_server_host a a", "named twice"),
        (f"{VLLM} --vllm_server_host http://a:1", "is not a server's address"),
        (f"{VLLM} --vllm_server_base_url http://me:secret@a", "may hold no password"),
    ],
)
def test_mistakes(line, message):
    with pytest.raises(UserError) as raised:
        options(line)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("flags", "urls"),
    [
        ("--vllm_mode server", "http://127.0.0.1:8000"),
        ("--vllm_server_host a ::1 --vllm_server_port 9", "http://a:9 http://[::1]:9"),
        ("--vllm_server_host a --vllm_server_port 1 2", "http://a:1 http://a:2"),
        ("--vllm_server_base_url https://a/v/", "https://a/v"),
    ],
)
def test_server_addresses(flags, urls):
    parsed = options(f"{VLLM} {flags}")
    assert (parsed.engine, server_urls(parsed)) == ("server", urls.split())


@pytest.mark.parametrize(
    ("line", "idle"),
    [
        (f"{GRPO} --sleep_level 1 --offload_model false", "--sleep_level: no effect without --use_vllm"),
        (f"{VLLM} --move_model_batches 4", "--move_model_batches: no effect without sharded weights"),
        (f"{VLLM} --vllm_mode server --offload_model true", "--offload_model: no effect with a server"),
        (f"{VLLM} --vllm_mode server --vllm_max_num_seqs 4", "give that to `swiftrl rollout`"),
        (f"{VLLM} --gc_collect_after_offload true", "with nothing offloaded"),
        (f"{GRPO} --ds3_gather_for_generation false", "unless the sampler runs under ZeRO-3 or FSDP2"),
    ],
)
def test_a_knob_with_nothing_to_do_says_so_once(line, idle, capsys):
    options(line)
    (said,) = capsys.readouterr().err.splitlines()
    assert idle in said


def test_flags_reach_the_engine():
    flags = "--vllm_max_num_seqs 3 --vllm_enable_lora true --vllm_limit_mm_per_prompt '{\"image\": 2}'"
    parsed = options(f"""{VLLM} {flags} --vllm_enable_prefix_caching false --vllm_engine_kwargs '{{"seed": 7}}'""")
    arguments = engine_arguments(parsed, {"max_num_seqs": 99, "seed": 1, "max_model_len": 50}, lora_rank=20)
    expected = {"max_num_seqs": 3, "seed": 7, "max_model_len": 50, "max_lora_rank": 32, "enable_prefix_caching": False}
    assert arguments.items() >= (expected | {"limit_mm_per_prompt": {"image": 2}, "generation_config": "vllm"}).items()


def test_a_sharded_checkpoint_resumes_only_as_it_was_saved():
    Path("saved/global_step2").mkdir(parents=True)
    for name in ("trainer_state.json", *(f"global_step2/zero_pp_rank_{r}_mp_rank_00_optim_states.pt" for r in "01")):
        Path("saved", name).write_text('{"global_step": 2}')
    for flags, message in (("", "was saved with --deepspeed"), ("--deepspeed zero2", "sharded over 2 ranks")):
        with pytest.raises(UserError, match=message):
            check_resumable(options(f"sft --resume_from_checkpoint saved {flags}"))
