"""A multimodal model's parts: the language model, and a tower and an aligner for images and for audio."""

import re
from collections.abc import Callable

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

TITLES = {"vit": "vision tower", "aligner": "aligner", "llm": "language model"}
AUDIO_PARTS = {"audio_vit": "audio tower", "audio_aligner": "audio aligner"}  # the same flags freeze these
AUDIO_ALIGNER = re.compile(r"embed_audio|audio_tower\.proj\d?\b")  # Gemma's, and that of Qwen's Omni models
INNER_ALIGNER = re.compile(r"merger|projector|connector|resampler|adapter")  # Qwen's is inside the tower


def placeholder_ids(config: PretrainedConfig) -> list[int]:
    names = ("image_token_id", "video_token_id", "image_token_index", "video_token_index")
    tokens = [*(getattr(config, name, None) for name in names), audio_token_id(config)]
    return sorted({token for token in tokens if isinstance(token, int)})


def audio_token_id(config: PretrainedConfig) -> int | None:
    return getattr(config, "audio_token_id", None) if getattr(config, "audio_config", None) else None


def text_part(model: PreTrainedModel) -> PreTrainedModel:
    """Return a multimodal model's language model, or a text model itself."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """The language model without its LM head. Llama 4's `get_decoder` includes the head."""
    decoder = model.get_decoder()
    return decoder.model if hasattr(decoder, "lm_head") else decoder


def backbone_end(model: PreTrainedModel) -> PreTrainedModel:
    """The module whose output has the last hidden states."""
    return decoder_of(model) if model.base_model is model else model.base_model


def run_backbone(model: PreTrainedModel, model_forward: Callable[..., object], **inputs: object) -> ModelOutput:
    """Run a causal language model up to its LM head. `model_forward` is the model's own `forward`."""
    if model.base_model is not model:
        return model.base_model(**inputs)
    # Llama 4 has no module for all that precedes the LM head, so the head runs too, on one token.
    outputs: list[ModelOutput] = []
    with backbone_end(model).register_forward_hook(lambda module, args, output: outputs.append(output)):
        model_forward(**inputs, logits_to_keep=1)
    return outputs[0]


def layers_in(module: nn.Module) -> list[GradientCheckpointingLayer]:
    return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]


def is_linear(layer: object) -> bool:
    """Whether all-linear covers this layer, by ms-swift's rule. It skips routers that subclass Linear."""
    name = type(layer).__name__
    return name == "Conv1D" or (isinstance(layer, nn.Linear) and "linear" in name.lower())


def has_dense_mlp(layer: nn.Module) -> bool:
    names = dict(getattr(layer, "mlp", layer).named_children()).keys()
    return "down_proj" in names and bool({"gate_proj", "up_proj", "gate_up_proj"} & names)


class Parts:
    """Assigns a model's modules and parameters to its parts, by their names in the unwrapped transformers model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        tower = model.get_encoder(modality="image")
        has_own = hasattr(model.config, "vision_config") and tower is not model and tower is not model.base_model
        self.tower = tower if has_own else None
        paths = {module: f"{name}." for name, module in model.named_modules()}
        self._tower = paths.get(self.tower)
        self._language = tuple(paths[module] for module in (decoder_of(model), model.get_output_embeddings()))

    def of(self, name: str) -> str:
        """The part that a module or parameter belongs to: a key of TITLES or of AUDIO_PARTS."""
        if self._tower and f"{name}.".startswith(self._tower):
            return "aligner" if INNER_ALIGNER.search(name[len(self._tower) :].partition(".")[0]) else "vit"
        if f"{name}.".startswith((*self._language, "score.")):
            return "llm"
        if "audio" in name:
            return "audio_aligner" if AUDIO_ALIGNER.search(name) else "audio_vit"
        return "aligner" if hasattr(self.model.config, "vision_config") else "audio_aligner"

    def parameters(self, part: str) -> list[nn.Parameter]:
        return [parameter for name, parameter in self.model.named_parameters() if self.of(name) == part]

    def training(self) -> set[str]:
        return {self.of(name) for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def vision_modules(self) -> dict[str, nn.Module]:
        """The outermost modules that are not the language model's."""
        backbone = self.model.base_model
        prefix = "" if backbone is self.model else f"{self.model.base_model_prefix}."
        children = {prefix + name: child for name, child in backbone.named_children()}
        language = [name for name in children if any(path.startswith(f"{name}.") for path in self._language)]
        return {name: child for name, child in children.items() if name not in language and self.of(name) != "llm"}
