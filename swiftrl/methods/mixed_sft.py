"""An SFT loss on other rows, beside that of an on-policy method: PPO's pre-training loss, and CHORD for GRPO."""

import math

from torch import Tensor

from swiftrl.data.loaded import LoadedRow
from swiftrl.losses.output import LossOutput, means
from swiftrl.methods.sft import token_weights, weighted_unit
from swiftrl.model.head import LogProbHead
from swiftrl.options.options import Options
from swiftrl.packing.batch import PackedBatch
from swiftrl.packing.forward import ModelCall, Outputs
from swiftrl.packing.sequence import Unit
from swiftrl.train.data_order import Step
from swiftrl.train.method import Method


class PretrainingLoss(Method[Tensor]):
    """--ptx_coef times the SFT loss on --ptx_dataset, with as many rows as the step has completions."""

    head = LogProbHead()
    is_auxiliary = True
    metric = "ptx_loss"

    @property
    def weight(self) -> float:
        return self.options.ptx_coef

    @property
    def batch_size(self) -> int:
        return self.options.per_device_train_batch_size

    def prepare(self, step: Step[LoadedRow]) -> list[list[Unit[Tensor]]]:
        rows, mesh = self.resources.sft_rows, self.context.mesh
        assert rows is not None
        count = self.batch_size * self.options.gradient_accumulation_steps
        first = (self.context.global_step * mesh.size + mesh.rank) * count
        return [[weighted_unit(rows[index % len(rows)]) for index in range(first, first + count)]]

    def forward(self, model: ModelCall, batch: PackedBatch, units: list[Unit[Tensor]]) -> Outputs:
        return self.runner.forward(model, batch, self.head)

    def loss(self, outputs: Outputs, units: list[Unit[Tensor]]) -> LossOutput:
        nll = -outputs.values["log_probs"]
        return LossOutput((self._weighted(nll) * token_weights(outputs, units)).sum(), means({self.metric: nll}))

    def _weighted(self, nll: Tensor) -> Tensor:
        return nll


class Chord(PretrainingLoss):
    """Zhang et al., 2025 (arXiv 2508.11408)."""

    metric = "chord_sft_loss"

    @property
    def weight(self) -> float:
        return chord_mu(self.options, self.context.global_step)

    @property
    def batch_size(self) -> int:
        return self.options.chord_sft_per_device_train_batch_size or self.options.per_device_train_batch_size

    def prepare(self, step: Step[LoadedRow]) -> list[list[Unit[Tensor]]]:
        self.context.meter.add({"chord_mu": self.weight}, 1)
        return super().prepare(step)

    def _weighted(self, nll: Tensor) -> Tensor:
        probability = (-nll.detach()).exp()
        return nll * probability * (1 - probability) if self.options.chord_enable_phi_function else nll


def chord_mu(options: Options, step: int) -> float:
    warmup, decay = options.chord_mu_warmup_steps, options.chord_mu_decay_steps
    if step < warmup:
        return options.chord_mu_peak * step / warmup
    left = (1 + math.cos(math.pi * (step - warmup) / decay)) / 2 if step < warmup + decay else 0.0
    return options.chord_mu_valley + (options.chord_mu_peak - options.chord_mu_valley) * left
