"""The built-in sampler's parity check: a few decoded tokens against the plain model."""

from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from swiftrl.data.media.inputs import Prompt
from swiftrl.errors import first_line
from swiftrl.packing.media import padded_inputs
from swiftrl.packing.probes import (
    NOISE_FACTOR,
    TOLERANCE,
    evaluating,
    probe_length,
    probe_tokens,
    rounding_dtype,
    rounding_noise,
    rounds_by_batch,
)
from swiftrl.rollout.cuda_graph import raising_on_sync

if TYPE_CHECKING:
    from swiftrl.rollout.sampler import Sampler

PROBE_TOKENS = 128
OWNERS = [0, 0, 1]  # each row's prompt
LOOSE_FACTOR = 5  # multiplies the tolerance when there is no other decoder to fall back on


def decoding_problem(sampler: "Sampler", image: Prompt | None, strict: bool) -> str | None:
    """Return how decoding differs from the plain model, or None. Unequal prompts expose padding and window faults."""
    model = sampler.model
    text = probe_tokens(model, probe_length(model, PROBE_TOKENS))
    first = Prompt(image.ids.to(text.device), image.media) if image else Prompt(text[:5])
    prompts, completions = [first, Prompt(text[14:])], text[8:14].view(3, 2)

    def plain_logits(owner: int, completion: Tensor) -> Tensor:
        row = torch.cat([prompts[owner].ids, completion])[None]
        media = prompts[owner].media
        inputs = padded_inputs(model, [media], torch.ones_like(row), sampler.features) if media else {}
        return model(input_ids=row, use_cache=False, logits_to_keep=3, **inputs).logits[0, -3:]

    limit = TOLERANCE[rounding_dtype(model)] * (1 if strict else LOOSE_FACTOR)
    with evaluating(model):
        expected = torch.stack(list(map(plain_logits, OWNERS, completions)))
        if strict and limit > TOLERANCE[torch.float32] and not rounds_by_batch(model):
            with rounding_noise(model):
                noise = _gap(torch.stack(list(map(plain_logits, OWNERS, completions))), expected)
            limit = min(limit, NOISE_FACTOR * noise)
    try:
        with sampler.decoding_weights(len(OWNERS)):
            decoder, on_host = sampler.new_decoder(), [Prompt(each.ids.cpu(), each.media) for each in prompts]
            logits = [decoder.start(on_host, OWNERS, [None] * len(OWNERS))]
            with raising_on_sync() if sampler.cuda_graphs else nullcontext():
                logits += map(decoder.step, completions.T)
    except Exception as error:  # the caller falls back or reports it, whatever a model or kernel raises
        return f"it failed with {first_line(error)}"
    gap = _gap(torch.stack(logits, dim=1), expected)
    return None if gap <= limit else f"its log-probabilities are off by {gap:.2g}"


def _gap(logits: Tensor, expected: Tensor) -> float:
    """The mean log-prob error. The prefill's logits come first, and must not dilute an error in the decoding steps."""
    gaps = (logits.float().log_softmax(-1) - expected.float().log_softmax(-1)).abs()
    return gaps.mean().maximum(gaps[:, 1:].mean()).item()
