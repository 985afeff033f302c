"""Scoring calls that end in a function of the caller's, in place of the language head.

A reader gets the states that predict the scored tokens, and those tokens, in row order. It runs inside the model's
call, where ZeRO-3 has the head's weights gathered.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from swiftrl.data.encode import IGNORED

KEYWORD = "swiftrl_reader"

Reader = Callable[[Tensor, Tensor], Any]


def allow_readers(model: Any) -> None:
    own = model.forward

    @functools.wraps(own)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if (reader := kwargs.pop(KEYWORD, None)) is None:
            return own(*args, **kwargs)
        labels, packed_targets = kwargs.pop("labels")[:, 1:], kwargs.pop("shift_labels", None)
        del kwargs["fused_lm_head"]
        states = model.base_model(*args, **kwargs | {"use_cache": False}).last_hidden_state
        if packed_targets is None:
            return reader(states[:, :-1][labels != IGNORED], labels[labels != IGNORED])
        return reader(states[0], packed_targets[0])

    model.forward = forward


def reading(reader: Reader) -> dict[str, Any]:
    """The keywords of such a call, beside the ids, the mask and the labels."""
    return {"fused_lm_head": True, KEYWORD: reader}


def reading_scores(model: Any) -> dict[str, Any]:
    return reading(lambda states, targets: model.score(states)[:, 0].float())


def in_rows(values: Tensor, scored: Tensor) -> Tensor:
    """A reader's values at their places in the padded batch."""
    return torch.zeros_like(scored, dtype=values.dtype).masked_scatter(scored.bool(), values)
