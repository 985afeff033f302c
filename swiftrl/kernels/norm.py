"""RMSNorm in one kernel forward and one backward on a GPU, where transformers' code launches about twenty."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from swiftrl.kernels.code import is_written_like

LARGE = 2**15  # elements; on fewer, the Python of `_CpuNorm` costs more than it saves


def is_llamas(module: nn.Module) -> bool:
    return is_written_like(module, LlamaRMSNorm)


def is_gemmas(module: nn.Module) -> bool:
    """Its weight is the scale minus one. Qwen3.5's is the same."""
    return is_written_like(module, Gemma3RMSNorm, "_norm")


def llama_forward(norm: LlamaRMSNorm, x: Tensor) -> Tensor:
    if x.dtype != norm.weight.dtype:
        return type(norm).forward(norm, x)
    return _rms_norm(x, norm.weight, norm.variance_epsilon)


def gemma_forward(norm: Gemma3RMSNorm, x: Tensor) -> Tensor:
    """In float32, where adding one does not round the weight."""
    return _rms_norm(x.float(), 1.0 + norm.weight.float(), norm.eps).to(x.dtype)


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32 and not weight.requires_grad and x.numel() >= LARGE:
        return _CpuNorm.apply(x, weight, epsilon)
    with torch.autocast(x.device.type, enabled=False):  # CUDA's autocast would run it in float32
        return rms_norm(x, x.shape[-1:], weight, epsilon)


class _CpuNorm(torch.autograd.Function):
    """For a frozen weight. torch has no fused RMSNorm on a CPU, and this makes half as many passes over memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.size(-1)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, weight, scale = ctx.saved_tensors
        gradient = gradient * weight
        along_x = (gradient * x).mean(dim=-1, keepdim=True).mul_(scale.square())
        return gradient.addcmul_(x, along_x, value=-1).mul_(scale), None, None
