"""FlashAttention's variable-length kernel, written out plainly, so that our calls of it can be checked on a CPU."""

from contextlib import nullcontext
from itertools import pairwise

import torch


class FlashAttention(torch.autograd.Function):
    """Like the real one, its backward pass reads the saved output and log-sum-exp. The latter has no gradient."""

    @staticmethod
    def forward(ctx, q, k, v, hidden, scale, context):
        """`hidden` is [queries, keys]: true where a query does not see a key."""
        with context():
            scores = _scores(q, k, hidden, scale)
            output = torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), _per_head(v, q)).to(q.dtype).contiguous()
            log_sum_exp = scores.logsumexp(dim=2)
        ctx.save_for_backward(q, k, v, hidden, output, log_sum_exp)
        ctx.scale, ctx.context = scale, context
        return output, log_sum_exp

    @staticmethod
    def backward(ctx, gradient, ignored):
        q, k, v, hidden, output, log_sum_exp = ctx.saved_tensors
        with ctx.context():
            gradient = gradient.float()
            weights = (_scores(q, k, hidden, ctx.scale) - log_sum_exp[:, :, None]).exp()
            of_weights = torch.einsum("qhd,khd->hqk", gradient, _per_head(v, q))
            of_scores = ctx.scale * weights * (of_weights - (gradient * output).sum(dim=2).T[:, :, None])
            of_q = torch.einsum("hqk,khd->qhd", of_scores, _per_head(k, q))
            of_k = torch.einsum("hqk,qhd->khd", of_scores, q.float())
            of_v = torch.einsum("hqk,qhd->khd", weights, gradient)
            of_k, of_v = (each.unflatten(1, (k.size(1), -1)).sum(dim=2) for each in (of_k, of_v))
            return of_q.to(q.dtype), of_k.to(q.dtype), of_v.to(q.dtype), None, None, None


def _per_head(states, q):
    return states.float().repeat_interleave(q.size(1) // states.size(1), dim=1)


def _scores(q, k, hidden, scale):
    return (scale * torch.einsum("qhd,khd->hqk", q.float(), _per_head(k, q))).masked_fill(hidden, -torch.inf)


def varlen_attn(
    q, k, v, q_edges, k_edges, most_q, most_k, *, scale, window_size, return_aux=None, enable_gqa=True, shift=True,
    context=nullcontext,
):  # fmt: skip
    """With `shift`, the causal mask is aligned at each sequence's last key, as the real kernel's is."""
    assert q_edges.dtype == k_edges.dtype == torch.int32 and window_size[1] == 0
    assert enable_gqa or q.size(1) == k.size(1)
    with context():
        assert (most_q, most_k) == (q_edges.diff().max(), k_edges.diff().max()) and q_edges.diff().min() > 0
        hidden = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device)
        for rows, columns in zip(pairwise(q_edges.tolist()), pairwise(k_edges.tolist()), strict=True):
            queries, keys = (torch.arange(end - start, device=q.device) for start, end in (rows, columns))
            back = queries[:, None] + shift * (len(keys) - len(queries)) - keys
            hidden[slice(*rows), slice(*columns)] = (back < 0) | ((back > window_size[0]) & (window_size[0] >= 0))
    output, log_sum_exp = FlashAttention.apply(q, k, v, hidden, scale, context)
    return (output, log_sum_exp) if return_aux and return_aux.lse else output
