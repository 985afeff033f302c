"""Hooking a trainer's models, and choosing the fastest path that scores as the plain model does."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from accelerate.utils import gather_object

from swiftrl.console import notice
from swiftrl.errors import require
from swiftrl.kernels.install import apply_kernels
from swiftrl.model.kernels import add_liger_kernels
from swiftrl.model.load import causal_lm
from swiftrl.model.parts import Parts
from swiftrl.packing.attention import has_varlen
from swiftrl.packing.hooks import PADDED, ForwardMode, Packer
from swiftrl.packing.long_probe import LongProbe
from swiftrl.packing.parity_check import change_problem, plain_probes, select_mode
from swiftrl.packing.probes import compute_dtype


def install_packing(trainer: Any) -> ForwardMode:
    options, vision, zero, accelerator = trainer.options, trainer.vision, trainer.zero, trainer.accelerator
    models = list(map(causal_lm, trainer.scored_models))
    add_liger_kernels(models, options)
    policy, packers = models[0], list(map(Packer, models))
    image = vision.attach(models, trainer.strangers, options, zero) if vision else None
    if accelerator.ddp_handler and any(_may_idle(model, bool(vision)) for model in models):
        accelerator.ddp_handler.find_unused_parameters = True  # or DDP would wait for their gradients
    for model, engine in zip(models, trainer.engines, strict=True) if zero else ():
        zero.warm_up(engine, plain_probes(model, image))
    # Only where the Tower encodes the media can ranks with different ones keep in step.
    slowest = replace(PADDED, features=bool(zero and image))
    with accelerator.autocast():
        wanted = ForwardMode(True, options.share_prefix, has_varlen(policy.device, compute_dtype(policy)), bool(image))
        wanted = wanted if options.padding_free else slowest
        distinct = [packer for packer in packers if packer.model in (policy, *trainer.strangers)]
        probes = {packer.model: LongProbe(packer.model) for packer in distinct if wanted.packed or options.tuned_layers}
        verdicts = [
            select_mode(packer, wanted, trainer.head_temperature, image, probes.get(packer.model))
            for packer in distinct
        ]
    # Ranks and models must cut alike, so the most cautious one decides.
    packing, reason = min(gather_object(verdicts), key=lambda verdict: verdict[0])
    require(packing >= slowest, f"this model's pictures cannot be trained under DeepSpeed: {reason}. Leave that out.")
    if reason:
        notice(f'this model cannot take the path "{wanted}": {reason}. Falling back to "{packing}".')
    for packer in packers:
        packer.use(packing)
    if options.tuned_layers:
        with accelerator.autocast():
            _tune(models, trainer.head_temperature, probes)
    return packing


def _tune(models: list[Any], temperature: float, probes: dict[Any, LongProbe]) -> None:
    with ExitStack() as undo:
        problems = [
            change_problem(model, partial(apply_kernels, model, temperature), undo, probes.get(model))
            for model in models
        ]
        if problem := next(filter(None, gather_object(problems)), None):
            notice(f"this model cannot take the tuned layers: {problem}. Falling back to --tuned_layers false.")
        else:
            undo.pop_all()


def _may_idle(model: Any, is_vlm: bool) -> bool:
    """Whether a pass may leave trained weights unused: the vision parts on plain text, or a scorer's language head."""
    if is_vlm and Parts(model).training() - {"llm"}:
        return True
    head = set(model.get_output_embeddings().parameters()) - set(model.get_input_embeddings().parameters())
    return hasattr(model, "score") and any(parameter.requires_grad for parameter in head)
