"""The parity check's part for recurrent layers, which runs one such layer alone.

What a segment takes from its parent may be a small part of the whole model's results, and in half precision rounding
would hide a fault in it. So this compares only what depends on the parent most.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from swiftrl.distributed import shards
from swiftrl.model.families import recurrent_kind
from swiftrl.packing.attention import SegmentAttention
from swiftrl.packing.attention_interface import mixing_inputs
from swiftrl.packing.mode import ForwardMode
from swiftrl.packing.probes import probe_tokens
from swiftrl.packing.recurrence import KEYWORD, SegmentRecurrence
from swiftrl.packing.tree import Segment

PROMPT, SIBLING, COMPLETION = 70, 5, 9  # tokens
LIMIT = 0.2  # relative. A lost state, or a lost gradient of one, gives an error near 1


class _CountingRecurrence(SegmentRecurrence):
    layers = 0

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor, earlier: Tensor | None = None) -> Tensor:
        self.layers += 1
        return super().convolve(convolution, inputs, earlier)


def recurrence_problem(model: PreTrainedModel, mode: ForwardMode, gradients: bool) -> str | None:
    """The model must be in eval mode, and must be using the packed `mode`."""
    mixers = [module for module in model.modules() if recurrent_kind(module)]
    if not mixers:
        return None
    ids, counted = probe_tokens(model, 1)[None], _CountingRecurrence([Segment(1)])
    inputs = mixing_inputs(SegmentAttention([Segment(1)], varlen=False), counted, model.device)
    model(input_ids=ids, position_ids=torch.zeros_like(ids), use_cache=False, **inputs)
    if counted.layers < len(mixers):
        return "its recurrent layers are not given the prefix tree"

    shape = 1, PROMPT + SIBLING + COMPLETION, shards.shape(model.get_input_embeddings().weight)[1]
    hidden = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(model.device, model.dtype)
    # FSDP2 gathers weights only when the whole decoder layer is called.
    with torch.set_grad_enabled(gradients), shards.gathered(filter(shards.under_fsdp, mixers[0].parameters())):
        return _layer_problem(mixers[0], hidden.requires_grad_(gradients), mode.share_prefix)


def _layer_problem(mixer: nn.Module, hidden: Tensor, share_prefix: bool) -> str | None:
    """Run a completion that comes after its prompt and a sibling in the row, and then as a sequence of its own."""
    parent = 0 if share_prefix else None
    recurrence = SegmentRecurrence([Segment(PROMPT), Segment(SIBLING, parent), Segment(COMPLETION, parent)])
    prompt, _, completion = hidden.split([PROMPT, SIBLING, COMPLETION], dim=1)
    got = mixer(hidden, **{KEYWORD: recurrence})[:, -COMPLETION:]
    expected = mixer(torch.cat([prompt, completion], dim=1) if share_prefix else completion)[:, -COMPLETION:]
    if not _is_close(got[:, 0], expected[:, 0]):
        return "a recurrent layer's first output after a prompt is wrong"
    if not (hidden.requires_grad and share_prefix):
        return None
    # The convolution does not reach back to these tokens, so all of their gradient comes through the state.
    reach = max(child.kernel_size[0] for child in mixer.children() if isinstance(child, nn.Conv1d)) - 1
    weights = expected.detach().sign()
    ours, theirs = (torch.autograd.grad(output, hidden, weights)[0][:, : PROMPT - reach] for output in (got, expected))
    return None if _is_close(ours, theirs) else "the gradient through a recurrent layer's state is wrong"


def _is_close(got: Tensor, expected: Tensor) -> bool:
    return bool((got.float() - expected.float()).norm() <= LIMIT * expected.float().norm())
