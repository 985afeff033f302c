"""What is special to a model family. Everything else is read from the model's config and modules.

docs/extending.md says how to add one.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

# The entries of a config's `layer_types` that can run on a packed row.
ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
RECURRENT_LAYERS = {"linear_attention", "conv"}
FEED_FORWARD_LAYERS = {"mlp", "moe"}

# The language models that are tested under DeepSpeed's AutoTP and AutoEP, by `model_type`.
TENSOR_PARALLEL = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "qwen2_5_vl_text", "qwen3_vl_text")
EXPERT_PARALLEL = ("qwen3_moe", "qwen3_5_moe_text", "deepseek_v3")
WITHOUT_SPLIT_ROUTER_LOGITS = ("deepseek_v3",)  # AutoEP does not pass them on to transformers

RecurrentKind = Literal["gated delta net", "Mamba-2", "short convolution"]
# The classes that packing/recurrent_layers.py has an adapter for.
RECURRENT_CLASSES: dict[str, RecurrentKind] = {
    "Qwen3_5GatedDeltaNet": "gated delta net",
    "Qwen3_5MoeGatedDeltaNet": "gated delta net",
    "Qwen3NextGatedDeltaNet": "gated delta net",
    "Qwen4TextGatedDeltaNet": "gated delta net",
    "NemotronHMamba2Mixer": "Mamba-2",
    "GraniteMoeHybridMambaLayer": "Mamba-2",
    "Lfm2ShortConv": "short convolution",
}


@dataclass(frozen=True)
class GpuKernels:
    """A package whose kernels transformers uses on a GPU if it is installed."""

    package: str
    module: str
    install: str


def gpu_kernels(module: nn.Module) -> GpuKernels | None:
    if type(module).__name__.endswith("GatedDeltaNet"):
        return GpuKernels("flash-linear-attention", "fla", "pip install '.[hybrid]'")
    if is_mamba(module):
        return GpuKernels("mamba-ssm", "mamba_ssm", "pip install --no-build-isolation mamba-ssm")
    return None


@dataclass(frozen=True)
class ImageAttention:
    """The layers in which the tokens of one image attend to each other in both directions."""

    in_full_layers: bool = False
    in_sliding_layers: bool = False
    beyond_window: bool = False  # whether that holds for two tokens that are more than a sliding window apart


CAUSAL = ImageAttention()
IMAGE_ATTENTION = {
    "gemma3": ImageAttention(in_full_layers=True, in_sliding_layers=True),
    "gemma4": ImageAttention(in_sliding_layers=True),
    "gemma4_unified": ImageAttention(in_full_layers=True, in_sliding_layers=True, beyond_window=True),
}


def image_attention(config: PretrainedConfig) -> ImageAttention | None:
    """None for a family that is not in the table."""
    is_gemma4 = config.model_type in ("gemma4", "gemma4_unified")
    if is_gemma4 and config.get_text_config().use_bidirectional_attention != "vision":  # E2B and E4B
        return CAUSAL
    return IMAGE_ATTENTION.get(config.model_type)


def recurrent_kind(module: nn.Module) -> RecurrentKind | None:
    return RECURRENT_CLASSES.get(type(module).__name__)


def packing_obstacle(decoder: nn.Module, config: PretrainedConfig) -> str | None:
    """Why this language model's layers cannot run on a packed row, if they cannot."""
    types = getattr(config, "layer_types", None) or []
    if unknown := set(types) - ATTENTION_LAYERS - RECURRENT_LAYERS - FEED_FORWARD_LAYERS:
        return f"its {' and '.join(sorted(unknown))} layers cannot be packed"
    for module in decoder.modules():
        if any(isinstance(child, nn.Conv1d) for child in module.children()) and not recurrent_kind(module):
            return f"its {type(module).__name__} layers cannot be packed"
    recurrent = [name for name in types if name in RECURRENT_LAYERS]
    if len(recurrent) > sum(recurrent_kind(module) is not None for module in decoder.modules()):
        return f"its {recurrent[0]} layers cannot be packed"
    return None


def needs_eager_attention(config: PretrainedConfig) -> bool:
    """SDPA has neither soft caps (Gemma 2) nor attention sinks (gpt-oss)."""
    return bool(getattr(config, "attn_logit_softcapping", None)) or config.model_type == "gpt_oss"


def attention_chunk(attention: nn.Module) -> int | None:
    """In Llama 4's chunked layers, a token attends only to those in its own chunk of this many positions."""
    config, index = getattr(attention, "config", None), getattr(attention, "layer_idx", None)
    size = getattr(config, "attention_chunk_size", None)
    return size if config and size and config.layer_types[index] == "chunked_attention" else None


@dataclass(frozen=True)
class QueryTemperature:
    """Llama 4's layers without RoPE scale each query by a factor that grows with its position, in steps."""

    step: int
    strength: float

    @classmethod
    def of(cls, attention: Any) -> "QueryTemperature | None":
        if getattr(attention, "attn_temperature_tuning", False) and not attention.use_rope:
            return cls(attention.floor_scale, attention.attn_scale)
        return None

    def corrected(self, query: Tensor, positions: Tensor) -> Tensor:
        """The layer takes a token's index in the row for its position. Rescale to the true [rows, tokens] positions."""
        indices = torch.arange(query.size(2), device=query.device)
        ratio = self._factor(positions) / self._factor(indices)
        return (query * ratio[:, None, :, None]).to(query.dtype)

    def _factor(self, positions: Tensor) -> Tensor:
        return 1 + self.strength * torch.log1p(((positions + 1) // self.step).float())


def vllm_overrides(config: PretrainedConfig) -> dict[str, object]:
    """For vLLM's generation config. Unless it is told, it leaves out Llama 4's temperature in contexts up to 32K."""
    tuning = getattr(config.get_text_config(), "attn_temperature_tuning", None)
    return {} if tuning is None else {"attn_temperature_tuning": tuning}


def is_mamba(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("conv1d", "A_log", "D", "out_proj"))


def bypassed_by_fused_kernels(model: nn.Module) -> set[nn.Module]:
    """Mamba's fused kernels read these layers' weights without calling them, so an adapter would be left out."""
    mixers = filter(is_mamba, model.modules())
    return {layer for mixer in mixers for name, layer in mixer.named_children() if name != "in_proj"}


def grouped_linear_layers(model: nn.Module) -> set[nn.Module]:
    """DeepSeek-V4's subclass of Linear has one matrix for each group of its inputs."""
    return {module for module in model.modules() if type(module).__name__.endswith("GroupedLinear")}


def is_mxfp4(config: PretrainedConfig) -> bool:
    """gpt-oss stores its experts in this 4-bit format. Its kernels have no backward pass, so they are dequantised."""
    return dict(getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4"


def has_indexer(model: nn.Module) -> bool:
    """The indexer of sparse attention only selects keys, so the loss gives its weights no gradient."""
    return any(name.endswith(".indexer") for name, _ in model.named_modules())


def rope_follows_length(model: nn.Module) -> bool:
    """Dynamic NTK scaling and LongRoPE choose their frequencies from the last position in each forward pass."""
    kinds = [str(getattr(module, "rope_type", "")) for module in model.modules()]
    return any("dynamic" in kind or "longrope" in kind for kind in kinds)


def is_thinker(config: PretrainedConfig) -> bool:
    """Whether it is the part of one of Qwen's Omni models that writes text."""
    return config.model_type.endswith("_thinker")
