"""The parity check: each packing, fastest first, is compared with the plain model.

A tiny batch goes through the whole model, with any image. `long_probe` then tries long rows on a few layers.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from swiftrl.data.encode import IGNORED
from swiftrl.data.media.inputs import KEYWORD as MEDIA
from swiftrl.data.media.inputs import Prompt
from swiftrl.errors import UserError, first_line
from swiftrl.packing.attention import SegmentAttention, attention_inputs
from swiftrl.packing.hooks import PADDED, ForwardMode, Packer
from swiftrl.packing.layout import Segment
from swiftrl.packing.long_probe import LongProbe
from swiftrl.packing.media import plain_inputs, token_types
from swiftrl.packing.probes import compute_dtype, disagreement, evaluating, probe_tokens

PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
# Rows of (prompt, reply), as spans of one random text: a group of two, and a prompt that shares a stem with theirs.
# The last row is the start of the first, so the plain model, with its vision tower, need not run for it.
ROWS = [((0, 21), (21, 26)), ((0, 18), (26, 30)), ((0, 21), (21, 25))]


def select_mode(
    packer: Packer,
    wanted: ForwardMode,
    temperature: float = 1.0,
    image: Prompt | None = None,
    long_probe: LongProbe | None = None,
) -> tuple[ForwardMode, str | None]:
    """The fastest packing, from `wanted` down, that computes as the plain model does, and why `wanted` failed."""
    model = packer.model
    reason = _obstacle(model, image) if wanted.packed else None
    ladder = [wanted, replace(wanted, varlen=False), replace(wanted, varlen=False, share_prefix=False)]
    ladder = ladder * (wanted.packed and not reason) + [replace(PADDED, features=True)] * wanted.features
    packer.use(PADDED)
    with evaluating(model):
        batch, expected = _plain_scores(model, temperature, image)
    if wanted.packed and not reason:
        long_probe = long_probe or LongProbe(model)
    for packing in dict.fromkeys(ladder):
        try:
            packer.use(packing)
            with evaluating(model):
                problem = disagreement(model, _scores(model, batch), expected) or _attention_problem(model, packing)
            if long_probe and packing.packed and not problem:
                problem = long_probe.problem()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whatever a model or kernel raises here, a safer path exists
            problem = f"it failed with {first_line(error)}"
        if problem is None:
            return packing, reason
        reason = reason or problem
    with evaluating(model):
        packer.use(PADDED)
        if problem := disagreement(model, _scores(model, batch), expected, slack=5):
            raise UserError(
                f"this model does not score the same through the chunked output head: {problem}. "
                "Try --torch_dtype float32; if that stops too, the architecture is not supported."
            )
    return PADDED, reason


def change_problem(
    model: Any, change: Callable[[], ExitStack], undo: ExitStack, long_probe: LongProbe | None
) -> str | None:
    """Make a change that should leave scores and gradients as they are, and see whether it does."""
    ids = probe_tokens(model, 12).view(2, 6)
    labels = ids.index_fill(1, torch.arange(3, device=ids.device), IGNORED)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
    with evaluating(model):
        expected = _scores(model, batch)
    try:
        undo.enter_context(change())
        with evaluating(model):
            problem = disagreement(model, _scores(model, batch), expected)
        return problem or (long_probe.problem() if long_probe else None)
    except Exception as error:  # whatever a model raises here, it ran without the change
        return f"it failed with {first_line(error)}"


def plain_probes(model: Any, image: Prompt | None) -> list[dict[str, Any]]:
    """One short row, as the plain model takes it for scoring and for sampling."""
    row = (image.ids.to(model.device) if image else probe_tokens(model, 4))[None]
    mask = torch.ones_like(row)
    inputs = {"input_ids": row, "attention_mask": mask, "use_cache": False}
    inputs |= plain_inputs(model, [image.media if image else None], mask, features=True)
    return [inputs | {"labels": row, "fused_lm_head": True}, inputs]


def _obstacle(model: Any, image: Prompt | None) -> str | None:
    """What half precision's tolerance could hide."""
    if layers := set(getattr(model.config.get_text_config(), "layer_types", None) or []) - PACKABLE_LAYERS:
        return f"its {' and '.join(sorted(layers))} layers cannot be packed"
    for_positions = {"mm_token_type_ids"} if hasattr(model.base_model, "get_rope_index") else set()
    if image and (read := token_types(model, [image.media]) - for_positions):
        return f"it treats a picture's tokens apart, by {' and '.join(sorted(read))}"
    return None


