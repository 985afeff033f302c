"""Attention sinks on kernels that have none. A sink is one more logit in a head's softmax, whose value is zero."""

import torch
from torch import Tensor
from torch.nn.functional import pad

EXTRA_WIDTH = 8  # CUDA's kernels need a head size that is a multiple of this


def with_sink_key(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For SDPA: wider heads, and a first key whose score is the sink. Tensors are [batch, heads, tokens, size].

    Each query carries its head's sink in a new dimension, in which only the new key is not zero.
    """
    size = query.size(3)
    logits = (sinks / scale).to(query.dtype).view(1, -1, 1, 1).expand(*query.shape[:3], 1)
    query = pad(torch.cat([query, logits], dim=3), (0, EXTRA_WIDTH - 1))
    key, value = (pad(x, (0, EXTRA_WIDTH, 1, 0)) for x in (key, value))
    key[:, :, 0, size] = 1
    return query, key, value


def add_sinks(output: Tensor, log_sum_exp: Tensor, sinks: Tensor) -> Tensor:
    """For FlashAttention, whose sliding window would hide a first key. Shapes: [tokens, heads, size], [heads, tokens].

    Scaling the output would give wrong gradients, since the kernel has none for its log-sum-exp. Its backward pass
    rebuilds the probabilities from the output and the log-sum-exp that it saved. So both are overwritten with what a
    kernel with sinks would have saved, through `.data`, which autograd does not track.
    """
    logits = sinks.float()[:, None]
    sink_share = torch.sigmoid(logits.detach() - log_sum_exp.detach()).T[..., None]
    output.data.mul_(1 - sink_share)
    log_sum_exp.data.copy_(torch.logaddexp(log_sum_exp.detach(), logits.detach()))
    if not sinks.requires_grad:
        return output
    # This factor is 1, and has the derivative that the output has with respect to the sink.
    return output * (1 - sink_share * (logits - logits.detach())).to(output.dtype)
