"""Getting a run's models ready for the forward pass, in the fastest mode that computes as the plain model does."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel

from swiftrl.console import notice
from swiftrl.data.media.inputs import Prompt
from swiftrl.distributed import shards
from swiftrl.errors import require
from swiftrl.kernels.install import apply_kernels
from swiftrl.kernels.tiled_mlp import tile_mlps
from swiftrl.model.families import has_indexer
from swiftrl.model.head import LogProbHead
from swiftrl.model.kernels import add_liger_kernels, notice_missing_kernels
from swiftrl.model.load import causal_lm
from swiftrl.model.parts import Parts, text_part
from swiftrl.packing.attention import has_varlen
from swiftrl.packing.batch import pack
from swiftrl.packing.forward import ModelCall, accept_encoder_heads, accept_row_shards, forward, use_mode
from swiftrl.packing.long_probe import LongProbe
from swiftrl.packing.mode import PADDED, ForwardMode
from swiftrl.packing.parity_check import change_problem, row_shard_problem, select_mode, shared_prefix_problem
from swiftrl.packing.probes import compute_dtype, probe_tokens, shallow_tower
from swiftrl.packing.sequence import TokenSequence
from swiftrl.train.runner import ModelRunner


def choose_forward_mode(runner: ModelRunner, wrapped: nn.Module) -> ForwardMode:
    """Every rank must call it. `wrapped` is the trained model inside DeepSpeed's engine, if there is one."""
    options, context, vision = runner.options, runner.context, runner.vision
    models = list(map(causal_lm, runner.models.all))
    policy = models[0]
    if runner.source.is_encoder:
        accept_encoder_heads(policy)
        return PADDED
    add_liger_kernels(models, options)
    notice_missing_kernels(models, context.device)
    for model in models:
        use_mode(model, PADDED)
    image = vision.attach(models, runner.models.independent, options, runner.backend) if vision else None
    ddp = runner.backend.accelerator.ddp_handler
    if ddp and any(_may_leave_weights_unused(model, bool(vision)) for model in models):
        ddp.find_unused_parameters = True  # or DDP would wait for their gradients
    for model, own in zip(models, runner.models.all, strict=True):
        if shards.under_zero3(next(model.parameters())):
            engine = wrapped if model is policy else partial(wrapped, "critic") if own is runner.models.critic else own
            _warm_up(model, engine, image)

    # Under DeepSpeed and FSDP2, ranks with different numbers of images stay in lockstep only if the Tower encodes them.
    slowest = replace(PADDED, features=bool((options.deepspeed or options.fsdp) and image))
    temperature = options.temperature if options.has_rewards else 1.0
    checked = [policy, *runner.models.independent]
    with context.autocast(), ExitStack() as undo:
        for model in checked:
            undo.enter_context(shallow_tower(model))
        wanted = slowest
        if options.padding_free:
            wanted = ForwardMode(
                True, options.share_prefix, has_varlen(policy.device, compute_dtype(policy)), bool(image)
            )
        probes = {
            # On sharded weights, only the backend can run a backward pass.
            model: LongProbe(model, not (runner.backend.shards_weights or shards.is_sharded(next(model.parameters()))))
            for model in checked
            if wanted.packed or options.tuned_layers
        }
        results = [select_mode(model, wanted, temperature, image, probes.get(model)) for model in checked]
    # All ranks and models must split a step alike, so the most cautious result decides.
    mode, reason = min(context.mesh.concatenate(results)[0], key=lambda result: result[0])
    require(mode >= slowest, f"this model's images cannot be trained with sharding: {reason}. Leave that out.")
    require(
        mode.packed or options.sequence_parallel_size == 1,
        f"--sequence_parallel_size splits packed rows, and this model cannot be packed: {reason}. Leave it out.",
    )
    if reason:
        notice(f'{_lost(wanted, mode)} is off for this model: {reason}. Falling back to "{mode}".')
    for model in models:
        use_mode(model, mode)
    if options.tuned_layers:
        with context.autocast(), ExitStack() as undo:
            problems = [change_problem(m, mode, partial(apply_kernels, m), undo, probes.get(m)) for m in models]
            if problem := next(filter(None, context.mesh.concatenate(problems)[0]), None):
                notice(f"this model cannot take the tuned layers: {problem}. Falling back to --tuned_layers false.")
            else:
                undo.pop_all()
    return _splitting_rows(runner, mode, image) if options.sequence_parallel_size > 1 else mode


def _splitting_rows(runner: ModelRunner, mode: ForwardMode, image: Prompt | None) -> ForwardMode:
    context, models = runner.context, list(map(causal_lm, runner.models.all))
    mode = replace(mode, ranks=context.meshes.sequence)
    for model in models:
        accept_row_shards(model)
        if runner.options.tuned_layers:
            tile_mlps(text_part(model))
    with context.autocast():
        problems = [row_shard_problem(model, mode, image) for model in (models[0], *runner.models.independent)]
    problem = next(filter(None, context.mesh.concatenate(problems)[0]), None)
    require(not problem, f"--sequence_parallel_size cannot split this model's rows: {problem}. Leave it out.")
    return mode


def can_keep_prefixes(runner: ModelRunner) -> bool:
    """Whether micro-batches may continue a prefix from an earlier forward pass. Every rank must call it."""
    options, mode = runner.options, runner.mode
    # The router loss reads all of a micro-batch's tokens, and reentrant checkpointing builds no graph inside a layer.
    if (
        not mode.share_prefix
        or options.router_aux_loss_coef
        or options.gradient_checkpointing_kwargs.get("use_reentrant")
    ):
        return False
    with runner.context.autocast():
        problems = [
            shared_prefix_problem(m, mode) for m in (causal_lm(runner.models.policy), *runner.models.independent)
        ]
    if problem := next(filter(None, runner.context.mesh.concatenate(problems)[0]), None):
        notice(f"micro-batches cannot share a prompt in this model: {problem}. Each computes its own.")
    return not problem


def _lost(wanted: ForwardMode, mode: ForwardMode) -> str:
    """The most valuable optimisation that the fallback gives up."""
    if wanted.packed and not mode.packed:
        return "packing"
    if wanted.share_prefix and not mode.share_prefix:
        return "prefix sharing"
    return "variable-length attention" if wanted.varlen else "caching image features"


@torch.no_grad()
def _warm_up(model: PreTrainedModel, engine: ModelCall, image: Prompt | None) -> None:
    """ZeRO-3 learns which weights are read from outside their own layer only while a call goes through its engine."""
    prompt, media = (image.ids.tolist(), image.media) if image else (probe_tokens(model, 3).tolist(), None)
    sequence = TokenSequence.from_completion(prompt, probe_tokens(model, 1).tolist(), media)
    batch = pack([sequence], replace(PADDED, features=True), model)
    forward(engine, batch, LogProbHead())
    engine(**batch.inputs, use_cache=False)  # with the model's own LM head, as the sampler runs it
    batch.release_features()  # the parity check runs fewer of the tower's layers


def _may_leave_weights_unused(model: PreTrainedModel, is_vlm: bool) -> bool:
    """Trained vision parts are unused on plain text, and the LM head is unused in a reward model or critic."""
    if has_indexer(model) or (is_vlm and Parts(model).training() - {"llm"}):
        return True
    head = set(model.get_output_embeddings().parameters()) - set(model.get_input_embeddings().parameters())
    return hasattr(model, "score") and any(parameter.requires_grad for parameter in head)
