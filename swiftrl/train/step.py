"""One optimizer step, and one batch of an evaluation: rows -> units -> micro-batches -> forward -> loss -> backward.

Each micro-batch's summed loss is divided by the sum of `Unit.count` over the step and all ranks, so the update does
not depend on how the step is split.
"""

from dataclasses import dataclass
from itertools import chain
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from swiftrl.data.loaded import LoadedRow
from swiftrl.losses.output import LossOutput, Mean, means
from swiftrl.packing.balance import balance
from swiftrl.packing.micro_batches import UnitSize
from swiftrl.packing.sequence import Unit, sequences_of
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

    @classmethod
    def of(cls, method: Method[LossInputs], prepared: list[list[Unit[LossInputs]]]) -> "LossTerm[LossInputs]":
        mesh, units = method.context.mesh, list(chain(*prepared))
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
        terms = list(map(LossTerm.of, methods, prepared))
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
    micro_batches = [(term, units) for term in terms for units in _split(term.method, term.prepared)]
    total = torch.zeros((), device=runner.context.device)
    metrics = []
    for number, (term, units) in enumerate(micro_batches, 1):
        is_last = number == len(micro_batches)
        with runner.backend.micro_batch(model, is_last):
            output = _loss(term.method, model, units)
            loss = output.total / term.denominator
            if is_last:
                runner.context.wait_for_ranks()
            runner.backend.backward(guard.watch(loss, [unit.location for unit in units]), is_last)
        total += loss.detach()
        metrics.append(output.metrics)
    return total, metrics


@torch.no_grad()
def evaluation_step(method: Method[LossInputs], step: Step[LoadedRow]) -> None:
    """The loss goes to the meter, like the other metrics."""
    runner = method.runner
    prepared = method.after_balancing(method.prepare(step))

    def attempt() -> list[dict[str, Mean]]:
        metrics = []
        for units in _split(method, prepared):
            loss = _loss(method, runner.models.trained, units)
            count = torch.full_like(loss.total, sum(unit.count for unit in units))
            metrics.append(loss.metrics | {"loss": Mean(loss.total, count)})
        return metrics

    _add_metrics(method.context.meter, runner.retrying_after_oom(attempt))


def _loss(method: Method[LossInputs], model: nn.Module, units: list[Unit[LossInputs]]) -> LossOutput:
    batch = method.runner.pack(sequences_of(units))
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


def _split(method: Method[LossInputs], prepared: list[list[Unit[LossInputs]]]) -> list[list[Unit[LossInputs]]]:
    """The user's micro-batches if a term of the loss is defined over them, and else as few as the memory allows."""
    if _keeps_micro_batches(method):
        most = max(method.context.mesh.gather(len(prepared)))
        return prepared + [[] for _ in range(most - len(prepared))]
    units = list(chain(*prepared))
    return [[units[index] for index in indices] for indices in method.runner.split(units)]


def _balanced(method: Method[LossInputs], prepared: list[list[Unit[LossInputs]]]) -> list[list[Unit[LossInputs]]]:
    """Swap groups between the ranks, so that none has many more tokens than the others."""
    mesh = method.context.mesh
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
