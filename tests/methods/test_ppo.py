"""PPO against its formulas written out, and the critic's origins and checkpoints."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForSequenceClassification

from swiftrl.losses.advantages import gae
from tests import tiny
from tests.methods.plain import TOKENIZER, load, log_probs, observe, text_of
from tests.methods.test_against_trl import BATCH
from tests.rewards_plugin import checksum
from tests.running import argv, assert_close, assert_same_steps, build, weights

DOCUMENTS = [{"text": tiny.sentence(random.Random(seed), 3, 20)} for seed in range(8)]
SETTINGS = (
    "--gamma 0.9 --lam 0.8 --kl_coef 0.3 --vf_coef 0.7 --cliprange 0.02 --cliprange_value 0.03 "
    "--missing_eos_penalty 0.4 --learning_rate 0.1 --critic_learning_rate 0.03 --num_ppo_epochs 2"
)


def summed_errors(rewards, values, gamma, lam):
    """GAE by its definition: the discounted sum of the later one-step errors."""
    after = [*values[1:], 0.0]
    errors = [
        reward + gamma * following - value for reward, following, value in zip(rewards, after, values, strict=True)
    ]
    return torch.stack([sum((gamma * lam) ** k * e for k, e in enumerate(errors[t:])) for t in range(len(errors))])


@pytest.mark.parametrize("seed", range(10))
def test_gae(seed):
    torch.manual_seed(seed)
    lengths, (gamma, lam) = torch.randint(1, 9, (5,)), torch.rand(2).tolist()
    rewards, values = torch.randn(2, 5, 8) * (torch.arange(8) < lengths[:, None])
    for row, length in enumerate(lengths):
        expected = summed_errors(rewards[row, :length], values[row, :length], gamma, lam)
        assert_close(gae(rewards, values, gamma, lam)[row, :length], expected)


def plain_critic(seen, folder, step):
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    if config := getattr(seen.trainer.runner.models.trained.critic, "peft_config", None):
        model = get_peft_model(model, replace(config["default"], task_type="SEQ_CLS"))
    return seen.restored(model, step, "critic")


def values_of(critic, prompt, completion):
    model = critic.get_base_model() if hasattr(critic, "peft_config") else critic
    return model.score(model.model(torch.tensor([prompt + completion])).last_hidden_state)[0, len(prompt) - 1 : -1, 0]


@pytest.mark.parametrize(
    "flags",
    [
        "--gradient_checkpointing true --num_generations 4 --ptx_dataset texts.jsonl --ptx_coef 0.6",
        "--tuner_type full --whiten_rewards true --padding_free false",
    ],
)
def test_loss_and_gradients(flags, model_folder):
    """In the second pass over a rollout, where both clippings act."""
    tiny.write_jsonl(Path("texts.jsonl"), DOCUMENTS)
    folder = model_folder("qwen2")
    seen = observe("ppo", folder, f"{SETTINGS} {flags} --max_steps 2")
    (rollout,), policy, critic = seen.rollouts, seen.policy(1), plain_critic(seen, folder, 1)
    rows = [(prompt, completion.token_ids) for prompt, completion in rollout]
    with torch.no_grad():
        old, anchor = ([log_probs(model, *row, 0.9) for row in rows] for model in (seen.policy(0), load(folder)))
        first_critic = plain_critic(seen, folder, 0)
        old_values = [values_of(first_critic, *row) for row in rows]
    rewards = [-0.3 * (own - other) for own, other in zip(old, anchor, strict=True)]
    for row, (_, completion) in zip(rewards, rollout, strict=True):
        row[-1] += checksum([text_of(completion)])[0] - 0.4 * completion.truncated
    if "whiten" in flags:
        every = torch.cat(rewards)
        rewards = [(row - every.mean()) / every.std() + every.mean() for row in rewards]
    advantages = torch.cat([summed_errors(*row, 0.9, 0.8) for row in zip(rewards, old_values, strict=True)])
    old_values = torch.cat(old_values)
    returns, advantages = advantages + old_values, (advantages - advantages.mean()) / advantages.std()

    ratio = (torch.cat([log_probs(policy, *row, 0.9) for row in rows]) - torch.cat(old)).exp()
    values = torch.cat([values_of(critic, *row) for row in rows])
    near = torch.minimum(torch.maximum(values, old_values - 0.03), old_values + 0.03)
    assert 0 < (near != values).float().mean() < 1 and 0 < ((ratio - 1).abs() > 0.02).float().mean() < 1
    loss = -torch.minimum(ratio * advantages, ratio.clamp(0.98, 1.02) * advantages).mean()
    loss = loss + 0.7 * 0.5 * torch.maximum((values - returns) ** 2, (near - returns) ** 2).mean()
    if "ptx" in flags:
        texts = [TOKENIZER(row["text"] + "<|im_end|>")["input_ids"] for row in DOCUMENTS]
        loss = loss - 0.6 * torch.cat([log_probs(policy, ids[:1], ids[1:]) for ids in texts]).mean()
    seen.check(loss, {"": policy, "critic": critic}, step=1)
    explained = 1 - (returns - old_values).var() / returns.var()
    assert seen.steps.logs[0]["critic/explained_variance"] == pytest.approx(explained.item(), abs=1e-4)

    # Adam's first step, with its epsilon of 1, at each model's own rate.
    for name, gradient in seen.steps.gradients[0].items():
        if "q_proj" in name and "bias" not in name:
            before, rate = seen.steps.weights[0][name], 0.03 if name.startswith("critic.") else 0.1
            assert_close(
                seen.steps.weights[1][name], before * (1 - 0.1 * rate) - rate * gradient / (gradient.abs() + 1)
            )


def test_the_update_does_not_depend_on_the_split(model_folder):
    tiny.write_jsonl(Path("texts.jsonl"), DOCUMENTS)
    flags = f"{SETTINGS} --num_mini_batches 2 --max_steps 5 --ptx_dataset texts.jsonl --overlong_filter true"
    whole, split = (
        observe("ppo", model_folder(), f"{flags} --per_device_train_batch_size {batch}")
        for batch in ("4 --gradient_accumulation_steps 1 --padding_free false", "1 --gradient_accumulation_steps 4")
    )
    assert_same_steps(split.steps, whole.steps)
    assert list(map(len, split.rollouts)) == [8, 8]  # two steps a pass, and two passes a rollout


def test_where_the_critic_starts(model_folder, capsys):
    def critic(flags):
        trainer = build(argv("ppo", model_folder(), rows, f"{BATCH} {flags}"))
        shared = set(trainer.runner.models.critic.parameters()) & set(trainer.model.parameters())
        assert shared in (set(), {p for p in trainer.model.parameters() if not p.requires_grad})
        return trainer.runner.models.critic, bool(shared)

    def head(model):
        return model.score(torch.eye(32)).T.detach()

    rows = tiny.write_jsonl(Path("rows.jsonl"), tiny.rows(8))
    kin, other_vocab = tiny.classifier("kin"), tiny.classifier("other_vocab", words=tiny.other_tokenizer())
    trained = AutoModelForSequenceClassification.from_pretrained(kin)
    for flags in (f"--reward_model {kin}", f"--reward_model {kin} --tuner_type full", f"--critic_model {kin}"):
        model, shared = critic(flags)
        assert model.config.model_type == "qwen2" and head(model).equal(head(trained)) and not shared
    model, shared = critic(f"--reward_model {other_vocab}")
    assert model.config.model_type == "llama" and not head(model).any() and shared
    assert "on the policy's base" in capsys.readouterr().out
    for flags in (
        "--tuner_type full",
        "--quant_bits 8",
        "--init_weights pissa --kl_coef 0",
        "--lora_bias all --kl_coef 0",
    ):
        assert not critic(flags)[1]

    scorer = observe("rm", model_folder(), "--save_strategy steps").trainer
    model, shared = critic(f"--reward_model {scorer.args.output_dir}/checkpoint-1")
    assert shared and head(model).equal(head(scorer.model))
    adapters = [
        {n: p for n, p in m.named_parameters() if "lora_B" in n} for m in (model, scorer.model.get_base_model())
    ]
    assert adapters[0] and all(adapters[0][name].equal(weight) for name, weight in adapters[1].items())


@pytest.mark.parametrize("flags", ["--adapters start", "--tuner_type full --offload_ref_model true"])
def test_the_critic_is_saved_and_resumed(flags, model_folder):
    tiny.model("llama", lora=True).save_pretrained("start")
    judge = tiny.classifier("judge", words=tiny.other_tokenizer())
    flags += f" {SETTINGS} --max_steps 4 --save_strategy steps --save_steps 2 --val_dataset rows.jsonl#2"
    flags += f" --reward_model {judge} --offload_reward_model true"
    whole = observe("ppo", model_folder(), flags).trainer
    checkpoint = f"{whole.args.output_dir}/checkpoint-2"
    resumed = build(argv("ppo", model_folder(), "rows.jsonl", f"{BATCH} {flags} --resume_from_checkpoint {checkpoint}"))
    resumed.train(resume_from_checkpoint=checkpoint)
    assert all(map(torch.equal, *(each.runner.models.trained.parameters() for each in (resumed, whole))))
    assert not any("critic" in name or "score" in name for name in weights(Path(checkpoint)))
    assert min(row["time/offload"] for row in whole.state.log_history if "critic/value" in row) > 0


def test_evaluation_has_no_dropout_in_the_critic(model_folder):
    trainer = observe("ppo", model_folder(), "--lora_dropout 0.5 --val_dataset rows.jsonl#2").trainer
    first, second = (trainer.evaluate()["eval_critic/value"] for _ in range(2))
    assert first == second
