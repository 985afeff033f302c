"""The search, on models of published sizes."""

import random
from dataclasses import replace

import pytest

from swiftrl.options.parallel import SIZES
from swiftrl.planning import flags
from swiftrl.planning.hardware import GIB
from swiftrl.planning.layout import KNOBS
from swiftrl.planning.passes import largest_pass
from swiftrl.planning.plan import confidence
from swiftrl.planning.search import BATCH, EVERYTHING, estimate, fastest, layouts, ranked
from swiftrl.planning.suggestions import minimum_gpus, splitting_rows

SEEING = """rlhf --rlhf_type grpo --model @Qwen2.5-VL-3B --lora_rank 16 --freeze_vit false --freeze_aligner false
    --reward_funcs accuracy --max_length 2048 --max_completion_length 1024 --per_device_train_batch_size 2
    --num_generations 4 --deepspeed zero3_offload --use_vllm true --vllm_gpu_memory_utilization 0.5 --max_pixels 200704
    --vllm_max_model_len 2048 --vllm_tensor_parallel_size 2 --sleep_level 1 --offload_model true
    --offload_optimizer true --move_model_batches 16"""
PPO = "rlhf --rlhf_type ppo --tuner_type full"


def test_knobs_that_memory_does_not_need_are_dropped(planned):
    for gpus, splits_groups in (("2xA100-80GB", False), ("2xRTX4090", True)):
        job, given, cluster = planned(f"{SEEING} --gpus {gpus}")
        best = fastest(job, given, cluster, EVERYTHING)
        layout = best.layout
        assert best.fits and best.seconds < 0.8 * estimate(job, given, cluster).seconds
        assert not (layout.sharding or layout.sleep_level or layout.offload_model or layout.offload_optimizer)
        # A group that is split computes its prompt once, so that is cheaper than checkpointing.
        assert not layout.gradient_checkpointing
        assert bool(largest_pass(job, layout).kept_prefix) == splits_groups


def test_the_sampler_decodes_as_many_completions_as_fit(planned):
    line = """rlhf --rlhf_type grpo --model @Qwen2.5-7B --reward_funcs accuracy --max_length 512
        --max_completion_length 4096 --gradient_accumulation_steps 512"""
    roomy, tight = (estimate(*planned(f"{line} --gpus {gpus}")) for gpus in ("1xH200", "1xA100-80GB"))
    assert roomy.fits and tight.fits and 4 < tight.memory.sampler_rows < roomy.memory.sampler_rows < 512
    assert estimate(*planned(f"{line} --gpus 1xH200 --max_completion_length 256")).memory.sampler_rows is None
    assert not estimate(*planned(f"{line} --gpus 1xA100-80GB --sampler_max_num_seqs 512")).fits
    # Here the weights are what does not fit, which fewer rows would not cure.
    assert estimate(*planned(f"{line} --gpus 1xV100-16GB")).memory.sampler_rows is None


def test_dpo_on_long_rows_fits_16_gb_and_logits_do_not_grow(planned):
    line = "rlhf --rlhf_type dpo --model @Qwen2.5-0.5B --tuner_type full --gpus 8xV100-16GB --deepspeed zero3_offload"
    short, long = (estimate(*planned(f"{line} --max_length {length}")) for length in (4096, 8192))
    assert short.fits and long.fits and short.memory.peak < long.memory.peak < 8 * GIB


