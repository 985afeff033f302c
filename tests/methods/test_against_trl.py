"""Loss and every gradient against stock TRL, which trains on padded batches."""

import pytest
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tests.rewards_plugin import checksum, half_dead
from tests.running import argv, assert_same_steps, build, record

FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "hybrid"]
ROWS = tiny.rows(8)
BATCH = "--per_device_train_batch_size 4 --gradient_accumulation_steps 2"
COMMON = {
    "output_dir": "stock", "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 1,
    "learning_rate": 0.02, "lr_scheduler_type": "constant", "adam_epsilon": 1.0, "adam_beta2": 0.95,
    "weight_decay": 0.1, "max_grad_norm": 0.0, "bf16": False, "use_cpu": True, "logging_steps": 1,
    "save_strategy": "no", "report_to": "none", "disable_tqdm": True, "train_sampling_strategy": "sequential",
}  # fmt: skip


def prompt_text(row):
    return f"<|im_start|>user\n{row['messages'][0]['content']}<|im_end|>\n<|im_start|>assistant\n"


def text_pairs():
    responses = [(row["messages"][1]["content"], row["rejected_response"]) for row in ROWS]
    return [
        {"prompt": prompt_text(row), "chosen": f"{chosen}<|im_end|>", "rejected": f"{rejected}<|im_end|>"}
        for row, (chosen, rejected) in zip(ROWS, responses, strict=True)
    ]


def stock(method, folder, lora, sampled=None, reward=checksum, **config):
    """Built from the rows' text, so that it shares no code with swiftrl."""
    common = COMMON | config
    parts = {
        "model": AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
        "processing_class": AutoTokenizer.from_pretrained(folder),
        "peft_config": LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, target_modules="all-linear")
        if lora
        else None,
    }
    end = "<|im_end|>"
    if method == "sft":
        data = [{"prompt": prompt_text(r), "completion": r["messages"][1]["content"] + end} for r in ROWS]
        args = trl.SFTConfig(**common, loss_type="nll", completion_only_loss=True)
        return trl.SFTTrainer(args=args, train_dataset=Dataset.from_list(data), **parts)
    if method == "dpo":
        args = trl.DPOConfig(**{"beta": 0.1, "loss_type": ["sigmoid"]} | common)
        return trl.DPOTrainer(args=args, train_dataset=Dataset.from_list(text_pairs()), **parts)

    def replay(prompts, trainer):
        ids = [trainer.processing_class(prompt)["input_ids"] for prompt in prompts]
        return {"prompt_ids": ids, "completion_ids": [sampled[tuple(p)].pop(0) for p in ids], "logprobs": None}

    def rewards(completion_ids, solution, **kwargs):
        texts = [parts["processing_class"].decode(ids).removesuffix(end) for ids in completion_ids]
        return reward(texts, solution) if reward is half_dead else reward(texts)

    args = trl.GRPOConfig(
        **{"beta": 0.04, "loss_type": "grpo", "scale_rewards": "group"} | common, num_generations=4,
        max_completion_length=10, temperature=0.9, use_bias_correction_kl=False, shuffle_dataset=False,
        vllm_importance_sampling_correction=False,
    )  # fmt: skip
    data = Dataset.from_list([{"prompt": prompt_text(row), "solution": row["solution"]} for row in ROWS])
    return trl.GRPOTrainer(args=args, train_dataset=data, reward_funcs=rewards, rollout_func=replay, **parts)


def run_ours(method, folder, tmp_path, flags):
    """The steps, and for GRPO the completions that each prompt got."""
    trainer = build(
        argv(method, folder, tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS), f"{BATCH} --max_steps 1 {flags}")
    )
    sampled = {}
    if method == "grpo":
        generate = trainer.method.generation.engine.generate

        def spy(requests, sampling):
            completions = generate(requests, sampling)
            prompts = [tuple(request.prompt_ids) for request in requests for _ in range(request.count)]
            for prompt, completion in zip(prompts, completions, strict=True):
                sampled.setdefault(prompt, []).append(completion.token_ids)
            return completions

        trainer.method.generation.engine.generate = spy
    return record(trainer), sampled


# Half of all combinations, in which any three of the four settings still meet in every way.
@pytest.mark.parametrize(
    ("family", "method", "tuner", "checkpointing"),
    [
        (family, method, tuner, (row + column + turn) % 2 == 1)
        for row, family in enumerate(FAMILIES)
        for column, method in enumerate(["sft", "dpo", "grpo"])
        for turn, tuner in enumerate(["lora", "full"])
    ],
)
def test_loss_and_gradients(family, method, tuner, checkpointing, model_folder, tmp_path, capsys):
    folder = model_folder(family)
    ours, sampled = run_ours(method, folder, tmp_path, f"--tuner_type {tuner} --gradient_checkpointing {checkpointing}")
    printed = capsys.readouterr()
    theirs = record(stock(method, folder, tuner == "lora", sampled, gradient_checkpointing=checkpointing))

    assert_same_steps(ours, theirs)
    assert "Falling back" not in printed.err
    assert sum(ours.trained_tokens) < sum(theirs.trained_tokens)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_second_pass_over_a_rollout_is_clipped_against_the_old_policy(tuner, model_folder, tmp_path):
    flags = f"--tuner_type {tuner} --num_iterations 2 --max_steps 2 --epsilon 0.01 --epsilon_high 0.02 --beta 0.5"
    ours, sampled = run_ours("grpo", model_folder(), tmp_path, flags)
    config = {"num_iterations": 2, "max_steps": 2, "epsilon": 0.01, "epsilon_high": 0.02, "beta": 0.5}
    assert_same_steps(ours, record(stock("grpo", model_folder(), tuner == "lora", sampled, **config)))
    assert ours.logs[0]["clip_ratio/region_mean"] == 0 < ours.logs[1]["clip_ratio/region_mean"]
    assert max(log["sampler/log_prob_gap"] for log in ours.logs) < 1e-5


def test_zero_variance_groups_cost_no_pass_and_keep_their_share_of_the_mean(model_folder, tmp_path):
    flags = "--beta 0 --reward_funcs half_dead --gradient_accumulation_steps 4"
    ours, sampled = run_ours("grpo", model_folder(), tmp_path, flags)
    live = list(sampled.items())[1::2]
    needed = sum(len(prompt) + sum(len(response) - 1 for response in responses) for prompt, responses in live)

    theirs = record(stock("grpo", model_folder(), True, sampled, half_dead, beta=0.0, gradient_accumulation_steps=4))
    assert_same_steps(ours, theirs)
    assert sum(ours.trained_tokens) == needed
    assert ours.logs[0]["frac_reward_zero_std"] == 0.5


def test_dpo_beta_and_metrics(model_folder, tmp_path):
    ours, _ = run_ours("dpo", model_folder(), tmp_path, "--beta 0.7 --max_tokens_per_micro_batch 150")
    theirs = record(stock("dpo", model_folder(), True, beta=0.7))
    assert_same_steps(ours, theirs)
    for name in ("rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins", "logps/chosen"):
        assert ours.logs[0][name] == pytest.approx(theirs.logs[0][name], rel=1e-3), name
