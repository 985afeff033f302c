"""One optimizer step, and one batch of an evaluation: rows -> units -> micro-batches -> forward -> loss -> backward.

Each micro-batch's summed loss is divided by the sum of `Unit.count` over the step and all ranks, so the update does
not depend on how the step is split.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from swiftrl.data.loaded import LoadedRow
from swiftrl.distributed.backend import Backend
from swiftrl.losses.output import LossOutput, Mean, means
from swiftrl.packing.balance import balance
from swiftrl.packing.micro_batches import UnitSize
from swiftrl.packing.schedule import MicroBatch
from swiftrl.packing.sequence import Unit, sequences_of
from swiftrl.packing.shared_prefix import SharedPrefix
from swiftrl.runs.meter import Meter
from swiftrl.train.data_order import Step
from swiftrl.train.guard import NonFiniteGuard
from swiftrl.train.method import Method

LossInputs = TypeVar("LossInputs")


@dataclass(frozen=True)
class StepResult:
    loss: Tensor  # this rank's part, scaled so that the mean over the ranks is the step's loss
    tokens: int  # on all ranks, as other tools count them: each sequence in full, however much of it was computed


@dataclass(frozen=True)
class LossTerm(Generic[LossInputs]):
    """A method's part of a step: its own loss, or an auxiliary one."""

    method: Method[LossInputs]
    prepared: list[list[Unit[LossInputs]]]  # this rank's units
    denominator: float
    tokens: int

    @cached_property
    def units(self) -> list[Unit[LossInputs]]:
        return list(chain(*self.prepared))

    @classmethod
    def of(cls, method: Method[LossInputs], prepared: list[list[Unit[LossInputs]]]) -> "LossTerm[LossInputs]":
        mesh, units = method.context.meshes.data, list(chain(*prepared))
        own = sum(unit.count for unit in units), sum(len(sequence.ids) for sequence in sequences_of(units))
        count, tokens = map(sum, zip(*mesh.gather(own), strict=True))
        denominator = max(1, count) / mesh.size  # the backend averages the ranks' gradients
        return cls(method, method.after_balancing(_balanced(method, prepared)), denominator, tokens)


def train_step(
    method: Method[LossInputs], model: nn.Module, step: Step[LoadedRow], guard: NonFiniteGuard
) -> StepResult:
    """Run the step's forward and backward passes on `model`, which has the wrapper of DDP or DeepSpeed.

    Under DeepSpeed it also steps the optimizer. Otherwise the Trainer does that afterwards.
    """
    runner, context = method.runner, method.context
    # Gradients are reduced in the last backward pass, and only the main loss reaches PPO's critic, so that goes last.
    methods = [*method.auxiliary, method]
    prepared = [each.prepare(step) for each in methods]
    context.wait_for_ranks()
    with context.clock.phase("train"):
        terms = list(map(LossTerm.of, methods, map(runner.for_model_ranks, prepared)))
        loss, metrics = runner.retrying_after_oom(lambda: _accumulate_gradients(terms, model, guard))
        _add_metrics(context.meter, metrics)
    if runner.backend.steps_optimizer:
        with context.clock.phase("optimizer"):
            guard.end_step(context.global_step + 1, runner.backend.step(), can_rescale=bool(method.options.fp16))
    return StepResult(loss, sum(term.tokens for term in terms))


def _accumulate_gradients(
    terms: list[LossTerm[LossInputs]], model: nn.Module, guard: NonFiniteGuard
) -> tuple[Tensor, list[dict[str, Mean]]]:
    """Returns the loss, and each micro-batch's metrics. After an OOM it is run again, with smaller micro-batches."""
    runner = terms[-1].method.runner
    micro_batches = [(term, each) for term in terms for each in _split(term.method, term.prepared)]
    # Ranks reduce their gradients in a backward pass that follows its own forward pass and reaches every weight.
    if micro_batches[-1][1].finishes and (runner.context.mesh.size > 1 or runner.backend.steps_optimizer):
        micro_batches.append((terms[-1], MicroBatch([])))
    if terms[-1].method.loss_spans_step and len(micro_batches) > 1:
        _show_step(terms[-1])
    total = torch.zeros((), device=runner.context.device)
    metrics = []
    for number, (term, micro_batch) in enumerate(micro_batches, 1):
        is_last = number == len(micro_batches)
        with runner.backend.micro_batch(model, is_last):
            loss, own_metrics = _forward_and_backward(term, micro_batch, model, guard, is_last)
            _finish_prefixes(micro_batch, runner.backend)
        total += loss
        metrics.append(own_metrics)
    return total, metrics


