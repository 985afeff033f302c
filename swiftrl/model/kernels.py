"""Fused kernels in a model's layers. They go in before the parity check, or not at all."""

from transformers import PreTrainedModel
from transformers.integrations.liger import apply_liger_kernel

from swiftrl.options.options import Options

# For from_pretrained. By default transformers downloads kernels at the first `train()` or `eval()` on a GPU. That fails
# without a route to the hub, and otherwise replaces layers after the parity check has passed.
NO_HUB_KERNELS = {"use_kernels": False}


def add_liger_kernels(models: list[PreTrainedModel], options: Options) -> None:
    """Patch each model, so that the reference rounds as the policy does. Liger's loss would replace our LM head."""
    if options.use_liger_kernel:
        for model in models:
            apply_liger_kernel(model, options.liger_kernel_config | {"fused_linear_cross_entropy": False})
