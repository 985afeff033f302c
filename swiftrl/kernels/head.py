"""A frozen LM head on a CPU: one pass over the vocabulary, in tiles that stay in the cache.

The gradient of a token's log-prob with respect to its hidden state is `weight[token] - softmax @ weight`. The forward
pass sums that along with the softmax, so the backward pass needs no logits. On a GPU, TRL's Triton kernels are used.
"""

import torch
from torch import Tensor
from trl.trainer.utils import maybe_gather_lm_head_ctx

from swiftrl.model.head import LmHead

TOKENS, WORDS = 1024, 1024  # the size of a tile: output positions by vocabulary entries


def suits(head: LmHead) -> bool:
    trains = any(weight is not None and weight.requires_grad for weight in (head.weight, head.bias))
    return head.softcap is None and not (trains and torch.is_grad_enabled())


def log_probs(head: LmHead, temperature: float, states: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """What `LogProbHead` returns, with all its statistics."""
    if torch.is_autocast_enabled("cpu"):
        states = states.to(torch.get_autocast_dtype("cpu"))
    with torch.no_grad(), torch.autocast("cpu", enabled=False), maybe_gather_lm_head_ctx(head.weight, head.bias):
        chunks = zip(states.split(TOKENS), targets.split(TOKENS), strict=True)
        parts = [_scan_vocabulary(head, head.scale / temperature, *chunk, states.requires_grad) for chunk in chunks]
    values = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    if states.requires_grad:  # add a term that is zero, and has the right gradient
        values["log_probs"] += ((states - states.detach()) * values.pop("gradient")).sum(dim=-1)
    return values


def _scan_vocabulary(
    head: LmHead, scale: float, states: Tensor, targets: Tensor, with_gradient: bool
) -> dict[str, Tensor]:
    """An online softmax: the sums of exponentials are kept relative to `top`, the largest logit so far.

    `others` leaves the target out, which keeps the loss and its gradient exact when the probability rounds to one.
    """
    top, before, own = torch.full((3, len(targets)), -torch.inf)
    others, weighted, total = torch.zeros(3, len(targets))
    expected_weight = torch.zeros(states.shape if with_gradient else 0)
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
        powers[rows, columns] = 0
        others = others * shrink + powers.sum(dim=1)
        if with_gradient:
            expected_weight.mul_(shrink[:, None]).addmm_(powers, weight.float())
    mass = others + (own - top).exp()
    values = {
        "log_probs": -torch.nn.functional.softplus(top - own + others.log()),
        "entropy": top + mass.log() - weighted / mass,
        "mean_logits": total / len(head.weight),
        "is_top1": (own >= top) & (own > before),  # of equal logits the first wins
    }
    if with_gradient:
        values["gradient"] = (others[:, None] * head.weight[targets] - expected_weight) * (scale / mass[:, None])
    return values
