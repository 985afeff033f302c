"""Hooks that pack a scoring call on its way into the model, and unpack the scores on their way out.

TRL's trainers score through `model(..., labels=..., fused_lm_head=True)` and read per-token fields of shape
[batch, width - 1]. They never see the packed row, so their losses stay as they are.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import FusedCausalLMOutput

from swiftrl.data.media.inputs import KEYWORD as MEDIA
from swiftrl.model.parts import text_part
from swiftrl.model.tower import KEYWORD as ITEMS
from swiftrl.packing.attention import KEYWORD, NAME, SegmentAttention, attention_inputs
from swiftrl.packing.layout import PackedRow, pack
from swiftrl.packing.media import items_of, padded_inputs, positions
from swiftrl.packing.reader import allow_readers


@dataclass(frozen=True, order=True)
class ForwardMode:
    """The lesser of two is the more cautious."""

    packed: bool
    share_prefix: bool = False
    varlen: bool = False
    features: bool = False  # the Tower encodes media, each item once; otherwise the model does, for every row

    def __str__(self) -> str:
        if not self.packed:
            return "padded batches" + ", each picture encoded once" * self.features
        sharing = "each prompt once" if self.share_prefix else "prompts not shared"
        return f"no padding, {sharing}, {'variable-length attention' if self.varlen else 'SDPA'}"


PADDED = ForwardMode(packed=False)


class RowAttention(SegmentAttention):
    """It carries its row through the call, so that the hooks keep no state."""

    def __init__(self, row: PackedRow, varlen: bool) -> None:
        super().__init__(row.segments, varlen, row.predictors.unique())
        self.row = row


class Packer:
    """The hooks on one causal language model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.packing = PADDED
        # A vision tower keeps its own attention.
        self._text = text_part(model)
        self._own_attention = self._text.config._attn_implementation
        allow_readers(model)
        model.register_forward_pre_hook(self._pack, with_kwargs=True)
        model.base_model.register_forward_hook(_keep_predictors, with_kwargs=True)
        model.register_forward_hook(_unpack, with_kwargs=True)

    def use(self, packing: ForwardMode) -> None:
        self.packing = packing
        self._text.set_attn_implementation(NAME if packing.packed else self._own_attention)

    def _pack(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shown, scoring = kwargs.pop(MEDIA, ()), kwargs.get("fused_lm_head")
        if not scoring and not shown:
            return args, kwargs
        ids, mask = kwargs["input_ids"], kwargs["attention_mask"]
        if not scoring or not self.packing.packed:
            # TRL passes no positions, which shifts left-padded rows in models with absolute ones.
            return args, kwargs | padded_inputs(model, shown, mask, self.packing.features)
        row = pack(ids, mask, kwargs["labels"], self.packing.share_prefix, shown)
        packed: dict[str, Any] = {
            "input_ids": row.input_ids,
            "position_ids": row.position_ids,
            "shift_labels": row.targets,
        }
        if any(shown):
            places = torch.arange(ids.size(1), device=ids.device).expand_as(ids)
            packed["position_ids"] = positions(model, shown, places)[..., row.origins[None], row.position_ids]
            packed[ITEMS] = items_of([shown[leader] for leader in row.leaders])
        return args, kwargs | packed | attention_inputs(RowAttention(row, self.packing.varlen), ids.device)


def _keep_predictors(backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """The head sees scored tokens only. A shared prompt's last state is picked once for each reply."""
    if isinstance(attention := kwargs.get(KEYWORD), RowAttention):
        output.last_hidden_state = output.last_hidden_state.index_select(1, attention.row.predictors)


def _unpack(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    if isinstance(attention := kwargs.get(KEYWORD), RowAttention) and isinstance(output, FusedCausalLMOutput):
        scored = attention.row.scored
        for name, values in list(output.items()):
            if isinstance(values, Tensor) and values.ndim == 2:
                output[name] = values.new_zeros(scored.shape).masked_scatter(scored, values)