def test_four_models_get_a_number_of_gpus(planned):
    line = f"{PPO} --model @GLM-4-9B --reward_model @Reward-350M --max_length 256 --max_completion_length 256"
    job, given, cluster = planned(f"{line} --gpus 1xV100-16GB --per_device_train_batch_size 32")
    assert not fastest(job, given, cluster, EVERYTHING).fits
    cards, batch = minimum_gpus(job, given, cluster)
    assert batch == 32 and minimum_gpus(job, given, cluster, offloading=False)[0] > cards
    for count, fits in ((cards, True), (cards // 2, False)):
        larger = cluster.of_size(count)
        start = replace(given, ranks=count, per_device_train_batch_size=32 // count)
        assert fastest(job, start, larger, KNOBS).fits == fits


def test_training_and_generation_get_layouts_of_their_own(planned):
    line = f"{PPO} --model @Qwen2.5-3B --reward_funcs accuracy --max_length 2048 --max_completion_length 2048"
    line += " --num_generations 8 --per_device_train_batch_size 4 --gradient_accumulation_steps 16"
    job, given, cluster = planned(f"{line} --gpus 8xA100-80GB --nodes 2")
    best = fastest(job, given, cluster, EVERYTHING)
    assert best.fits and best.layout.sharding and best.layout.use_vllm
    tried = layouts(job, given, cluster, EVERYTHING)
    assert {layout.servers for layout in tried} == {0, 8}
    assert {layout.zero_hpz_partition_size for layout in tried} == {None, 8}


def test_the_optimizers_arithmetic_is_not_traded_away(planned):
    def tried(flags):
        job, given, cluster = planned(f"sft --model @Qwen2.5-0.5B --gpus 2xA100 {flags}")
        return {layout.sharding for layout in layouts(job, given, cluster, EVERYTHING)}

    assert None in tried("--deepspeed zero2") and None not in tried("--deepspeed zero2 --tuner_type full")
    assert tried("--optim adafactor") == {None}


def command(rng):
    method = rng.choice(["sft", "dpo", "kto", "orpo", "simpo", "rm", "grpo", "grpo", "ppo", "gkd"])
    model = rng.choice(["Qwen2.5-0.5B", "Qwen2.5-7B", "Qwen2.5-VL-3B"])
    words = ["sft" if method == "sft" else f"rlhf --rlhf_type {method}", f"--model @{model}"]
    words += [f"--tuner_type {rng.choice(['lora', 'full'])} --max_length {rng.choice([512, 3000])}"]
    words += [f"--per_device_train_batch_size {rng.choice([2, 4])} --gradient_accumulation_steps {rng.choice([2, 6])}"]
    words += [rng.choice(["", "--deepspeed zero2", "--deepspeed zero3_offload", "--gradient_checkpointing false"])]
    if method in ("grpo", "ppo"):
        words += ["--reward_funcs accuracy --num_generations 4"]
        words += [rng.choice(["", "--use_vllm true --sleep_level 2", "--steps_per_generation 12", "--val_size 8"])]
    return " ".join(words + [f"--teacher_model @{model}"] * (method == "gkd"))


@pytest.mark.parametrize("seed", range(4))
def test_properties(seed, planned):
    rng, fitted = random.Random(seed), 0
    for _ in range(5):
        line = f"{command(rng)} --gpus {rng.choice([1, 2, 4, 6])}x{rng.choice(['RTX4090', 'A100-40GB', 'H100'])}"
        line += f" --nodes {rng.choice([1, 1, 2])}"
        job, given, cluster = planned(line)
        best = fastest(job, given, cluster, EVERYTHING)
        roomier = replace(cluster, gpu=replace(cluster.gpu, gib=cluster.gpu.gib * rng.uniform(1.05, 3)))
        if not best.fits:
            continue
        fitted += 1
        better = fastest(job, given, roomier, EVERYTHING)
        assert better.fits and better.seconds <= best.seconds, line

        # Pasted after the command, its flags pass every check, and give that layout and the same work.
        layout, pasted = best.layout, flags.as_text(flags.settings(best, given, cluster))
        variables = {"NNODES": 1} | flags.variables(layout, cluster)
        again, read, _ = planned(f"{line} {pasted} --nodes {variables.pop('NNODES')}", **variables)
        assert (again.batch, again.rollout, again.group) == (job.batch, job.rollout, job.group), line
        assert again.lengths == job.lengths
        width = layout.vllm_tensor_parallel_size
        assert job.policy.heads % width == 0 and width <= cluster.per_node
        if layout.servers:
            read = replace(read, servers=layout.servers, vllm_tensor_parallel_size=width)
        assert replace(read, vllm_gpu_memory_utilization=None) == layout, line
        assert estimate(again, read, cluster).fits, line
        if job.options.micro_batch_term:
            assert layout.per_device_train_batch_size == given.per_device_train_batch_size
    assert fitted


def test_a_large_model_on_many_gpus(planned):
    line = "rlhf --rlhf_type grpo --model @Qwen2.5-72B --tuner_type full --reward_funcs accuracy --max_length 2048"
    job, given, cluster = planned(f"{line} --gpus 512xH100 --per_device_train_batch_size 8")
    best = fastest(job, given, cluster, EVERYTHING)
    assert (cluster.nodes, round(job.policy.parameters / 1e8)) == (64, 727)
    assert best.fits and best.layout.vllm_tensor_parallel_size >= 4
    assert best.memory.phases["training"]["weights"] < job.policy.weight_bytes / 6


def test_a_mixture_computes_only_its_active_experts(planned):
    policy = planned("sft --model @Qwen3-30B-A3B --tuner_type full --gpus 8xH100")[0].policy
    active = policy.language.flops / 2 + 2 * policy.vocabulary * policy.hidden
    assert (round(policy.parameters / 1e8), round(active / 1e8)) == (305, 34)


LONG = "sft --model @Qwen2.5-72B --tuner_type full --rope_scaling yarn --max_model_len 131072 --max_length 131072"


def test_long_rows_get_sequence_parallelism_inside_a_node(planned):
    job, given, cluster = planned(f"{LONG} --gpus 64xH100")
    best = fastest(job, given, cluster, EVERYTHING)
    assert best.fits and 1 < best.layout.sequence_parallel_size <= cluster.per_node
    assert best.layout.gradient_accumulation_steps == best.layout.model_parallel_size and job.batch == 64
    assert not fastest(job, given, cluster, EVERYTHING - {"sequence_parallel_size"}).fits
    # If the batch flags are fixed, splitting rows would shrink the global batch.
    assert not fastest(job, given, cluster, EVERYTHING - BATCH).fits
    advice = splitting_rows(job, replace(given, deepspeed="zero3"), cluster)
    assert "131,072 tokens" in advice and "--sequence_parallel_size" in advice and "keeps the global batch" in advice
    assert splitting_rows(*planned("sft --model @Qwen2.5-72B --max_length 2048 --gpus 1xH100")) is None


def test_the_plan_says_how_sure_it_is(planned):
    job, given, cluster = planned(f"{LONG} --gpus 64xH100")
    best, *others = ranked(job, given, cluster)
    tight = replace(cluster, taken=cluster.gpu.gib * GIB - 1.12 * best.memory.peak)
    assert confidence(best, others, cluster).startswith("It should fit")
    assert confidence(best, [], tight) == (
        "It may not fit: 12% more memory is free, and estimates have been up to 15% off. No other sharding fits."
    )
    slow = replace(best, layout=replace(best.layout, deepspeed="zero1"), phases={"training": 1.5 * best.seconds})
    assert "likely the fastest: the next takes an estimated 50% longer" in confidence(best, [slow], cluster)


def test_the_search_respects_heads_and_experts(planned):
    def tried(line):
        job, given, cluster = planned(f"{line} --gpus 8xH100 --nodes 2")
        found = layouts(job, given, cluster, EVERYTHING)
        return [{getattr(layout, name) for layout in found} for name in SIZES]

    assert tried("sft --model @Qwen2.5-7B --tuner_type full") == [{1, 2, 4}, {1, 2, 4}, {1}]  # 28 heads, 4 key heads
    assert tried("sft --model @Qwen2.5-7B") == [{1, 2, 4}, {1}, {1}]
    assert tried("sft --model @Qwen3-30B-A3B") == [{1, 2, 4, 8}, {1}, {1, 2, 4, 8}]
    assert tried("rlhf --rlhf_type kto --model @Qwen2.5-7B") == [{1}, {1}, {1}]


def test_a_slow_link_makes_splitting_dear(planned):
    job, given, cluster = planned("sft --model @Qwen2.5-7B --tuner_type full --deepspeed zero1 --gpus 4xA100-80GB")
    on_pcie = planned("sft --model @Qwen2.5-7B --gpus 4xA100-80GB-pcie")[2]
    split = replace(given, deepspeed_autotp_size=4, gradient_accumulation_steps=16)
    fast, slow = (estimate(job, split, each) for each in (cluster, on_pcie))
    assert slow.seconds > 2 * fast.seconds
    assert fast.memory.phases["training"]["weights"] < 0.4 * job.policy.weight_bytes
