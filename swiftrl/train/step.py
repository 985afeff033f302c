"""One optimizer step, and one batch of an evaluation: rows -> units -> micro-batches -> forward -> loss -> backward.

Each micro-batch's summed loss is divided by the count of the whole step, so the update does not depend on the split.
"""

from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn

from swiftrl.data.loaded import LoadedRow
from swiftrl.losses.output import LossOutput, Mean, means
from swiftrl.packing.balance import balance
from swiftrl.packing.micro_batches import UnitSize
from swiftrl.packing.sequence import Unit, sequences_of
from swiftrl.runs.meter import Meter
from swiftrl.train.guard import NonFiniteGuard
from swiftrl.train.loading import Step
from swiftrl.train.method import Method
from swiftrl.train.runner import ModelRunner

Inputs = TypeVar("Inputs")


@dataclass(frozen=True)
class StepResult:
    loss: Tensor  # this rank's part, scaled so that the mean over the ranks is the step's loss
    tokens: int  # of all ranks


def train_step(method: Method[Inputs], model: nn.Module, step: Step[LoadedRow], guard: NonFiniteGuard) -> StepResult:
    """Leave the step's gradients in the model. `model` has the wrapper of DDP or DeepSpeed."""
    runner, context = method.runner, method.context
    # The method's own units go last, since the backward pass that reduces the gradients must reach every model.
    work = [(each, each.prepare(step)) for each in (*method.auxiliary, method)]
    context.wait_for_ranks()

    def attempt() -> tuple[Tensor, list[LossOutput]]:
        total = torch.zeros((), device=context.device)
        losses = []
        for (each, prepared), count in zip(work, counts, strict=True):
            denominator = max(1, count) / context.mesh.size  # the backend averages the ranks' gradients
            micro_batches = _split(each, prepared)
            for units in micro_batches:
                is_last = each is method and units is micro_batches[-1]
                with runner.backend.micro_batch(model, is_last):
                    loss = _loss(each, model, units)
                    scaled = guard.watch(loss.total / denominator, [unit.location for unit in units])
                    if is_last:
                        context.wait_for_ranks()
                    runner.backend.backward(scaled, is_last)
                total += loss.total.detach() / denominator
                losses.append(LossOutput(loss.total.detach(), loss.metrics))
        return total, losses

    with context.clock.phase("train"):
        counts, tokens = zip(*(_totals(runner, prepared) for _, prepared in work), strict=True)
        work = [(each, each.after_balancing(_balanced(each, prepared))) for each, prepared in work]
        total, losses = runner.retrying_after_oom(attempt)
        _add_metrics(context.meter, [loss.metrics for loss in losses])
    if runner.backend.steps_optimizer:
        with context.clock.phase("optimizer"):
            guard.end_step(context.global_step + 1, runner.backend.step(), can_rescale=bool(method.options.fp16))
    return StepResult(total, sum(tokens))


@torch.no_grad()
def evaluation_step(method: Method[Inputs], step: Step[LoadedRow]) -> None:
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


def _loss(method: Method[Inputs], model: nn.Module, units: list[Unit[Inputs]]) -> LossOutput:
    batch = method.runner.pack(sequences_of(units))
    outputs = method.forward(model, batch, units)
    loss = method.loss(outputs, units)
    if not method.options.has_rewards:  # a rollout's other micro-batches and steps show the same images
        batch.release_features()
    if (router_loss := outputs.values.get("aux_loss")) is None:
        return loss
    count = sum(unit.count for unit in units)
    total = loss.total + count * method.options.router_aux_loss_coef * router_loss
    return LossOutput(total, loss.metrics | means({"aux_loss": router_loss.expand(count)}))


def _keeps_micro_batches(method: Method[Inputs]) -> bool:
    return bool(method.options.micro_batch_term) and not method.is_auxiliary


def _split(method: Method[Inputs], prepared: list[list[Unit[Inputs]]]) -> list[list[Unit[Inputs]]]:
    """The user's micro-batches if a term of the loss is defined over them, and else as few as the memory allows."""
    if _keeps_micro_batches(method):
        most = max(method.context.mesh.gather(len(prepared)))
        return prepared + [[] for _ in range(most - len(prepared))]
    units = list(chain(*prepared))
    return [[units[index] for index in indices] for indices in method.runner.split(units)]


def _balanced(method: Method[Inputs], prepared: list[list[Unit[Inputs]]]) -> list[list[Unit[Inputs]]]:
    """Swap groups between the ranks, so that none has many more tokens than the others."""
    mesh = method.context.mesh
    if mesh.size == 1 or _keeps_micro_batches(method) or method.options.router_aux_loss_coef:
        return prepared
    units = list(chain(*prepared))
    return [mesh.redistribute(units, balance(mesh.gather(list(map(UnitSize.of, units))), method.runner.mode))]


def _totals(runner: ModelRunner, prepared: list[list[Unit[Inputs]]]) -> tuple[int, int]:
    """The loss's denominator, and the tokens, over all ranks."""
    units = list(chain(*prepared))
    own = sum(unit.count for unit in units), sum(len(sequence.ids) for sequence in sequences_of(units))
    counts, tokens = zip(*runner.context.mesh.gather(own), strict=True)
    return sum(counts), sum(tokens)


def _add_metrics(meter: Meter, micro_batches: list[dict[str, Mean]]) -> None:
    """Copy the metrics of all micro-batches to the host, with one wait for the device."""
    named = [(name, mean) for metrics in micro_batches for name, mean in metrics.items()]
    if not named:
        return
    totals = torch.stack([mean.total.float() for _, mean in named])
    counts = torch.stack([mean.count.float() for _, mean in named])
    for (name, _), total, count in zip(named, *torch.stack([totals, counts]).tolist(), strict=True):
        meter.add({name: total / max(1, count)}, count)
