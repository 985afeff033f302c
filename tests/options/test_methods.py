"""Mistakes in the flags, data and models of `swiftrl rlhf` are refused before training, with the fix."""

import shlex
from pathlib import Path

import pytest
from transformers import AutoModel

from swiftrl.cli import main
from swiftrl.errors import UserError
from swiftrl.model.aux_model import AuxModel
from swiftrl.options.parser import parse
from tests import tiny
from tests.running import argv

NEEDS = {"grpo": "--reward_funcs format --per_device_train_batch_size 8", "ppo": "--reward_funcs format"}
NEEDS["gkd"] = "--teacher_model t"


def options(line):
    method, _, flags = line.partition(" ")
    return parse(shlex.split(f"rlhf --rlhf_type {method} --model m --dataset d {NEEDS.get(method, '')} {flags}"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ppo", {"num_generations": 1, "num_iterations": 4, "generation_batch_size": 16, "epsilon_high": 0.2}),
        ("ppo --num_mini_batches 3 --cliprange 0.1", {"generation_batch_size": 48, "epsilon": 0.1}),
        ("ppo --num_iterations 2", {"num_ppo_epochs": 2}),
        ("grpo", {"rollout_importance_sampling_mode": None, "top_p": 1, "top_k": -1}),
        ("grpo --use_vllm --vllm_mode server --async_generate", {"rollout_importance_sampling_mode": "token_truncate"}),
        ("grpo --loss_type cispo", {"epsilon_high": 5}),
        ("grpo --advantage_estimator rloo", {"scale_rewards": "none", "kl_in_reward": True}),
        ("dpo --loss_type exo_pair", {"label_smoothing": 1e-3}),
    ],
)
def test_defaults(line, expected):
    assert {name: getattr(options(line), name) for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("orpo --ref_model r", "there is no reference in orpo"),
        ("grpo --beta 0 --ref_adapters r", "there is no reference with --beta 0"),
        ("grpo --sync_ref_model true", "Use --tuner_type full"),
        ("dpo --precompute_ref_log_probs true --sync_ref_model true --tuner_type full", "Keep one"),
        ("dpo --rpo_alpha 1 --loss_type sigmoid sft", "the same term"),
        ("dpo --label_smoothing 0.5", "erases the preferences"),
        ("dpo --loss_type sigmoid ipo --loss_weights 1", "one value for each"),
        ("kto --gradient_accumulation_steps 1", "Use a larger batch"),
        ("simpo --loss_type ipo", "not a loss of simpo"),
        ("grpo --num_generations 1", "at least 2"),
        ("grpo --delta 1.1", "above 1 \\+ --epsilon_high"),
        ("grpo --loss_type cispo --epsilon_high 0.28", "the cap on the ratio itself"),
        ("grpo --scale_rewards gdpo --advantage_estimator rloo", "an estimator of its own"),
        ("grpo --dynamic_sample true --streaming true --max_steps 1", "Keep one"),
        ("ppo --cliprange 0.1 --epsilon 0.3", "one setting in PPO"),
        ("ppo --ptx_coef 1", "needs --ptx_dataset"),
        ("ppo --num_mini_batches 2 --generation_batch_size 16", "Keep one"),
        ("ppo --reward_adapters a", "one name for each --reward_model"),
        ("gkd --beta 2", "from 0, the forward KL, to 1"),
        ("gkd --teacher_model None", "needs a teacher"),
    ],
)
def test_contradictions(line, message):
    with pytest.raises(UserError, match=message):
        options(line)


@pytest.mark.parametrize(
    "line",
    [
        "ppo --beta 0.1", "ppo --scale_rewards none", "grpo --kl_coef 0.1", "rm --temperature 1", "cpo --simpo_gamma 2",
        "orpo --rpo_alpha 1", "dpo --loss_type ipo --label_smoothing 0.1", "gkd --lmbda 1 --sft_alpha 1",
        "gkd --lmbda 0 --use_vllm true", "grpo --tau_pos 2", "grpo --offload_ref_model true",
        "dpo --discopop_tau 0.1", "dpo --loss_type hinge ipo --discopop_tau 0.1", "kto --discopop_tau 0.1",
    ],
)  # fmt: skip
def test_a_flag_with_nothing_to_do_says_so_once(line, capsys):
    options(line)
    (notice,) = capsys.readouterr().err.splitlines()
    assert f"{line.split()[-2]}: no effect" in notice


