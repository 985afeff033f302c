"""Running the vision tower and the aligner no more often than their weights change."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from swiftrl.data.media.inputs import Media, MediaTensors
from swiftrl.distributed import collectives, shards
from swiftrl.model.audio_tower import AudioTower
from swiftrl.model.parts import INNER_ALIGNER, Parts, audio_token_id, backbone_end, decoder_of, layers_in

KEYWORD = "swiftrl_items"  # of a model's call: the images, videos and clips, in the order of their placeholders
FEATURES = ("pooler_output", "deepstack_features")  # all that a model reads of its tower's output


@dataclass(frozen=True)
class DummyForward:
    """Under DeepSpeed and FSDP2, ranks run the tower equally often. One with fewer images encodes this instead."""

    item: MediaTensors | None  # an image, if the data has any
    clip: MediaTensors | None  # and audio
    needed: Callable[[bool], bool]  # whether this forward pass must run so, given whether a vision part trains

    @classmethod
    def of(cls, probe: Media, needed: Callable[[bool], bool]) -> "DummyForward":
        items = {item.modality: item for item in probe.items}
        return cls(items.get("image"), items.get("audio"), needed)


class Tower:
    """Hooks that turn a call's items into transformers' `mm_encoder_outputs`.

    They are on the backbone, so they run inside autocast and DDP.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        training: set[str],
        cache: bool,
        dummy: DummyForward | None = None,
        cache_key: int = 0,
    ) -> None:
        """`training` names the parts that train. With `cache`, the frozen parts' outputs are cached on each image.

        Models with the same `cache_key` have the same frozen parts, and so share those outputs.
        """
        self.cache_key = cache_key
        self.backbone = model.base_model
        self.tower = Parts(model).tower
        self.training = training
        self.dummy = dummy
        self.cache = cache and "vit" not in training
        self.trains = bool(training & {"vit", "aligner"})
        self._in_lockstep = False
        self._dummy_features: list[Tensor] = []
        self.audio = AudioTower(model, training, cache_key if cache else None) if audio_token_id(model.config) else None
        self.backbone.register_forward_pre_hook(self._encode, with_kwargs=True)
        if dummy:
            # Under ZeRO-3 the aligner may read weights of the backbone itself, before its own hook gathers them.
            shards.needed_by(model, self.backbone.parameters(recurse=False))
            decoder_of(model).register_forward_pre_hook(self._add_dummy_features, with_kwargs=True)
        elif (
            "llm" not in training
            and (anchor := next((p for p in model.parameters() if p.requires_grad), None)) is not None
        ):
            backbone_end(model).register_forward_hook(partial(_tie_to, anchor))

    def _encode(self, backbone: PreTrainedModel, args: object, kwargs: dict[str, Any]) -> tuple[object, object]:
        items, dummy = kwargs.pop(KEYWORD, None) or [], self.dummy
        clips, items = ([item for item in items if (item.modality == "audio") == side] for side in (True, False))
        if self.audio:
            is_needed = dummy and dummy.clip and dummy.needed(self.audio.trains)
            self.audio.encode(clips, kwargs["input_ids"], dummy.clip if dummy and is_needed else None)
        image = dummy.item if dummy and dummy.item and dummy.needed(self.trains) else None
        self._in_lockstep = image is not None
        if image and not items and "llm" not in self.training and torch.is_grad_enabled():
            self._keep_dummy_features([self._run([image])])  # or this pass would have no backward pass
        outputs = {}
        for modality in dict.fromkeys(item.modality for item in items):
            own = [item for item in items if item.modality == modality]
            if self.cache or len(set(own)) < len(own):
                features = {item: self._features([item]) for item in dict.fromkeys(own)}
                outputs[modality] = _joined([features[item] for item in own])
            else:
                outputs[modality] = _joined([self._features(list(run)) for _, run in groupby(own, _shapes)])
        if image:
            self._keep_dummy_features(collectives.run_dummy_forwards(partial(self._call, [image])))
        return args, kwargs | ({"mm_encoder_outputs": outputs} if outputs else {})

    def _keep_dummy_features(self, outputs: list[ModelOutput]) -> None:
        self._dummy_features += [
            tensor for tensor in tree_leaves([list(o.values()) for o in outputs]) if tensor.requires_grad
        ]

    def _add_dummy_features(self, decoder: nn.Module, args: object, kwargs: dict[str, Any]) -> tuple[object, object]:
        """Add the dummy features to the embeddings with weight 0, so that all ranks' backward passes are alike."""
        unused, self._dummy_features = self._dummy_features, []
        if unused:
            kwargs["inputs_embeds"] = kwargs["inputs_embeds"] + sum(0 * tensor.flatten()[0] for tensor in unused)
        return args, kwargs

    def _features(self, items: list[MediaTensors]) -> ModelOutput:
        cached = items[0].feature_cache.setdefault(self.cache_key, {}) if self.cache else {}
        # Skipping stages would leave this rank out of their gathers.
        if "vit" in self.training or (self.trains and shards.under_zero3(next(self.backbone.parameters()))):
            return self._run(items)
        if "aligner" in self.training:
            with self._caching(cached):
                return self._run(items)
        if "features" not in cached:
            with torch.no_grad():
                cached["features"] = self._run(items)
        return cached["features"]

    def _run(self, items: list[MediaTensors]) -> ModelOutput:
        if self._in_lockstep:
            collectives.announce_forward()
        return self._call(items)

    def _call(self, items: list[MediaTensors]) -> ModelOutput:
        encode = getattr(self.backbone, f"get_{items[0].modality}_features")
        inputs, names = pixel_inputs(items, self.backbone), inspect.signature(encode).parameters
        output = encode(**{name: value for name, value in inputs.items() if name in names}, return_dict=True)
        return type(output)(**{name: value for name in FEATURES if (value := getattr(output, name, None)) is not None})

    @contextmanager
    def _caching(self, cached: dict[int | str, object]) -> Iterator[None]:
        """While the aligner trains, the frozen stages before it run once, and then return their cached outputs."""
        stages, read = self._frozen_stages()

        def forward_once(index: int, forward: Callable[..., object], *args: object, **kwargs: object) -> object:
            if index in cached:
                return copy.copy(cached[index]) if index in read else args[0]
            with torch.no_grad():
                output = forward(*args, **kwargs)
            cached[index] = copy.copy(output) if index in read else None
            return output

        own = [vars(stage).get("forward") for stage in stages]
        for index, stage in enumerate(stages):
            stage.forward = partial(forward_once, index, stage.forward)
        try:
            yield
        finally:
            for stage, forward in zip(stages, own, strict=True):
                del stage.forward
                if forward:
                    stage.forward = forward

    def _frozen_stages(self) -> tuple[list[PreTrainedModel], set[int]]:
        """The modules that run before the aligner, and which of them it reads."""
        if self.tower and self.backbone.config.model_type.startswith("qwen"):
            blocks = list(self.tower.blocks)
            return blocks, {len(blocks) - 1, *getattr(self.tower, "deepstack_visual_indexes", ())}
        apart = self.tower is not None and not any(
            INNER_ALIGNER.search(name) for name, _ in self.tower.named_children()
        )
        return [self.tower] if apart else [], {0}


