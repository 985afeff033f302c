"""Every layout gives one process's losses and weights, on real DeepSpeed with two ranks."""

import json
import shlex

import pytest

from tests import tiny, tiny_vision
from tests.distributed.outcomes import TRAINING, assert_same_outcome, outcome
from tests.running import argv, build, on_ranks

# Without the threshold, a tiny model's weights would all count as too small to shard.
SHARD_ALL = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}


def zero(**settings):
    return f"--deepspeed {shlex.quote(json.dumps({'zero_optimization': settings}))}"


DDP, ZERO2, ZERO3, ZERO3_OFFLOAD = "", "--deepspeed zero2", zero(**SHARD_ALL), zero(**SHARD_ALL, **OFFLOAD)
LOCKSTEP = f"{ZERO3} --ds3_gather_for_generation false"


@pytest.fixture
def compare(tmp_path):
    """Each case is a method, a model, data, flags, a rank's batch size and accumulation, and the layouts to try."""

    def compare(cases):
        def words(method, model, data, flags, size, steps, layout=""):
            batch = f"--per_device_train_batch_size {size} --gradient_accumulation_steps {steps}"
            return argv(method, model, data, f"{TRAINING} {batch} {flags} {layout}")

        tried = [(index, layout) for index, case in enumerate(cases) for layout in case[-1]]
        ranks, _ = on_ranks(outcome, [words(*cases[index][:-1], layout) for index, layout in tried], tmp_path)
        alone = []
        for *start, size, steps, _ in cases:
            own_batches = start[0] in ("orpo", "cpo")  # their NLL is the mean of a rank's micro-batch
            batch = (size, 2 * steps) if own_batches else (2 * size, steps)
            # An evaluation batch spans the ranks. PPO whitens over it, and SFT's loss is the mean of its tokens.
            both = {"ppo": "--per_device_eval_batch_size 4", "sft": "--per_device_eval_batch_size 2"}
            alone.append(outcome(words(*start, *batch, both.get(start[0], ""))))
        for (index, layout), got in zip(tried, ranks[0], strict=True):
            assert_same_outcome(got, alone[index], (cases[index][0], cases[index][3], layout))
            assert got.bytes_whole == alone[index].bytes_held
        return [(cases[index], layout, *both) for (index, layout), *both in zip(tried, *ranks, strict=True)]

    return compare


@pytest.fixture
def rows(tmp_path):
    return tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(24))


def test_text(compare, model_folder, rows, tmp_path):
    cut, full = "--max_tokens_per_micro_batch 90", "--tuner_type full"
    checked = f"--gradient_checkpointing true --val_dataset {rows}#4 --eval_steps 2"
    layouts = [DDP, ZERO2, ZERO3, ZERO3_OFFLOAD]
    presets = [f"--deepspeed {name}" for name in ("zero0", "zero1", "zero2_offload", "zero3", "zero3_offload")]
    # A group takes four micro-batches or more, except that every fourth prompt is short enough for one.
    records = [{"messages": tiny.chat(f"{n} " + "the cat sat " * (2 if n % 4 == 3 else 20))} for n in range(12)]
    long, split = tiny.write_jsonl(tmp_path / "long.jsonl", records), f"{cut} --num_generations 8 --stop_words zzz"
    system = f"{cut} --system '{'a red mat ' * 15}'"
    results = compare(
        [
            ("grpo", model_folder(), long, split, 8, 1, [DDP, ZERO3]),
            ("grpo", model_folder("qwen2"), long, f"{split} {full} --gradient_checkpointing true", 8, 1, [ZERO3]),
            ("dpo", model_folder(), rows, system, 3, 1, [ZERO3]),
            ("sft", model_folder(), rows, f"{system} {full}", 4, 1, layouts + presets),
            ("sft", model_folder("qwen2"), rows, f"{cut} {checked} --lorap_lr_ratio 2", 2, 2, [ZERO2, ZERO3]),
            ("dpo", model_folder("qwen2"), rows, f"{cut} {full} {checked}", 2, 2, layouts),
            ("dpo", model_folder(), rows, cut, 2, 1, [ZERO2, ZERO3]),
            ("grpo", model_folder(), rows, f"{cut} {checked}", 4, 2, [*layouts, LOCKSTEP]),
            ("grpo", model_folder("qwen2"), rows, f"{full} --num_iterations 2", 3, 2, [ZERO2, ZERO3, LOCKSTEP]),
            # The first rank has only zero-variance groups.
            ("grpo", model_folder(), rows, f"{full} --beta 0 --reward_funcs half_dead", 4, 1, [ZERO2, ZERO3]),
        ]
    )
    for _, _, first, _ in results[:3]:  # each of three steps has a prompt, and four micro-batches that continue it
        assert len(first.continuing) >= 3 * 4 and max(first.continuing) < 40
    for _, _, first, second in results[3:13]:
        assert first.continuing and second.continuing
    for case, layout, first, second in results:
        assert "each prompt once" in first.mode
        assert len(first.tokens) == len(second.tokens)
        assert first.kept_gathered == second.kept_gathered == 0, (case, layout)
        if layout in (ZERO3, ZERO3_OFFLOAD, LOCKSTEP):  # the policy and any reference
            assert len(first.bytes_held) == 1 + (full in case[3] and case[0] != "sft" and "--beta 0" not in case[3])
            assert [2 * held for held in first.bytes_held] == first.bytes_whole


