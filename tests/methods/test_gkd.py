"""Distillation against the divergence written out, and against TRL's trainer."""

import math

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from trl.experimental.gkd import GKDConfig, GKDTrainer
from trl.trainer.utils import pad

from tests import tiny
from tests.methods.plain import PAIRS, distributions, load, log_probs, observe
from tests.methods.test_against_trl import COMMON, ROWS
from tests.running import assert_same_steps, record


def divergence(student, teacher, rows, beta, temperature):
    ours, theirs = (torch.cat([distributions(m, *row, temperature) for row in rows]) for m in (student, teacher))
    theirs = theirs[:, : ours.size(1)].log_softmax(dim=1).detach()

    def kl(first, second):
        return (first.exp() * (first - second)).sum(dim=1).mean()

    if beta in (0, 1):
        return kl(ours, theirs) if beta else kl(theirs, ours)
    mixture = torch.logaddexp(ours + math.log(1 - beta), theirs + math.log(beta))
    return beta * kl(theirs, mixture) + (1 - beta) * kl(ours, mixture)


@pytest.mark.parametrize(
    ("beta", "student", "teacher", "flags"),
    [
        (0, "llama", "granite", "--max_tokens_per_micro_batch 60 --offload_teacher_model true"),
        (0.3, "granite", "qwen3", "--tuner_type full --gradient_checkpointing true"),
        (1, "qwen2", "glm_moe_dsa", ""),  # whose attention cannot be packed
    ],
)
def test_on_the_datas_completions(beta, student, teacher, flags, model_folder):
    flags += f" --teacher_model {model_folder(teacher)} --lmbda 0 --beta {beta} --sft_alpha 0.4 --temperature 1.5"
    seen = observe("gkd", model_folder(student), flags)
    policy, rows = seen.policy(), [pair[:2] for pair in PAIRS]
    model = load(model_folder(teacher))
    model.set_attn_implementation("eager")
    nll = -torch.cat([log_probs(policy, *row) for row in rows]).mean()
    seen.check(divergence(policy, model, rows, beta, 1.5) + 0.4 * nll, {"": policy})


def test_on_the_students_samples_from_prompts_alone(model_folder):
    """The teacher has an adapter, and a vocabulary that is padded further."""
    wider = tiny.model("mistral")
    wider.resize_token_embeddings(tiny.VOCABULARY + 8)
    wider.save_pretrained("teacher")
    tiny.tokenizer().save_pretrained("teacher")
    tiny.model("mistral", lora=True).save_pretrained("adapter")
    prompts = [{"messages": row["messages"][:1]} for row in ROWS]
    seen = observe("gkd", model_folder(), "--teacher_model teacher --teacher_adapters adapter --lmbda 1", prompts)
    policy, rows = seen.policy(), [(prompt, completion.token_ids) for prompt, completion in seen.rollouts[0]]
    assert [prompt for prompt, _ in rows] == [pair[0] for pair in PAIRS]
    seen.check(divergence(policy, PeftModel.from_pretrained(load("teacher"), "adapter"), rows, 0.5, 0.9), {"": policy})
    assert seen.steps.logs[0]["sampler/log_prob_gap"] < 1e-5

    narrower = observe("gkd", "teacher", f"--teacher_model {model_folder()} --lmbda 1 --beta 0", prompts)
    assert max(token for _, response in narrower.rollouts[0] for token in response.token_ids) < tiny.VOCABULARY
    assert 0 < narrower.steps.losses[0] < 10


def test_lmbda_mixes_the_two_whatever_the_split(model_folder):
    flags = f"--teacher_model {model_folder('qwen2')} --max_steps 6 --sft_alpha 1 --per_device_train_batch_size"
    whole, split = (
        observe("gkd", model_folder(), f"{flags} {batch}")
        for batch in ("4 --gradient_accumulation_steps 1 --padding_free false", "1 --gradient_accumulation_steps 4")
    )
    assert_same_steps(split.steps, whole.steps)
    assert 0 < sum(log["on_policy"] for log in split.steps.logs) == len(split.rollouts) < 6
    assert all(("nll_loss" in log) != log["on_policy"] for log in split.steps.logs)
    assert all(prompt in [pair[0] for pair in PAIRS] for rollout in split.rollouts for prompt, _ in rollout)


def test_against_trl(model_folder):
    def collate(rows):
        ids = [torch.tensor(row["input_ids"]) for row in rows]
        labels = pad([torch.tensor(row["labels"]) for row in rows], -100)
        return {"input_ids": pad(ids, 1), "attention_mask": pad(list(map(torch.ones_like, ids))), "labels": labels}

    flags = f"--teacher_model {model_folder('qwen2')} --lmbda 0 --temperature 1 --beta 0.3 --tuner_type full"
    rows = [
        {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}
        for prompt, completion, _ in PAIRS
    ]
    arguments = GKDConfig(**COMMON, lmbda=0.0, beta=0.3, dataset_kwargs={"skip_prepare_dataset": True})
    theirs = GKDTrainer(
        load(model_folder()), load(model_folder("qwen2")), arguments, collate, Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
    )  # fmt: skip
    theirs.data_collator = collate
    assert_same_steps(observe("gkd", model_folder(), flags).steps, record(theirs))
