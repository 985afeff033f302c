"""Packed scoring against the model's own logits, a row at a time, on seeded random group shapes."""

import random

import pytest
import torch
from trl.trainer.utils import add_fused_lm_head

from swiftrl.model.load import causal_lm
from swiftrl.packing import attention, layout
from swiftrl.packing.hooks import ForwardMode, Packer
from swiftrl.packing.layout import pack
from tests import tiny
from tests.running import assert_close


def random_batch(rng, stem=()):
    """Groups in shuffled order, padded on both sides, with twins, one-token parts, holes and unscored rows."""
    rows = []
    for _ in range(rng.randint(1, 4)):
        prompt = list(stem) + rng.choices(range(1, 5), k=rng.choice([1, 2, 7, 19]))
        for _ in range(rng.choice([1, 2, 5])):
            reply = rng.choices(range(1, 9), k=rng.choice([1, 2, 9, 14]))
            scored = [rng.random() < 0.85 for _ in reply] if rng.random() < 0.85 else [False] * len(reply)
            rows.append((prompt + reply, [False] * len(prompt) + scored))
    rng.shuffle(rows)
    width = max(len(tokens) for tokens, _ in rows) + rng.randint(0, 3)
    ids = torch.ones(len(rows), width, dtype=torch.long)  # the pad id also occurs as a real token
    mask, labels = torch.zeros_like(ids), torch.full_like(ids, -100)
    for index, (tokens, scored) in enumerate(rows):
        start = rng.randint(0, width - len(tokens))
        span = slice(start, start + len(tokens))
        ids[index, span], mask[index, span] = torch.tensor(tokens), 1
        labels[index, span] = torch.tensor(tokens).masked_fill(~torch.tensor(scored), -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def plain_scores(model, input_ids, attention_mask, labels):
    log_probs, entropy = torch.zeros(labels[:, 1:].shape), torch.zeros(labels[:, 1:].shape)
    for row, real in enumerate(attention_mask.bool()):
        distributions = model(input_ids=input_ids[row, real][None]).logits[0, :-1].log_softmax(-1)
        columns = real.nonzero().flatten()[:-1]
        log_probs[row, columns] = distributions.gather(1, input_ids[row, columns + 1, None])[:, 0]
        entropy[row, columns] = -(distributions.exp() * distributions).sum(-1)
    scored = labels[:, 1:] != -100
    return log_probs * scored, entropy * scored


def gradients(model, loss):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))


def assert_scores_alike(packed, plain, batch, seed):
    got = packed(**batch, fused_lm_head=True)
    log_probs, entropy = plain_scores(plain, **batch)
    assert torch.equal(got.label_mask, batch["labels"][:, 1:] != -100)
    assert_close(got.log_probs, log_probs, seed)
    assert_close(got.entropy, entropy, seed)
    weights = torch.randn(log_probs.shape, generator=torch.Generator().manual_seed(seed))
    ours, theirs = gradients(packed, (got.log_probs * weights).sum()), gradients(plain, (log_probs * weights).sum())
    for name in theirs:
        assert_close(ours[name], theirs[name], (seed, name))


@pytest.mark.parametrize("share_prefix", [True, False])
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma3", "moe", "gpt2"])
def test_random_groups(family, lora, share_prefix):
    plain, packed = tiny.model(family, lora), tiny.model(family, lora)
    add_fused_lm_head(causal_lm(packed), outputs=("log_probs", "entropy"))
    Packer(causal_lm(packed)).use(ForwardMode(True, share_prefix))
    for seed in range(8):
        assert_scores_alike(packed, plain, random_batch(random.Random(f"{family}{lora}{seed}")), seed)


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gpt2"])
def test_prompts_that_begin_alike(family, monkeypatch):
    plain, packed = tiny.model(family, lora=True), tiny.model(family, lora=True)
    add_fused_lm_head(causal_lm(packed), outputs=("log_probs", "entropy"))
    Packer(causal_lm(packed)).use(ForwardMode(True, True))
    for seed in range(8):
        # Half of these take the path of long replies, too.
        monkeypatch.setattr(attention, "LONG", 4 if seed % 2 else 512)
        monkeypatch.setattr(layout, "SHORTEST_STEM", 2)
        assert_scores_alike(packed, plain, random_batch(random.Random(seed), range(9, 9 + seed * 3)), seed)


@pytest.mark.parametrize("stem", [0, 15, 30])
def test_the_row_holds_each_prompt_once_and_nothing_unneeded(stem):
    for seed in range(200):
        batch = random_batch(random.Random(seed), range(9, 9 + stem))
        prompts, replies = set(), 0
        for ids, real, labels in zip(*batch.values(), strict=True):
            if len(scored := (labels[real.bool()] != -100).nonzero().flatten()):
                prompts.add(tuple(ids[real.bool()][: scored[0]].tolist()))
                replies += int(scored[-1] - scored[0])
        row = pack(**batch, share_prefix=True)
        shortest = min(map(len, prompts), default=1)
        common = max(n for n in range(shortest) if len({prompt[:n] for prompt in prompts}) <= 1)
        spared = (len(prompts) - 1) * common * (common >= layout.SHORTEST_STEM)
        assert row.input_ids.numel() == max(1, sum(map(len, prompts)) + replies - spared)
        assert row.targets.numel() == len(row.predictors) == (batch["labels"] != -100).sum()


def test_other_calls_keep_their_padding_mask():
    plain, hooked = tiny.model("mistral"), tiny.model("mistral")
    Packer(hooked).use(ForwardMode(True, True))
    batch = random_batch(random.Random(3))
    real = batch["attention_mask"].bool()
    assert not real.all()
    assert_close(hooked(**batch).logits[real], plain(**batch).logits[real])


def test_a_head_with_a_bias():
    plain, packed = tiny.model("qwen2"), tiny.model("qwen2")
    for model in (plain, packed):
        model.lm_head.bias = torch.nn.Parameter(torch.linspace(-2, 2, tiny.VOCABULARY))
    add_fused_lm_head(packed, outputs=("log_probs", "entropy"))
    Packer(packed).use(ForwardMode(True, True))
    batch = random_batch(random.Random(0))
    got, expected = packed(**batch, fused_lm_head=True).log_probs, plain_scores(plain, **batch)[0]
    assert_close(got, expected)
    assert_close(*(gradients(model, x.sum())["lm_head.bias"] for model, x in ((packed, got), (plain, expected))))