def test_other_models_and_adapters(compare, model_folder, rows, tmp_path):
    judge = tiny.classifier(tmp_path / "judge")
    tiny.model("llama", lora=True).save_pretrained(tmp_path / "adapter")
    continued = f"--adapters {tmp_path}/adapter --beta 1"  # or the loss would be all but zero, and mostly rounding
    # Three of a step's four prompts start alike, so one rank's prefix tree has a level more than the other's.
    records = tiny.rows(24)
    for record in records[0::4] + records[1::4] + records[2::4]:
        record["messages"][0]["content"] = "the red cat sat on the blue mat " * 3 + record["messages"][0]["content"]
    uneven = tiny.write_jsonl(tmp_path / "uneven.jsonl", records)
    results = compare(
        [
            ("grpo", model_folder(), rows, f"--reward_model {judge} {continued}", 4, 1, [ZERO3]),
            ("grpo", model_folder("hybrid"), uneven, "--gradient_checkpointing true", 8, 1, [ZERO3, LOCKSTEP]),
            ("dpo", model_folder("nemotron_h"), uneven, "--tuner_type full", 2, 1, [ZERO3]),
            # Its indexer gets no gradient, for which DDP must not wait.
            ("sft", model_folder("glm_moe_dsa"), rows, "", 2, 1, [DDP]),
            ("grpo", model_folder("moe"), rows, "--tuner_type full", 4, 1, [ZERO3]),
            ("dpo", model_folder("qwen2"), rows, "--use_dora true --modules_to_save lm_head", 2, 1, [ZERO3]),
            ("sft", model_folder(), rows, "--tuner_type full --freeze_parameters_ratio 0.5", 2, 1, [ZERO3]),
            (
                "sft",
                model_folder(),
                rows,
                "--padding_free false",
                2,
                1,
                ["--deepspeed zero3 --zero_hpz_partition_size 2"],
            ),
        ]
    )
    for case, _, first, second in results[1:4]:
        assert "each prompt once" in first.mode and first.tree_depths != second.tree_depths, case
    judged = results[0][2]
    assert len(judged.bytes_held) == 2
    assert [2 * held for held in judged.bytes_held] == judged.bytes_whole


def test_vision(compare, tmp_path, monkeypatch):
    """Ranks see different numbers of images and clips, and in some passes one sees none."""
    monkeypatch.setenv("VIDEO_MIN_TOKEN_NUM", "2")
    for family in ("qwen2_5_vl", "qwen3_vl", "idefics3"):
        tiny_vision.save(family, tmp_path / family)
    order = [0, 2, 3, 1, 2, 4, 5, 2]
    rows = tiny_vision.write_rows(tmp_path / "data", [tiny_vision.ROWS[index] for index in order])
    qwen, qwen3, idefics = (tmp_path / family for family in ("qwen2_5_vl", "qwen3_vl", "idefics3"))
    tower, aligner = "--freeze_vit false --freeze_aligner false", "--freeze_aligner false"
    single = "--max_tokens_per_micro_batch 1"
    compare(
        [
            ("sft", qwen, rows, f"{tower} {single} --gradient_checkpointing true", 2, 1, [ZERO2, ZERO3]),
            ("sft", idefics, rows, f"--tuner_type full {aligner} --freeze_llm true {single}", 2, 1, [ZERO2, ZERO3]),
            ("dpo", qwen3, rows, f"--tuner_type full {tower}", 1, 1, [ZERO2, ZERO3]),
            ("dpo", qwen, rows, aligner, 2, 1, [ZERO2, ZERO3]),
            ("grpo", qwen, rows, "", 4, 1, [ZERO3, LOCKSTEP]),
            ("grpo", qwen3, rows, f"{tower} --max_tokens_per_micro_batch 2", 4, 1, [ZERO2, ZERO3_OFFLOAD]),
        ]
    )


