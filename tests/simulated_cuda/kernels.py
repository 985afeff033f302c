"""Stand-ins for the kernels that exist only on a GPU. Each checks what the real one requires of its arguments."""

import inspect
from contextlib import contextmanager
from functools import wraps
from itertools import pairwise

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from tests import flash_attention as flash
from tests.simulated_cuda.state import gpu, tensors_in

SIGNATURE = inspect.signature(varlen_attn)  # it depends on the release of torch


@wraps(varlen_attn, assigned=())
def flash_attention(q, k, v, q_edges, k_edges, most_q, most_k, *, scale=None, window_size=(-1, -1), **others):
    """`varlen_attn` as FlashAttention 2 computes it: the causal mask is aligned at the last key."""
    assert q.is_cuda and q_edges.is_cuda and k_edges.is_cuda
    assert q_edges.dtype == k_edges.dtype == torch.int32
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert q.size(2) == v.size(2) <= 256 and q.size(2) % 8 == 0
    assert q.size(1) % k.size(1) == 0 and window_size[1] == 0
    arguments = SIGNATURE.bind(q, k, v, q_edges, k_edges, most_q, most_k, **others)
    arguments.apply_defaults()
    assert q.size(1) == k.size(1) or arguments.arguments.get("enable_gqa", True)
    if others.get("return_aux"):  # SDPA gives no log-sum-exp. This one does, but stores the scores
        settings = {"scale": scale, "window_size": window_size, "context": _in_kernel}
        return flash.varlen_attn(q, k, v, q_edges, k_edges, most_q, most_k, **settings, **others)

    def attend(q, k, v):
        outputs = []
        for rows, columns in zip(pairwise(q_edges.tolist()), pairwise(k_edges.tolist()), strict=True):
            parts = q[slice(*rows)], k[slice(*columns)], v[slice(*columns)]
            query, key, value = (part.transpose(0, 1)[None].float() for part in parts)
            queries, keys = query.size(2), key.size(2)
            assert 0 < queries <= most_q and keys <= most_k
            visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
            if window_size[0] >= 0:
                visible = visible.triu(keys - queries - window_size[0])
            output = scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs).to(q.dtype)

    return OneKernel.apply("flash_attention", attend, q, k, v)


def fused_rms_norm(x, normalized_shape, weight=None, eps=None):
    """torch has this kernel only for CUDA, and for an input of the weight's type."""
    assert x.dtype == weight.dtype

    def normalise(x, weight):
        return torch.rms_norm(x.float(), normalized_shape, weight.float(), eps).to(x.dtype)

    return OneKernel.apply("rms_norm", normalise, x, weight)


class OneKernel(torch.autograd.Function):
    """A function that takes one launch forward and one backward, and keeps only its inputs."""

    @staticmethod
    def forward(ctx, name, function, *inputs):
        ctx.name, ctx.function = name, function
        ctx.save_for_backward(*inputs)
        with _in_kernel(name):
            return function(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with _in_kernel(f"{ctx.name}_backward"), torch.enable_grad():
            return None, None, *torch.autograd.grad(ctx.function(*inputs), inputs, gradient)


@contextmanager
def _in_kernel(name="flash_attention"):
    with gpu.kernel(name), torch.autocast("cpu", enabled=False):
        yield


class TritonKernel:
    """Launched as `kernel[grid](...)`, and computed by TRL's own PyTorch version of it."""

    def __init__(self, tile):
        self.tile = tile

    def __getitem__(self, grid):
        return self

    def __call__(self, *args, enable_fp_fusion=None, **kwargs):
        assert all(tensor.is_cuda for tensor in tensors_in(args)), "Triton was given a CPU tensor"
        with gpu.kernel("triton"):
            return self.tile(*args, **kwargs)
