"""A frozen language head on a CPU: one pass, in tiles that stay in the cache.

A token's log-probability has the gradient `weight[token] - softmax @ weight` in its state. The forward pass sums that
beside the softmax, so the backward pass needs no logits. On a GPU, TRL's Triton kernels do the job.
"""

from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import FusedCausalLMOutput, maybe_gather_lm_head_ctx

from swiftrl.model.head import Head

TOKENS, WORDS = 1024, 1024  # of a tile


def suits(head: Head) -> bool:
    trains = any(weight is not None and weight.requires_grad for weight in (head.weight, head.bias))
    return head.cap is None and not (trains and torch.is_grad_enabled())


def scores(head: Head, temperature: float, count: Any, states: Tensor, targets: Tensor) -> FusedCausalLMOutput:
    """What TRL's head returns for one row. Its loss is a mean over `count` tokens, or else over these."""
    if torch.is_autocast_enabled("cpu"):
        states = states.to(torch.get_autocast_dtype("cpu"))
    with torch.no_grad(), torch.autocast("cpu", enabled=False), maybe_gather_lm_head_ctx(head.weight, head.bias):
        pieces = zip(states.split(TOKENS), targets.split(TOKENS), strict=True)
        parts = [_fold(head, head.scale / temperature, *piece, states.requires_grad) for piece in pieces]
    fields = {name: torch.cat([part[name] for part in parts])[None] for name in parts[0]}
    if states.requires_grad:  # a term that is zero, and has the right gradient
        fields["log_probs"] += ((states - states.detach()) * fields.pop("slope")).sum(dim=-1)
    loss = -fields["log_probs"].sum() / (max(1, len(targets)) if count is None else count)
    return FusedCausalLMOutput(loss=loss, label_mask=torch.ones_like(fields["is_top1"]), **fields)


def _fold(head: Head, scale: float, states: Tensor, targets: Tensor, with_slope: bool) -> dict[str, Tensor]:
    """Sums of exponentials are relative to `top`, the largest logit so far.

    They leave the target out, which keeps a loss and its gradient exact when the probability rounds to one.
    """
    top, before, own = torch.full((3, len(targets)), -torch.inf)
    others, squares, weighted, total = torch.zeros(4, len(targets))
    pull = torch.zeros(states.shape if with_slope else 0)
    for start in range(0, len(head.weight), WORDS):
        weight = head.weight[start : start + WORDS].to(states.dtype)
        bias = None if head.bias is None else head.bias[start : start + WORDS].to(states.dtype)
        logits = torch.nn.functional.linear(states, weight, bias).float()
        logits = logits if scale == 1 else logits.mul_(scale)
        rows = ((targets >= start) & (targets < start + WORDS)).nonzero().flatten()
        columns = targets[rows] - start
        own[rows] = logits[rows, columns]
        earlier = logits[rows].masked_fill_(torch.arange(len(weight)) >= columns[:, None], -torch.inf)
        before[rows] = top[rows].maximum(earlier.amax(dim=1))
        total += logits.sum(dim=1)
        higher = top.maximum(logits.amax(dim=1))
        shrink, top = (top - higher).exp(), higher
        powers = (logits - top[:, None]).exp_()
        weighted = weighted * shrink + logits.mul_(powers).sum(dim=1)
        squares = squares * shrink.square() + torch.linalg.vector_norm(powers, dim=1).square()
        powers[rows, columns] = 0
        others = others * shrink + powers.sum(dim=1)
        if with_slope:
            pull.mul_(shrink[:, None]).addmm_(powers, weight.float())
    mass = others + (own - top).exp()
    fields = {
        "log_probs": -torch.nn.functional.softplus(top - own + others.log()),
        "entropy": top + mass.log() - weighted / mass,
        "log_sum_sq_probs": squares.log() - 2 * mass.log(),
        "mean_logits": total / len(head.weight),
        "is_top1": (own >= top) & (own > before),  # of equal logits the first wins
    }
    if with_slope:
        fields["slope"] = (others[:, None] * head.weight[targets] - pull) * (scale / mass[:, None])
    return fields