def test_the_other_methods(compare, model_folder, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("VIDEO_MIN_TOKEN_NUM", "2")
    llama, qwen, full = model_folder(), model_folder("qwen2"), "--tuner_type full"
    judge = tiny.classifier(tmp_path / "judge", words=tiny.other_tokenizer())
    tiny_vision.save("qwen2_5_vl", seeing := tmp_path / "seeing")
    shown = tiny_vision.write_rows(tmp_path / "data", [tiny_vision.ROWS[index] for index in (0, 3, 2, 2, 4, 2, 1, 5)])
    seeing_judge = outcome(argv("rm", seeing, shown, TRAINING)).folder / "checkpoint-3"
    ppo = f"--num_ppo_epochs 2 --ptx_dataset {rows} --ptx_coef 0.5 --critic_learning_rate 0.05"
    checked = f"--gradient_checkpointing true --val_dataset {rows}#4 --eval_steps 2"
    roles = f"{ppo} {full} --reward_model {judge} --offload_ref_model true --offload_reward_model true"
    synced = f"{full} --sync_ref_model true --ref_model_sync_steps 1 --beta 0.5"
    dynamic = "--loss_type dapo --dynamic_sample true --reward_funcs half_dead --max_resample_times 6"
    teacher, judged = (
        f"--teacher_model {llama}",
        f"--predict_with_generate true --reward_model {judge} --max_new_tokens 5",
    )
    own_zero3, own_zero0 = f"{ZERO2} {ZERO3.replace('--', '--teacher_')}", f"{ZERO3} --teacher_deepspeed zero0"
    results = compare(
        [
            ("ppo", model_folder("glm4"), rows, roles, 2, 1, [ZERO3]),
            ("ppo", llama, rows, f"{ppo} {checked} --num_generations 2", 2, 2, [DDP, ZERO2, ZERO3_OFFLOAD]),
            (
                "ppo",
                seeing,
                shown,
                f"--num_ppo_epochs 1 --reward_model {seeing_judge} --freeze_vit false",
                2,
                1,
                [ZERO3],
            ),
            ("kto", llama, rows, f"{full} --ref_model {qwen}", 1, 2, [ZERO3]),
            ("orpo", llama, rows, "", 2, 1, [ZERO3]),
            ("cpo", qwen, rows, full, 2, 1, [ZERO3]),
            ("simpo", llama, rows, "--cpo_alpha 0", 2, 1, [ZERO3]),
            ("rm", qwen, rows, f"{full} {checked}", 2, 1, [DDP, ZERO3]),
            ("rm", seeing, shown, "", 2, 1, [ZERO3]),
            ("dpo", llama, rows, f"{full} --precompute_ref_log_probs true", 2, 1, [ZERO3]),
            ("gkd", qwen, rows, f"{full} --teacher_model {llama} --sft_alpha 0.5 --lmbda 0.6", 1, 2, [ZERO3]),
            ("gkd", qwen, rows, f"{full} {teacher} --gkd_logits_topk 9 --seq_kd true", 1, 2, [ZERO3, own_zero3]),
            ("grpo", qwen, rows, f"{teacher} --max_tokens_per_micro_batch 90", 4, 1, [own_zero3, own_zero0]),
            ("sft", llama, rows, f"{checked} --val_dataset {rows}#3 {judged}", 2, 1, [ZERO3]),
            ("grpo", llama, rows, f"{dynamic} {synced}", 6, 1, [ZERO3]),
        ]
    )
    for case, layout, first, _ in results:
        if layout in (own_zero3, own_zero0):  # of the student and the teacher, exactly one is sharded
            shares = [held / whole for held, whole in zip(first.bytes_held, first.bytes_whole, strict=True)]
            assert shares == ([1, 0.5] if layout == own_zero3 else [0.5, 1])
        if layout == ZERO3 and full in case[3]:
            assert [2 * held for held in first.bytes_held] == first.bytes_whole, case
    assert len(results[0][2].bytes_held) == 4  # PPO's actor, reference, critic and reward model


def logs_of(words):
    trainer = build(words)
    trainer.train()
    return trainer.state.log_history


def test_half_precision_leaves_stored_log_probabilities_whole(model_folder, rows, tmp_path):
    """The policy does not move, so it must equal the old policy and the reference that scored the same passes."""
    still = f"{ZERO2} --torch_dtype bfloat16 --learning_rate 0 --max_steps 2 --gradient_accumulation_steps 1"
    cases = [
        ("grpo", "--per_device_train_batch_size 4 --num_iterations 2 --epsilon 1e-4"),
        ("dpo", "--per_device_train_batch_size 1 --precompute_ref_log_probs true"),
    ]
    ((grpo, dpo),), _ = on_ranks(
        logs_of, [argv(m, model_folder(), rows, f"{still} {f}") for m, f in cases], tmp_path, 1
    )
    assert grpo[1]["clip_ratio/region_mean"] == grpo[1]["kl"] == 0
    assert abs(dpo[0]["rewards/chosen"]) + abs(dpo[0]["rewards/rejected"]) < 1e-5
