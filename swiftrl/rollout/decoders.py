"""What the built-in sampler asks of a decoder, and the one that works for any architecture."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from swiftrl.data.media.inputs import Prompt
from swiftrl.packing.media import padded_inputs, positions


class Decoder(Protocol):
    """Runs a model token by token, with one row for each completion. Prompts are on the host."""

    can_add_rows: bool  # whether `start` may be called again

    def start(
        self, prompts: Sequence[Prompt], owners: list[int], episodes: list[int | None], more_follow: bool = False
    ) -> Tensor:
        """Add one row for each entry of `owners`, which are indices of prompts, and return their first logits.

        `episodes` says for each row which multi-turn episode it is a turn of. With `more_follow`, the next call adds
        further rows for the last prompt.
        """

    def step(self, tokens: Tensor) -> Tensor:
        """Append a token to each row, and return the next logits."""

    def keep(self, rows: list[int]) -> None:
        """Keep only these rows, in this order."""

    def pause(self, row: int, episode: int, tokens: Prompt) -> None:
        """Save the KV cache of a row, which holds `tokens`, for the next turn of its episode."""

    def release(self, episode: int) -> None:
        """Free what `pause` saved."""


def left_padded(rows: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_side="left")


def next_position(model: PreTrainedModel, prompt: Prompt) -> int:
    """The position id of the token after a prompt. On text, all M-RoPE axes have the same one."""
    return int(positions(model, [prompt.media], torch.tensor([[len(prompt.ids)]])).flatten()[0])


class CacheDecoder:
    """Decodes with the model's own KV cache, copied for each row. Each turn of an episode is prefilled in full."""

    can_add_rows = False

    def __init__(self, model: PreTrainedModel, call: Callable[..., Any], features: bool) -> None:
        self.model, self.call, self.features = model, call, features
        self.cache: dict[str, Any] = {}

    def start(
        self, prompts: Sequence[Prompt], owners: list[int], episodes: list[int | None], more_follow: bool = False
    ) -> Tensor:
        device = self.model.device
        self.mask = left_padded([torch.ones_like(prompt.ids) for prompt in prompts]).to(device)
        self.positions = torch.tensor([next_position(self.model, prompt) for prompt in prompts], device=device)
        inputs = padded_inputs(self.model, [prompt.media for prompt in prompts], self.mask, self.features)
        logits = self._run(left_padded([prompt.ids for prompt in prompts]).to(device), **inputs)
        self.keep(owners)
        return logits[owners]

    def step(self, tokens: Tensor) -> Tensor:
        self.mask, self.positions = pad(self.mask, (0, 1), value=1), self.positions + 1
        return self._run(tokens[:, None], position_ids=self.positions[:, None] - 1)

    def keep(self, rows: list[int]) -> None:
        if not rows:
            return
        index = torch.tensor(rows).to(self.mask.device, non_blocking=True)
        self.mask, self.positions = self.mask[index], self.positions[index]
        for cache in self.cache.values():
            cache.reorder_cache(index)  # linear-attention layers have no batch_select_indices

    def pause(self, row: int, episode: int, tokens: Prompt) -> None:
        """transformers' caches cannot hand over a single row."""

    def release(self, episode: int) -> None:
        """Nothing was saved."""

    def _run(self, ids: Tensor, **inputs: Any) -> Tensor:
        output = self.call(
            input_ids=ids, attention_mask=self.mask, use_cache=True, logits_to_keep=1, **inputs, **self.cache
        )
        # The cache's name depends on the model and on the release of transformers.
        name = next(name for name in ("cache", "past_key_values", "cache_params") if name in output.keys())  # noqa: SIM118
        self.cache = {name: output[name]}
        return output.logits[:, -1]
