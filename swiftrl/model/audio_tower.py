"""Running the audio tower once for each clip, and putting its features in place of the clip's placeholders."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from swiftrl.data.media.inputs import MediaTensors
from swiftrl.distributed import collectives
from swiftrl.model.parts import AUDIO_PARTS, audio_token_id, decoder_of


class _Embedded(Exception):
    def __init__(self, embeddings: Tensor) -> None:
        self.embeddings = embeddings


class AudioTower:
    """transformers takes features that were computed before for images, but not for audio. So a hook places them."""

    def __init__(self, model: PreTrainedModel, training: set[str], cache_key: int | None) -> None:
        """With a `cache_key`, a frozen tower's features are cached on each clip."""
        self.backbone, self.decoder, self.token = model.base_model, decoder_of(model), audio_token_id(model.config) or 0
        self.trains = bool(training & set(AUDIO_PARTS))
        self.trains_alone = self.trains and "llm" not in training
        self.cache_key = None if self.trains else cache_key
        self._waiting: tuple[Tensor, list[Tensor], list[Tensor]] | None = None
        self.decoder.register_forward_pre_hook(self._place, with_kwargs=True)

    def encode(self, clips: list[MediaTensors], ids: Tensor, dummy: MediaTensors | None) -> None:
        """With a `dummy`, all ranks run the tower equally often, and one with fewer clips encodes that."""
        if dummy and not clips and self.trains_alone and torch.is_grad_enabled():
            spare = [self._features(dummy, announce=True)]  # or this pass would have no backward pass
        else:
            spare = []
        features = {clip: self._features(clip, announce=bool(dummy)) for clip in dict.fromkeys(clips)}
        unused = spare + (collectives.run_dummy_forwards(partial(self._run, dummy)) if dummy else [])
        self._waiting = ids, [features[clip] for clip in clips], [each for each in unused if each.requires_grad]

    def _features(self, clip: MediaTensors, announce: bool) -> Any:
        cached = {} if self.cache_key is None else clip.feature_cache.setdefault(self.cache_key, {})
        if "features" not in cached:
            if announce:
                collectives.announce_forward()
            cached["features"] = self._run(clip)
        return cached["features"]

    def _run(self, clip: MediaTensors) -> Tensor:
        """Run the model's own code on the clip's placeholders alone, and stop it where the language model begins."""

        def stop(decoder: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
            raise _Embedded(kwargs["inputs_embeds"])

        device, dtype = self.backbone.device, self.backbone.dtype
        inputs = {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in clip.inputs.items()}
        ids = torch.full((1, clip.placeholders), self.token, device=device)
        try:
            with (
                self.decoder.register_forward_pre_hook(stop, with_kwargs=True, prepend=True),
                torch.set_grad_enabled(self.trains and torch.is_grad_enabled()),
            ):
                self.backbone.forward(input_ids=ids, position_ids=torch.zeros_like(ids), use_cache=False, **inputs)
        except _Embedded as stopped:
            return stopped.embeddings[0]
        raise RuntimeError("the model did not call its language model")

    def _place(self, decoder: nn.Module, args: object, kwargs: dict[str, Any]) -> tuple[object, object] | None:
        if not self._waiting:
            return None
        (ids, features, unused), self._waiting = self._waiting, None
        embeddings = kwargs["inputs_embeds"]
        if features:
            embeddings = embeddings.masked_scatter(ids.eq(self.token)[..., None], torch.cat(features).to(embeddings))
        # The dummy's features count with weight 0, so that all ranks' backward passes are alike.
        return args, kwargs | {"inputs_embeds": sum((0 * each.flatten()[0] for each in unused), embeddings)}
