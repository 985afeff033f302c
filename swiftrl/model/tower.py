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
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from swiftrl import ranks
from swiftrl.data.media.inputs import MediaTensors
from swiftrl.model import shards
from swiftrl.model.parts import INNER_ALIGNER, Parts, layers_in

KEYWORD = "swiftrl_items"  # of a model's call: the pictures and clips, in the order of their placeholders
FEATURES = ("pooler_output", "deepstack_features")  # all that a model reads of its tower's output


@dataclass(frozen=True)
class DummyForward:
    """Under DeepSpeed, ranks run the tower equally often. One with fewer items to encode runs it on the filler."""

    filler: MediaTensors
    needed: Callable[[bool], bool]  # in the pass that is starting, given whether any vision part trains


class Tower:
    """Hooks that turn a call's items into transformers' `mm_encoder_outputs`.

    They are on the backbone, so they run inside autocast and DDP.
    """

    def __init__(
        self, model: Any, training: set[str], reuse: bool, dummy: DummyForward | None = None, kin: int = 0
    ) -> None:
        """`training` has the parts that train. With `reuse`, items keep what the others made, for each `kin`."""
        self.kin = kin
        self.backbone, self.tower, self.training, self.dummy = model.base_model, Parts(model).tower, training, dummy
        self.reuse = reuse and "vit" not in training
        self.trains = bool(training & {"vit", "aligner"})
        self._in_step = False
        self._idle: list[Tensor] = []
        self.backbone.register_forward_pre_hook(self._encode, with_kwargs=True)
        if dummy:
            # Under ZeRO-3 the aligner may read weights of the backbone itself, before its own hook gathers them.
            shards.needed_by(model, self.backbone.parameters(recurse=False))
            model.get_decoder().register_forward_pre_hook(self._tie_idle, with_kwargs=True)
        elif (
            "llm" not in training
            and (anchor := next((p for p in model.parameters() if p.requires_grad), None)) is not None
        ):
            self.backbone.register_forward_hook(partial(_tie_to, anchor))

    def _encode(self, backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        items, dummy = kwargs.pop(KEYWORD, None) or [], self.dummy
        self._in_step = dummy is not None and dummy.needed(self.trains)
        if dummy and self._in_step and not items and "llm" not in self.training and torch.is_grad_enabled():
            self._keep_for_tying([self._run([dummy.filler])])  # or this pass would have no backward pass
        outputs = {}
        for modality in dict.fromkeys(item.modality for item in items):
            shown = [item for item in items if item.modality == modality]
            if self.reuse or len(set(shown)) < len(shown):
                features = {item: self._features([item]) for item in dict.fromkeys(shown)}
                outputs[modality] = _joined([features[item] for item in shown])
            else:
                outputs[modality] = _joined([self._features(list(run)) for _, run in groupby(shown, _shapes)])
        if dummy and self._in_step:
            self._keep_for_tying(ranks.run_dummy_forwards(partial(self._call, [dummy.filler])))
        return args, kwargs | ({"mm_encoder_outputs": outputs} if outputs else {})

    def _keep_for_tying(self, outputs: list[Any]) -> None:
        self._idle += [tensor for tensor in tree_leaves([list(o.values()) for o in outputs]) if tensor.requires_grad]

    def _tie_idle(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Idle features join the pass where real ones do, with no weight, so all ranks' backward passes are alike."""
        idle, self._idle = self._idle, []
        if idle:
            kwargs["inputs_embeds"] = kwargs["inputs_embeds"] + sum(0 * tensor.flatten()[0] for tensor in idle)
        return args, kwargs

    def _features(self, items: list[MediaTensors]) -> Any:
        kept = items[0].kept.setdefault(self.kin, {}) if self.reuse else {}
        # Skipping stages would leave this rank out of their gathers.
        if "vit" in self.training or (self.trains and shards.is_sharded(next(self.backbone.parameters()))):
            return self._run(items)
        if "aligner" in self.training:
            with self._remembering(kept):
                return self._run(items)
        if "features" not in kept:
            with torch.no_grad():
                kept["features"] = self._run(items)
        return kept["features"]

    def _run(self, items: list[MediaTensors]) -> Any:
        if self._in_step:
            ranks.announce_forward()
        return self._call(items)

    def _call(self, items: list[MediaTensors]) -> Any:
        encode = getattr(self.backbone, f"get_{items[0].modality}_features")
        inputs, names = pixel_inputs(items, self.backbone), inspect.signature(encode).parameters
        output = encode(**{name: value for name, value in inputs.items() if name in names}, return_dict=True)
        return type(output)(**{name: value for name in FEATURES if (value := getattr(output, name, None)) is not None})

    @contextmanager
    def _remembering(self, kept: dict[Any, Any]) -> Iterator[None]:
        """Under an aligner that trains, the frozen stages answer from `kept`."""
        stages, read = self._frozen_stages()

        def remembered(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if index in kept:
                return copy.copy(kept[index]) if index in read else args[0]
            with torch.no_grad():
                output = forward(*args, **kwargs)
            kept[index] = copy.copy(output) if index in read else None
            return output

        own = [vars(stage).get("forward") for stage in stages]
        for index, stage in enumerate(stages):
            stage.forward = partial(remembered, index, stage.forward)
        try:
            yield
        finally:
            for stage, forward in zip(stages, own, strict=True):
                del stage.forward
                if forward:
                    stage.forward = forward

    def _frozen_stages(self) -> tuple[list[Any], set[int]]:
        """The modules that run before the aligner, and which of them it reads."""
        if self.tower and self.backbone.config.model_type.startswith("qwen"):
            blocks = list(self.tower.blocks)
            return blocks, {len(blocks) - 1, *getattr(self.tower, "deepstack_visual_indexes", ())}
        apart = self.tower is not None and not any(
            INNER_ALIGNER.search(name) for name, _ in self.tower.named_children()
        )
        return [self.tower] * apart, {0}


def pixel_inputs(items: Sequence[MediaTensors], model: Any) -> dict[str, Tensor]:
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


def checkpoint_apart(tower: Any, wanted: bool) -> None:
    """Give the tower its own checkpointing switch. It is set at each call, since TRL resets the whole model's."""
    layers = layers_in(tower)

    def switch(on: bool, *hook_arguments: Any) -> None:
        for layer in layers:
            layer.gradient_checkpointing = on
            layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)

    tower.register_forward_pre_hook(partial(switch, wanted))
    tower.register_forward_hook(partial(switch, False))


def _tie_to(anchor: Tensor, backbone: Any, args: Any, output: Any) -> None:
    """With the language model frozen, a pass of plain text would otherwise have no backward pass."""
    if torch.is_grad_enabled():
        output.last_hidden_state = output.last_hidden_state + 0 * anchor.flatten()[0]


def _shapes(item: MediaTensors) -> dict[str, torch.Size]:
    return {name: value.shape[1:] for name, value in item.inputs.items()}


def _joined(outputs: list[Any]) -> Any:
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