def pixel_inputs(items: Sequence[MediaTensors], model: PreTrainedModel) -> dict[str, Tensor]:
    """The items' tensors as one batch, padded with zeros as processors pad them."""
    inputs = {}
    for name in dict.fromkeys(name for item in items for name in item.inputs):
        parts = [item.inputs[name] for item in items if name in item.inputs]
        sizes = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
        gaps = [
            [n for want, have in zip(sizes, p.shape[1:], strict=True) for n in (want - have, 0)][::-1] for p in parts
        ]
        batch = torch.cat([pad(part, gap) if any(gap) else part for part, gap in zip(parts, gaps, strict=True)])
        is_pixels = batch.is_floating_point() and batch.ndim > 1
        inputs[name] = batch.to(model.device, model.dtype if is_pixels else None)
    return inputs


def set_tower_checkpointing(tower: PreTrainedModel, wanted: bool) -> None:
    """Give the tower its own checkpointing switch. It is set at each call, since TRL resets the whole model's."""
    layers = layers_in(tower)

    def switch(on: bool, *hook_arguments: object) -> None:
        for layer in layers:
            layer.gradient_checkpointing = on
            layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)

    tower.register_forward_pre_hook(partial(switch, wanted))
    tower.register_forward_hook(partial(switch, False))


def _tie_to(anchor: Tensor, backbone: PreTrainedModel, args: object, output: ModelOutput) -> None:
    """Make the output depend on a trained weight, or text would have no backward pass while the LLM is frozen."""
    if torch.is_grad_enabled():
        output.last_hidden_state = output.last_hidden_state + 0 * anchor.flatten()[0]


def _shapes(item: MediaTensors) -> dict[str, torch.Size]:
    return {name: value.shape[1:] for name, value in item.inputs.items()}


def _joined(outputs: list[ModelOutput]) -> ModelOutput:
    def join(values: list[Any]) -> Any:
        if not isinstance(values[0], Tensor):
            return list(chain(*values))
        alike = len({value.shape[1:] for value in values}) == 1
        return torch.cat(values) if alike else torch.cat([value.flatten(0, -2) for value in values])[None]

    first = outputs[0]
    joined = {"pooler_output": join([output.pooler_output for output in outputs])}
    if "deepstack_features" in first:
        layers = zip(*(output.deepstack_features for output in outputs), strict=True)
        joined["deepstack_features"] = [join(list(layer)) for layer in layers]
    return type(first)(**joined)
