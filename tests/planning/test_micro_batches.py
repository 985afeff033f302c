"""The choice of a token budget and of checkpointing, on models of published sizes."""

import json
import random
import resource
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from swiftrl.cli import main
from swiftrl.planning import free_memory
from swiftrl.planning.hardware import GIB
from swiftrl.planning.memory import AMPLE_CACHE, usable
from swiftrl.planning.micro_batches import SPARE, Chooser, MicroBatchSetting
from swiftrl.planning.passes import group_tokens
from swiftrl.planning.search import estimate
from tests.planning.test_search import command

GRPO = "rlhf --rlhf_type grpo --reward_funcs accuracy --gradient_accumulation_steps 16 --max_length 512"
SFT = "sft --model @Qwen2.5-7B --max_length 512"


@pytest.fixture
def choice(planned):
    def choice(line, taken_gib=0):
        job, layout, cluster = planned(line)
        return Chooser(job, layout, replace(cluster, taken=taken_gib * GIB)).choose()

    return choice


def test_memory_is_taken_only_while_it_buys_speed(choice):
    roomy = choice(f"{SFT} --gradient_accumulation_steps 256 --gpus 1x1000GB")
    assert not roomy.checkpointing and 1024 <= roomy.max_tokens <= 4096
    small_model, large_model = (choice(f"{SFT} --model @Qwen2.5-{size} --gpus 1xH100") for size in ("0.5B", "7B"))
    assert small_model.max_tokens > large_model.max_tokens


def test_less_free_memory_gives_a_leaner_choice(choice):
    idle, busy, full = (choice(f"{SFT} --gpus 1xH100", taken) for taken in (0, 59, 70))
    assert not idle.checkpointing and busy.checkpointing and busy.max_tokens > 512
    assert full == MicroBatchSetting(None, checkpointing=True)


def test_flags_are_obeyed(choice):
    line = f"{SFT} --gpus 1xH100"
    assert choice(f"{line} --max_tokens_per_micro_batch 700") == MicroBatchSetting(700, checkpointing=False)
    assert choice(f"{line} --gradient_checkpointing true").checkpointing
    assert choice(f"""{line} --gradient_checkpointing_kwargs '{{"use_reentrant": false}}'""").checkpointing
    assert not choice(f"{line} --gradient_checkpointing false", taken_gib=70).checkpointing


@pytest.mark.parametrize("line", ["rlhf --rlhf_type kto", "rlhf --rlhf_type orpo", "sft --label_smoothing_factor 0.1"])
def test_micro_batches_that_the_loss_depends_on_keep_their_rows(line, choice):
    assert choice(f"{line} --model @Qwen2.5-0.5B --max_length 512 --gpus 1xH100") == MicroBatchSetting(None, False)


def test_a_stream_without_a_length_limit_keeps_checkpointing(choice):
    line = "sft --model @Qwen2.5-0.5B --streaming true --max_steps 9 --gpus 1xH100"
    assert choice(line).checkpointing and not choice(f"{line} --max_length 2048").checkpointing


def test_a_group_stays_whole_where_it_fits(choice):
    line = f"{GRPO} --model @Qwen2.5-0.5B --max_completion_length 2048 --gpus 1xH100"
    assert choice(line).max_tokens == 512 + 8 * 2048
    assert choice(line, taken_gib=65).max_tokens < 512 + 8 * 2048


def test_vllm_keeps_its_share(planned):
    line = f"{GRPO} --model @Qwen2.5-7B --use_vllm true --gpus 1xH100"
    free, beside = (Chooser(*planned(f"{line} {flag}")) for flag in ("", "--vllm_gpu_memory_utilization 0.65"))
    assert beside.choose().checkpointing and not free.choose().checkpointing
    assert free.estimate(free.choose()).memory.phases["generation"]["KV cache"] >= AMPLE_CACHE


@pytest.mark.parametrize("seed", range(3))
def test_properties(seed, planned):
    rng = random.Random(seed)
    for _ in range(6):
        line = f"{command(rng)} --gpus {rng.choice([1, 2])}x{rng.choice(['RTX4090', 'A100-40GB', 'H100'])}"
        job, layout, cluster = planned(line)
        chooser, by_batch = Chooser(job, layout, cluster), estimate(job, layout, cluster)
        setting = chooser.choose()
        found, fallbacks = chooser.estimate(setting), chooser.fallbacks(setting)
        if by_batch.memory.fits_device:
            assert found.memory.fits_device and found.seconds <= 1.04 * by_batch.seconds, line
        if setting not in chooser.last_resorts:
            assert found.memory.peak + SPARE * chooser.activations(setting) <= usable(cluster) + 1, line
            assert setting.max_tokens or not (job.options.has_token_budget and group_tokens(job, 2)), line
        sizes = [chooser.activations(each) for each in (setting, *fallbacks)]
        assert all(leaner <= 1.001 * size for size, leaner in pairwise(sizes)), line
        assert sizes[-1] <= chooser.activations(MicroBatchSetting.of(layout)), line
        if "--gradient_checkpointing false" in line:
            assert not any(each.checkpointing for each in (setting, *fallbacks)), line


def test_plan_shows_the_choice(configs, capsys, choice):
    line = f"plan {SFT} --gpus 1xH100".replace("@", f"{configs}/").split()
    expected = choice(f"{SFT} --gpus 1xH100")
    assert main(line) == 0
    assert (
        f"micro-batches of up to {expected.max_tokens:,} tokens, no gradient checkpointing" in capsys.readouterr().out
    )
    assert main([*line, "--json", "true"]) == 0
    given = json.loads(capsys.readouterr().out)["given"]
    assert MicroBatchSetting(given["max_tokens_per_micro_batch"], given["gradient_checkpointing"]) == expected


@pytest.mark.parametrize(
    ("membership", "folder", "files", "prefix"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current"), ""),
        ("0::/hidden/from/the/container", "", ("memory.max", "memory.current"), ""),
        ("4:memory:/job/step\n0::/", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
    ],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(
    membership, folder, files, prefix, tmp_path, monkeypatch
):
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(free_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(free_memory, "MEMBERSHIP", tmp_path / "membership")
    for place, limit in ((tmp_path / folder / "step", "max"), (tmp_path / folder, 900)):
        place.mkdir(parents=True, exist_ok=True)
        for name, value in zip(files, (limit, 700), strict=True):
            (place / name).write_text(f"{value}\n")
        (place / "memory.stat").write_text(f"{prefix}active_file 100\n{prefix}inactive_file 300\n")
    assert (free_memory.host_total(), free_memory.host_headroom(ranks=2)) == (900, 300)


def test_an_allocation_beyond_the_free_memory_raises_during_a_trial(monkeypatch):
    monkeypatch.setattr(free_memory, "host_headroom", lambda *args, **kwargs: GIB)
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    with free_memory.raising_on_host_oom(ranks=1):
        torch.empty(GIB // 2, dtype=torch.uint8)
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            torch.empty(4 * GIB, dtype=torch.uint8)
    assert resource.getrlimit(resource.RLIMIT_DATA) == limits