def test_discopop_tau_gets_no_notice_if_any_loss_reads_it(capsys):
    options("dpo --loss_type sigmoid discopop --discopop_tau 0.1")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "flags", "message"),
    [
        ("kto", "--dataset pairs.jsonl", "pairs are for --rlhf_type dpo"),
        ("simpo", "--dataset labelled.jsonl", "labelled rows are for --rlhf_type kto"),
        ("gkd", "--dataset prompts.jsonl --teacher_model {llama}", "are for --lmbda 1"),
        ("rm", "--dataset margins.jsonl", "`margin` is not a number"),
        ("ppo", "--reward_model {llama}", "no reward head"),
        ("ppo", "--reward_model adapter", "no reward head"),
        ("ppo", "--reward_model headless", "has no trained score.weight"),
        ("ppo", "--critic_model other_vocab", "has another vocabulary"),
        ("gkd", "--teacher_model other_vocab", "has another vocabulary"),
        ("dpo", "--ref_model other_vocab", "has another vocabulary"),
        ("gkd", "--teacher_model kin", "is a reward model"),
        ("dpo", "--ref_model untied", "has no trained lm_head.weight"),
        ("dpo", "--ref_adapters {llama}", "Pass it as --ref_model"),
        ("grpo", "--teacher_model other_vocab", "has another vocabulary"),
    ],
)
def test_wrong_data_and_models(method, flags, message, model_folder, capsys):
    rows = tiny.rows(8)
    for name, dropped in (("rows", ""), ("pairs", "label"), ("labelled", "rejected_response")):
        tiny.write_jsonl(Path(f"{name}.jsonl"), [{k: v for k, v in row.items() if k != dropped} for row in rows])
    tiny.write_jsonl(Path("prompts.jsonl"), [{"messages": row["messages"][:1]} for row in rows])
    tiny.write_jsonl(Path("margins.jsonl"), [row | {"margin": "0,5"} for row in rows])
    tiny.classifier("other_vocab", words=tiny.other_tokenizer())
    tiny.classifier("kin")
    for name, family in (("headless", "llama"), ("untied", "qwen3")):
        AutoModel.from_pretrained(model_folder(family)).save_pretrained(name)
        tiny.tokenizer().save_pretrained(name)
    adapter = tiny.model("llama", lora=True)
    adapter.peft_config["default"].base_model_name_or_path = model_folder()
    adapter.save_pretrained("adapter")
    flags = f"--per_device_train_batch_size 4 --gradient_accumulation_steps 1 {flags.format(llama=model_folder())}"
    assert main(argv(method, model_folder(), "rows.jsonl", flags)) == 2
    printed = capsys.readouterr()
    assert message in printed.err and "step 1/" not in printed.out


@pytest.mark.parametrize("method", ["simpo", "rm"])
def test_pairs_that_truncation_spoils_are_counted(method, model_folder, capsys):
    long = " ".join(["the cat sat"] * 20)
    rows = [
        {"messages": tiny.chat("why", "yes"), "rejected_response": "no"},
        {"messages": tiny.chat("why", f"{long} yes"), "rejected_response": f"{long} no"},
        {"messages": tiny.chat(long, "yes"), "rejected_response": "no"},
    ]
    data = tiny.write_jsonl(Path("rows.jsonl"), rows)
    assert main(argv(method, model_folder(), data, "--max_length 30 --truncation_strategy right --max_steps 1")) == 0
    printed = capsys.readouterr().out
    assert "1 x truncation makes the two responses equal" in printed and "1 x truncation leaves nothing" in printed


REAL = "rlhf --rlhf_type grpo --model m --dataset d --reward_funcs format --loss_type real"


def test_real_defaults_to_one_group_a_micro_batch():
    real = parse(f"{REAL} --num_generations 6".split())
    assert (real.per_device_train_batch_size, real.gradient_accumulation_steps, real.generation_batch_size) == (6, 1, 6)
    assert real.micro_batch_term and not real.has_token_budget


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--per_device_train_batch_size 12", "not a multiple of --num_generations 8. Use 16"),
        ("--top_entropy_quantile 0.2", "--top_entropy_quantile masks"),
        ("--off_policy_sequence_mask_delta 0", "--off_policy_sequence_mask_delta masks"),
    ],
)
def test_real_refuses_what_would_break_up_a_group(flags, message):
    with pytest.raises(UserError, match=message):
        parse(f"{REAL} {flags}".split())


@pytest.mark.parametrize(
    "flags",
    ["--epsilon 0.1", "--epsilon_high 0.3", "--delta 1", "--importance_sampling_level sequence"],
)
def test_real_has_no_ratio_to_clip(flags, capsys):
    parse(f"{REAL} {flags} --real_tau 1".split())
    notices = capsys.readouterr().err
    assert f"{flags.split()[0]}: no effect with this --loss_type" in notices and "real_tau" not in notices


def test_real_tau_is_for_real(capsys):
    options("grpo --real_tau 1")
    assert "--real_tau: no effect unless --loss_type is real" in capsys.readouterr().err


def test_an_adapter_in_place_of_a_model_is_blamed_on_its_own_flag():
    Path("adapter").mkdir()
    Path("adapter", "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match=r"^--teacher_model adapter holds a LoRA adapter"):
        AuxModel.open("--teacher_model", "adapter", [], options("gkd"))
