"""Hooking a trainer's models, and choosing the fastest path that scores as the plain model does."""

from dataclasses import replace
from typing import Any

from accelerate.utils import gather_object

from swiftrl.console import notice
from swiftrl.errors import require
from swiftrl.model.load import causal_lm
from swiftrl.model.parts import Parts
from swiftrl.packing.attention import has_varlen
from swiftrl.packing.hooks import PADDED, Packer, Packing
from swiftrl.packing.selfcheck import compute_dtype, plain_probes, safest_needed


def install_packing(trainer: Any) -> Packing:
    options, vision, zero, accelerator = trainer.options, trainer.vision, trainer.zero, trainer.accelerator
    packers = [Packer(causal_lm(model)) for model in trainer.scored_models]
    policy = packers[0].model
    picture = vision.attach([packer.model for packer in packers], options, zero) if vision else None
    if vision and Parts(policy).training() != {"llm"} and accelerator.ddp_handler:
        # A pass of plain text leaves the vision parts without gradients, and DDP would wait for those.
        accelerator.ddp_handler.find_unused_parameters = True
    if zero:
        zero.warm_up(plain_probes(policy, picture))
    # Only where the Tower encodes the media can ranks with different ones keep in step.
    slowest = replace(PADDED, features=bool(zero and picture))
    with accelerator.autocast():
        wanted = Packing(True, options.share_prefix, has_varlen(policy.device, compute_dtype(policy)), bool(picture))
        wanted = wanted if options.padding_free else slowest
        verdict = safest_needed(packers[0], wanted, getattr(trainer, "temperature", 1.0), picture)
    # Ranks must cut alike, so the most cautious one decides.
    packing, reason = min(gather_object([verdict]), key=lambda verdict: verdict[0])
    require(packing >= slowest, f"this model's pictures cannot be trained under DeepSpeed: {reason}. Leave that out.")
    if reason:
        notice(f'this model cannot take the path "{wanted}": {reason}. Falling back to "{packing}".')
    for packer in packers:
        packer.use(packing)
    return packing
