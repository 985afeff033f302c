"""The parity check: each forward mode, fastest first, is compared with the plain model.

A tiny batch goes through the whole model, with an image if the data has any. `long_probe` then tries long rows on a
few layers.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from swiftrl.data.media.inputs import Prompt
from swiftrl.distributed.mesh import Mesh
from swiftrl.errors import UserError, first_line
from swiftrl.model.families import image_attention, packing_obstacle, rope_follows_length
from swiftrl.model.head import LogProbHead
from swiftrl.model.parts import text_part
from swiftrl.packing.attention import SegmentAttention
from swiftrl.packing.attention_interface import AttentionSettings, mixing_inputs
from swiftrl.packing.batch import pack
from swiftrl.packing.forward import cached_prefix, forward, use_mode
from swiftrl.packing.long_probe import LongProbe
from swiftrl.packing.media import media_inputs, token_types
from swiftrl.packing.mode import PADDED, ForwardMode
from swiftrl.packing.probes import compute_dtype, disagreement, evaluating, probe_tokens
from swiftrl.packing.recurrence import SegmentRecurrence
from swiftrl.packing.recurrence_check import recurrence_problem
from swiftrl.packing.sequence import TokenSequence
from swiftrl.packing.shared_prefix import SharedPrefix
from swiftrl.packing.tree import Segment


def select_mode(
    model: PreTrainedModel,
    wanted: ForwardMode,
    temperature: float = 1.0,
    image: Prompt | None = None,
    long_probe: LongProbe | None = None,
) -> tuple[ForwardMode, str | None]:
    """The fastest mode, from `wanted` down, that computes as the plain model does; and why `wanted` failed."""
    reason = _obstacle(model, image) if wanted.packed else None
    use_mode(model, PADDED)
    with evaluating(model):
        sequences, expected = _plain_log_probs(model, temperature, image)
    candidates = []
    if wanted.packed and not reason:
        long_probe = long_probe or LongProbe(model)
        candidates += [wanted, replace(wanted, varlen=False), replace(wanted, varlen=False, share_prefix=False)]
    if wanted.features:
        candidates.append(replace(PADDED, features=True))
    for mode in dict.fromkeys(candidates):
        try:
            use_mode(model, mode)
            with evaluating(model):
                log_probs = _log_probs(model, sequences, mode, temperature)
                problem = disagreement(model, log_probs, expected) or _attention_problem(model, mode)
                if long_probe and mode.packed and not problem:
                    problem = recurrence_problem(model, mode, long_probe.gradients)
            if long_probe and mode.packed and not problem:
                problem = long_probe.problem(mode)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whatever a model or kernel raises here, a safer mode exists
            problem = f"it failed with {first_line(error)}"
        if problem is None:
            return mode, reason
        reason = reason or problem
    use_mode(model, PADDED)
    with evaluating(model):
        if problem := disagreement(model, _log_probs(model, sequences, PADDED, temperature), expected, slack=5):
            raise UserError(
                f"this model does not score the same through the chunked output head: {problem}. "
                "Try --torch_dtype float32; if that stops too, the architecture is not supported."
            )
    return PADDED, reason


def change_problem(
    model: PreTrainedModel,
    mode: ForwardMode,
    change: Callable[[], ExitStack],
    undo: ExitStack,
    long_probe: LongProbe | None,
) -> str | None:
    """Make a change that should leave log-probs and gradients as they are. If it does not, say what differs."""
    rows = probe_tokens(model, 12).view(2, 6).tolist()
    sequences = [TokenSequence.from_completion(row[:3], row[3:]) for row in rows]
    with evaluating(model):
        expected = _log_probs(model, sequences, mode)
    try:
        undo.enter_context(change())
        with evaluating(model):
            problem = disagreement(model, _log_probs(model, sequences, mode), expected)
        return problem or (long_probe.problem(mode) if long_probe else None)
    except Exception as error:  # whatever a model raises here, it ran without the change
        return f"it failed with {first_line(error)}"


def shared_prefix_problem(model: PreTrainedModel, mode: ForwardMode) -> str | None:
    """Run a prompt and its completions in two forward passes, and say how that differs from one."""
    if rope_follows_length(model):
        return "its rotary embedding depends on the length of the row"
    ids = probe_tokens(model, 12).tolist()
    sequences = [TokenSequence.from_completion(ids[:6], completion) for completion in (ids[6:9], ids[9:])]
    prefix = SharedPrefix(sequences)
    batch = replace(pack(sequences, mode, model, prefix.length), prefix=prefix)
    with evaluating(model):
        expected = _log_probs(model, sequences, mode)
        try:
            outputs = forward(model, batch, LogProbHead(), cache=cached_prefix(model, batch, mode, model))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whatever a model raises here, each micro-batch can compute its own prefix
            return f"it failed with {first_line(error)}"
    return disagreement(model, outputs.values["log_probs"], expected)


def row_shard_problem(model: PreTrainedModel, mode: ForwardMode, image: Prompt | None) -> str | None:
    """Run a row on all of the mode's ranks, and say how that differs from the whole row on one."""
    ids = probe_tokens(model, 61).tolist()
    prompt, media = (image.ids.tolist(), image.media) if image else (ids[:21], None)
    sequences = [TokenSequence.from_completion(prompt, ids[start : start + 20], media) for start in (21, 41)]
    with evaluating(model):
        expected = _log_probs(model, sequences, replace(mode, ranks=Mesh()))
        try:
            return disagreement(model, _log_probs(model, sequences, mode), expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a layer has an input for each token that was not split
            return f"it failed with {first_line(error)}"


def _obstacle(model: PreTrainedModel, image: Prompt | None) -> str | None:
    """A reason not to pack that is known without a comparison, whose tolerance in half precision could hide it."""
    if reason := packing_obstacle(text_part(model), model.config.get_text_config()):
        return reason
    for_positions = {"mm_token_type_ids"} if hasattr(model.base_model, "get_rope_index") else set()
    if image and not image_attention(model.config) and (read := token_types(model, [image.media]) - for_positions):
        return f"image tokens use their own attention mask ({' and '.join(sorted(read))})"
    return None


def _plain_log_probs(
    model: PreTrainedModel, temperature: float, image: Prompt | None
) -> tuple[list[TokenSequence], Tensor]:
    """Three sequences, and their log-probs from the model's own logits, computed one sequence at a time.

    The first and the last share a prompt, which has the image. The second shares only the start of a text prompt.
    """
    text = probe_tokens(model, 30).tolist()
    prompt, media = (image.ids.tolist(), image.media) if image else (text[:21], None)
    sequences = [
        TokenSequence.from_completion(prompt, text[21:26], media),
        TokenSequence.from_completion(text[:18], text[26:30]),
        TokenSequence.from_completion(prompt, text[21:25], media),
    ]
    first, second = (_from_logits(model, sequence, temperature) for sequence in sequences[:2])
    # The last is the start of the first, so the plain model, with its vision tower, need not run for it.
    return sequences, torch.cat([first, second, first[:4]])


def _from_logits(model: PreTrainedModel, sequence: TokenSequence, temperature: float) -> Tensor:
    ids = torch.tensor([sequence.ids], device=model.device)
    completion = ids[0, sequence.prompt_length :]
    media = media_inputs(model, [sequence.media], torch.ones_like(ids), features=False)
    media |= {"attention_mask": torch.ones_like(ids)} if media else {}  # Omni counts M-RoPE's positions only with one
    try:
        logits = model(input_ids=ids, use_cache=False, **media).logits[0, -len(completion) - 1 : -1]
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        if not media:
            raise
        raise UserError(
            "this model does not take what its processor makes of an image. Check --processor_kwargs, and that "
            f"the two belong together.\n  {first_line(error)}"
        ) from None
    return (logits.float() / temperature).log_softmax(dim=-1).gather(1, completion[:, None])[:, 0]


def _log_probs(
    model: PreTrainedModel, sequences: list[TokenSequence], mode: ForwardMode, temperature: float = 1.0
) -> Tensor:
    return forward(model, pack(sequences, mode, model), LogProbHead(temperature)).values["log_probs"]


def _attention_problem(model: PreTrainedModel, mode: ForwardMode) -> str | None:
    """Check what a short batch cannot show: a sliding window that is only in the mask, and the kernel's gradients."""
    if not mode.packed:
        return None
    layers: list[AttentionSettings] = []
    kernels: set[tuple[int, int, int, bool]] = set()  # heads, key heads, head size, and whether there are sinks
    segments = [Segment(1)]

    def record(query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
        layers.append(settings)
        kernels.add((query.size(1), key.size(1), query.size(3), settings.sinks is not None))
        return SegmentAttention(segments, varlen=False)(query, key, value, settings)

    ids = probe_tokens(model, 1)[None]
    inputs = mixing_inputs(record, SegmentRecurrence(segments), model.device)
    model(input_ids=ids, position_ids=torch.zeros_like(ids), use_cache=False, **inputs)
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    slides = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if not layers or (slides and not any(settings.window for settings in layers)):
        return "its attention or its sliding window bypasses transformers' attention interface"
    if "chunked_attention" in (kinds or ()) and not any(settings.chunk for settings in layers):
        return "the size of its attention's chunks is not known"
    if not mode.varlen:
        return None
    return next(filter(None, (varlen_problem(*kernel, model.device, compute_dtype(model)) for kernel in kernels)), None)


def varlen_problem(
    heads: int, key_heads: int, size: int, has_sinks: bool, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Compare the two kernels, forward and backward, on segments long enough to span several tiles."""
    segments = [Segment(150), Segment(140, parent=0), Segment(3, parent=0), Segment(5, parent=1), Segment(20)]
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, count, sum(s.length for s in segments), size) for count in (heads, key_heads, key_heads)]
    query, key, value = (torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes)
    # Sinks of this size take about half of the attention.
    sinks = torch.linspace(3, 5, heads).to(device, dtype).requires_grad_() if has_sinks else None
    inputs = [tensor for tensor in (query, key, value, sinks) if tensor is not None]
    for window in (None, 40):
        results = []
        for varlen in (False, True):
            with torch.enable_grad():
                settings = AttentionSettings(size**-0.5, window, sinks=sinks)
                output = SegmentAttention(segments, varlen)(query, key, value, settings)
                results.append([output, *torch.autograd.grad(output.float().square().sum(), inputs)])
        for plain, fast in zip(*results, strict=True):
            if not (fast.float() - plain.float()).norm() <= 0.05 * plain.float().norm():
                return "variable-length attention differs from SDPA"
    return None
