"""A vision-language model's three parts: the vision tower, the aligner and the language model."""

import re

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

TITLES = {"vit": "vision tower", "aligner": "aligner", "llm": "language model"}
INNER_ALIGNER = re.compile(r"merger|projector|connector|resampler|adapter")  # Qwen's is inside the tower


def placeholder_ids(config: PretrainedConfig) -> list[int]:
    names = ("image_token_id", "video_token_id", "image_token_index", "video_token_index")
    return sorted({token for name in names if isinstance(token := getattr(config, name, None), int)})


def text_part(model: PreTrainedModel) -> PreTrainedModel:
    """Return a multimodal model's language model, or a text model itself."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def layers_in(module: nn.Module) -> list[GradientCheckpointingLayer]:
    return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]


class Parts:
    """Assigns a model's modules and parameters to its parts, by their names in the unwrapped transformers model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        tower = model.get_encoder(modality="image")
        self.tower = None if tower is model or tower is model.base_model else tower
        paths = {module: f"{name}." for name, module in model.named_modules()}
        self._tower = paths.get(self.tower)
        self._language = tuple(paths[module] for module in (model.get_decoder(), model.get_output_embeddings()))

    def of(self, name: str) -> str:
        """The part that a module or parameter belongs to. Other modalities, such as audio, give "other" instead."""
        if self._tower and f"{name}.".startswith(self._tower):
            return "aligner" if INNER_ALIGNER.search(name[len(self._tower) :].partition(".")[0]) else "vit"
        if f"{name}.".startswith((*self._language, "score.")):
            return "llm"
        return "other" if "audio" in name else "aligner"

    def parameters(self, part: str) -> list[nn.Parameter]:
        return [parameter for name, parameter in self.model.named_parameters() if self.of(name) == part]

    def training(self) -> set[str]:
        return {self.of(name) for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def vision_modules(self) -> dict[str, nn.Module]:
        """The outermost modules that are not the language model's."""
        prefix = self.model.base_model_prefix
        children = {f"{prefix}.{name}": child for name, child in self.model.base_model.named_children()}
        return {name: child for name, child in children.items() if self.of(name) != "llm"}
