"""The tiled head against full logits in float64."""

import random

import pytest
import torch

from swiftrl.kernels import head
from swiftrl.model.head import LmHead
from tests.running import assert_close


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes_and_tiles(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(head, "TOKENS", rng.choice([1, 4, 64]))
    monkeypatch.setattr(head, "WORDS", rng.choice([1, 7, 64]))
    tokens, words, scale, temperature = (
        rng.choice([1, 9]),
        rng.choice([2, 23]),
        rng.choice([1, 0.5]),
        rng.choice([1, 0.7]),
    )
    weight, bias = rng.choice([0.3, 3]) * torch.randn(words, 6), rng.choice([None, torch.randn(words)])
    states, targets = torch.randn(tokens, 6, requires_grad=True), torch.randint(words, (tokens,))
    factors = torch.randn(tokens)

    got = head.log_probs(LmHead(weight, bias, scale, None), temperature, states, targets)
    logits = (states.double() @ weight.double().T + (0 if bias is None else bias)) * scale / temperature
    log_probs = logits.log_softmax(-1)
    own = log_probs[range(tokens), targets]
    assert_close(got["log_probs"], own)
    assert_close(got["mean_logits"], logits.mean(-1))
    assert (got["entropy"] + (log_probs.exp() * log_probs).sum(-1)).abs().max() < 1e-5
    assert torch.equal(got["is_top1"], logits.argmax(-1) == targets)
    assert_close(*(torch.autograd.grad((x * factors).sum(), states)[0] for x in (got["log_probs"], own)))


def test_of_equal_logits_the_first_is_the_top_one(monkeypatch):
    monkeypatch.setattr(head, "WORDS", 2)
    weight = torch.tensor([[0.0], [1.0], [1.0], [1.0]])
    got = head.log_probs(LmHead(weight, None, 1.0, None), 1.0, torch.ones(4, 1), torch.arange(4))
    assert got["is_top1"].tolist() == [False, True, False, False]


def test_no_tokens_give_a_zero_loss_that_has_a_gradient():
    states = torch.zeros(0, 3, requires_grad=True)
    loss = head.log_probs(LmHead(torch.ones(5, 3), None, 1.0, None), 1.0, states, torch.zeros(0).long())[
        "log_probs"
    ].sum()
    assert loss == 0 and torch.autograd.grad(loss, states)[0].shape == (0, 3)


def test_heads_that_train_or_are_capped_are_left_to_trl():
    frozen, trained = torch.ones(5, 3), torch.ones(5, 3, requires_grad=True)
    assert head.suits(LmHead(frozen, None, 1.0, None))
    assert not head.suits(LmHead(frozen, None, 1.0, 30.0))
    assert not head.suits(LmHead(trained, None, 1.0, None)) and not head.suits(LmHead(frozen, trained[:, 0], 1.0, None))
    with torch.no_grad():
        assert head.suits(LmHead(trained, None, 1.0, None))