def _plain_scores(model: Any, temperature: float, image: Prompt | None) -> tuple[dict[str, Any], Tensor]:
    """The padded batch, and its scores from the model's own logits, a row at a time. The group gets the picture."""
    text = probe_tokens(model, 30)
    prompts = [image if image and span == ROWS[0][0] else Prompt(text[slice(*span)]) for span, _ in ROWS]
    ids = text.new_zeros(len(ROWS), max(len(prompt.ids) for prompt in prompts) + 5)
    mask, labels = torch.zeros_like(ids), torch.full_like(ids, IGNORED)
    expected: list[Tensor] = []
    for index, (prompt, (_, reply)) in enumerate(zip(prompts, ROWS, strict=True)):
        answer = text[slice(*reply)]
        row = torch.cat([prompt.ids.to(text.device), answer])
        ids[index, : len(row)], mask[index, : len(row)] = row, 1
        labels[index, len(row) - len(answer) : len(row)] = answer
        if index == len(ROWS) - 1:
            expected.append(expected[0][: len(answer)])
            break
        media = plain_inputs(model, [prompt.media], torch.ones_like(row)[None], features=False)
        try:
            logits = model(input_ids=row[None], use_cache=False, **media).logits[0, -len(answer) - 1 : -1]
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            if not media:
                raise
            raise UserError(
                "this model does not take what its processor makes of a picture. Check --processor_kwargs, and that "
                f"the two belong together.\n  {first_line(error)}"
            ) from None
        expected.append((logits.float() / temperature).log_softmax(dim=-1).gather(1, answer[:, None]))
    shown = {MEDIA: [prompt.media for prompt in prompts]} if image else {}
    return {"input_ids": ids, "attention_mask": mask, "labels": labels, **shown}, torch.cat(expected).flatten()


def _scores(model: Any, batch: dict[str, Any]) -> Tensor:
    return model(**batch, fused_lm_head=True).log_probs[batch["labels"][:, 1:] != IGNORED]


def _attention_problem(model: Any, packing: ForwardMode) -> str | None:
    """What a short batch cannot show: a window that reaches attention only as a mask, and the kernel's gradients."""
    if not packing.packed:
        return None
    calls: list[tuple[torch.Size, torch.Size, int | None]] = []

    def record(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, dropout: float) -> Tensor:
        calls.append((query.shape, key.shape, window))
        return SegmentAttention([Segment(1)], varlen=False)(query, key, value, scale, window, dropout)

    ids = probe_tokens(model, 1)[None]
    model(input_ids=ids, position_ids=torch.zeros_like(ids), use_cache=False, **attention_inputs(record, model.device))
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    slides = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if not calls or (slides and not any(window for _, _, window in calls)):
        return "its attention or its sliding window bypasses transformers' attention interface"
    (_, heads, _, size), (_, key_heads, _, _), _ = calls[0]
    return varlen_problem(heads, key_heads, size, model.device, compute_dtype(model)) if packing.varlen else None


def varlen_problem(heads: int, key_heads: int, size: int, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare the two kernels, forward and backward, on segments long enough to span several tiles."""
    segments = [Segment(150), Segment(140, prompt=0), Segment(3, prompt=0), Segment(5, prompt=1), Segment(20)]
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, count, sum(s.length for s in segments), size) for count in (heads, key_heads, key_heads)]
    query, key, value = (torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes)
    for window in (None, 40):
        results = []
        for varlen in (False, True):
            with torch.enable_grad():
                output = SegmentAttention(segments, varlen)(query, key, value, size**-0.5, window, 0.0)
                results.append([output, *torch.autograd.grad(output.float().square().sum(), (query, key, value))])
        for plain, fast in zip(*results, strict=True):
            if not (fast.float() - plain.float()).norm() <= 0.05 * plain.float().norm():
                return "variable-length attention differs from SDPA"
    return None