@torch.no_grad()
def _show_step(term: LossTerm[LossInputs]) -> None:
    """Run the micro-batches a first time, for a loss that needs all their outputs at once."""
    method, outputs, seen = term.method, [], []
    for micro_batch in _split(method, term.prepared):
        units = [term.units[index] for index in micro_batch.indices]
        batch = method.runner.pack(sequences_of(units), micro_batch.prefix)
        outputs.append(method.forward(method.runner.models.trained, batch, units))
        seen += units
        batch.release_features()
        _finish_prefixes(micro_batch, method.runner.backend)
    method.see_step(outputs, seen)


def _forward_and_backward(
    term: LossTerm[LossInputs], micro_batch: MicroBatch, model: nn.Module, guard: NonFiniteGuard, is_last: bool
) -> tuple[Tensor, dict[str, Mean]]:
    runner, units = term.method.runner, [term.units[index] for index in micro_batch.indices]
    output = _loss(term.method, model, units, micro_batch.prefix)
    loss = term.method.weight * output.total / term.denominator
    if is_last:
        runner.context.wait_for_ranks()
    runner.backend.backward(guard.watch(loss, [unit.location for unit in units]), is_last)
    return loss.detach(), output.metrics


def _finish_prefixes(micro_batch: MicroBatch, backend: Backend) -> None:
    """Run the backward pass of each prefix that this was the last micro-batch of, and free its states."""
    for prefix in micro_batch.finishes:
        for loss in prefix.finish():
            backend.backward(loss, is_last=False)


@torch.no_grad()
def evaluation_step(method: Method[LossInputs], step: Step[LoadedRow]) -> None:
    """The loss goes to the meter, like the other metrics."""
    if method.evaluates_whole_set:
        return method.run_held_out(step)
    runner = method.runner
    prepared = method.after_balancing(runner.for_model_ranks(method.prepare(step)))

    def attempt() -> list[dict[str, Mean]]:
        metrics, all_units = [], list(chain(*prepared))
        for micro_batch in _split(method, prepared):
            units = [all_units[index] for index in micro_batch.indices]
            loss = _loss(method, runner.models.trained, units, micro_batch.prefix)
            _finish_prefixes(micro_batch, runner.backend)
            count = torch.full_like(loss.total, sum(unit.count for unit in units))
            metrics.append(loss.metrics | {"loss": Mean(loss.total, count)})
        return metrics

    _add_metrics(method.context.meter, runner.retrying_after_oom(attempt))


def _loss(
    method: Method[LossInputs], model: nn.Module, units: list[Unit[LossInputs]], prefix: SharedPrefix | None
) -> LossOutput:
    batch = method.runner.pack(sequences_of(units), prefix)
    outputs = method.forward(model, batch, units)
    loss = method.loss(outputs, units)
    if not method.options.has_rewards:  # GRPO and PPO keep them for the rollout's other micro-batches and steps
        batch.release_features()
    if (router_loss := outputs.values.get("aux_loss")) is None:
        return loss
    count = sum(unit.count for unit in units)
    total = loss.total + count * method.options.router_aux_loss_coef * router_loss
    return LossOutput(total, loss.metrics | means({"aux_loss": router_loss.expand(count)}))


def _keeps_micro_batches(method: Method[LossInputs]) -> bool:
    return bool(method.options.micro_batch_term) and not method.is_auxiliary


def _split(method: Method[LossInputs], prepared: list[list[Unit[LossInputs]]]) -> list[MicroBatch]:
    """The user's micro-batches if a term of the loss is defined over them, and else as few as the memory allows."""
    if not _keeps_micro_batches(method):
        return method.runner.split(list(chain(*prepared)))
    most = max(method.context.meshes.data.gather(len(prepared)))
    edges = accumulate([*map(len, prepared), *[0] * (most - len(prepared))], initial=0)
    return [MicroBatch(list(range(first, end))) for first, end in pairwise(edges)]


def _balanced(method: Method[LossInputs], prepared: list[list[Unit[LossInputs]]]) -> list[list[Unit[LossInputs]]]:
    """Move groups between the ranks, so that none has many more tokens than the others."""
    mesh = method.context.meshes.data
    # The router loss depends on which rows share a forward pass, so with it they stay where the loader put them.
    if mesh.size == 1 or _keeps_micro_batches(method) or method.options.router_aux_loss_coef:
        return prepared
    units = list(chain(*prepared))
    return [mesh.redistribute(units, balance(mesh.gather(list(map(UnitSize.of, units))), method.runner.mode))]


def _add_metrics(meter: Meter, micro_batches: list[dict[str, Mean]]) -> None:
    """Copy the metrics of all micro-batches to the host, with one wait for the device."""
    named = [(name, mean) for metrics in micro_batches for name, mean in metrics.items()]
    if not named:
        return
    totals = torch.stack([mean.total.float() for _, mean in named])
    counts = torch.stack([mean.count.float() for _, mean in named])
    for (name, _), total, count in zip(named, *torch.stack([totals, counts]).tolist(), strict=True):
        meter.add({name: total / max(1, count)}, count)
