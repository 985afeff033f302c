"""From logits to the next token. The filters are transformers' own, in the order that `generate` applies them."""

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopPLogitsWarper

from swiftrl.rollout.engine import Sampling


def sample_tokens(logits: Tensor, history: Tensor, draws: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token and its log-probability for each row, given the row's ids so far and a uniform draw."""
    logits = logits.float()
    temperature = sampling.temperature or 1.0
    log_probs = (logits / temperature).log_softmax(dim=-1)
    scores = log_probs
    if sampling.repetition_penalty != 1.0:
        scores = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(history, logits) / temperature
    if banned := [token for token in sampling.banned_ids if token < scores.size(1)]:
        scores = scores.index_fill(1, torch.tensor(banned).to(scores.device, non_blocking=True), -torch.inf)
    tokens = _draw(scores, draws, sampling) if sampling.temperature else scores.argmax(dim=-1, keepdim=True)
    return tokens[:, 0], log_probs.gather(1, tokens)[:, 0]


def _draw(scores: Tensor, draws: Tensor, sampling: Sampling) -> Tensor:
    candidates = None
    if 0 < sampling.top_k < scores.size(1):
        scores, candidates = scores.topk(sampling.top_k)  # and top-p then has only these to sort
    if sampling.top_p < 1.0:
        scores = TopPLogitsWarper(sampling.top_p)(None, scores)
    if sampling.min_p > 0.0:
        scores = MinPLogitsWarper(sampling.min_p)(None, scores)
    # Inverse-CDF sampling takes one random number per row, where multinomial takes one per vocabulary entry.
    running = scores.softmax(dim=-1).cumsum(dim=-1, dtype=torch.float64)
    picks = torch.searchsorted(running, draws[:, None] * running[:, -1:], right=True).clamp(max=scores.size(1) - 1)
    return picks if candidates is None else candidates.gather(1, picks)
