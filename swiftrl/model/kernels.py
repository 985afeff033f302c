"""Fused kernels in a model's layers. They go in before the parity check, or not at all."""

from importlib.util import find_spec

import torch
from transformers import PreTrainedModel
from transformers.integrations.liger import apply_liger_kernel

from swiftrl.console import notice
from swiftrl.model.families import gpu_kernels
from swiftrl.options.options import Options

# For from_pretrained. By default transformers downloads kernels at the first `train()` or `eval()` on a GPU. That fails
# without a route to the hub, and otherwise replaces layers after the parity check has passed.
NO_HUB_KERNELS = {"use_kernels": False}


def notice_missing_kernels(models: list[PreTrainedModel], device: torch.device) -> None:
    """transformers warns of this too, but at a verbosity that is turned off."""
    modules = [module for model in models for module in model.modules()] if device.type == "cuda" else []
    for kernels in dict.fromkeys(filter(None, map(gpu_kernels, modules))):
        if not find_spec(kernels.module):
            notice(
                f"{kernels.package} is not installed, so the recurrent layers run as plain PyTorch in float32. "
                f"That is right, but much slower, and it needs more memory. Run: {kernels.install}"
            )


def add_liger_kernels(models: list[PreTrainedModel], options: Options) -> None:
    """Patch each model, so that the reference rounds as the policy does. Liger's loss would replace our LM head."""
    if options.use_liger_kernel:
        for model in models:
            apply_liger_kernel(model, options.liger_kernel_config | {"fused_linear_cross_entropy": False})
