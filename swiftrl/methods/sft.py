"""Supervised tuning: the mean loss over the step's learnt tokens."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.modeling_outputs import CausalLMOutput

from swiftrl.data.encode import IGNORED
from swiftrl.data.loaded import LoadedRow
from swiftrl.losses.output import LossOutput, channel_means, means
from swiftrl.model.head import LogProbHead, full_logits_head
from swiftrl.packing.forward import Outputs
from swiftrl.packing.sequence import Unit
from swiftrl.train.data_order import Step
from swiftrl.train.method import Method, Resources
from swiftrl.train.rows import conversation
from swiftrl.train.runner import ModelRunner


class Sft(Method[Tensor]):
    """A unit's inputs are the weights of its learnt tokens."""

    def __init__(self, runner: ModelRunner, resources: Resources) -> None:
        super().__init__(runner, resources)
        self.head = LogProbHead(1.0, ("entropy", "is_top1"))
        if self.options.needs_full_logits:
            self.head = partial(full_logits_head, keep_logits=self.options.has_plugin_loss)

    def prepare(self, step: Step[LoadedRow]) -> list[list[Unit[Tensor]]]:
        return [list(map(weighted_unit, rows)) for rows in step.micro_batches]

    def loss(self, outputs: Outputs, units: list[Unit[Tensor]]) -> LossOutput:
        values, smoothing = outputs.values, self.options.label_smoothing_factor
        losses = -values["log_probs"]
        if smoothing:
            losses = (1 - smoothing) * losses - smoothing * values["mean_log_probs"]
        elif self.options.enable_dft_loss:  # Wu et al., 2025: weight each token by its own probability
            losses = losses * values["log_probs"].detach().exp()
        losses = losses * token_weights(outputs, units)

        metrics = means({"entropy": values["entropy"]})
        if self.options.enable_channel_loss:
            channels, sizes = [unit.channel for unit in units], [unit.count for unit in units]
            metrics |= channel_means({"loss": losses, "token_acc": values["is_top1"]}, channels, sizes)
        if self.options.acc_strategy == "seq":
            mask = outputs.batch.mask
            metrics |= means({"seq_acc": (outputs.rows("is_top1") == mask).all(dim=1)}, mask.any(dim=1))
        else:
            metrics |= means({"token_acc": values["is_top1"]})
        has_own_loss = self.plugin_loss and len(losses)
        return LossOutput(self._plugin_total(outputs, units) if has_own_loss else losses.sum(), metrics)

    def _plugin_total(self, outputs: Outputs, units: list[Unit[Tensor]]) -> Tensor:
        """The plugin sees the learnt tokens as one row, in which each position's label comes at the next position."""
        assert self.plugin_loss
        logits, labels = pad(outputs.values["logits"], (0, 0, 0, 1)), pad(outputs.batch.targets, (1, 0), value=IGNORED)
        count, weights = len(labels) - 1, pad(token_weights(outputs, units), (0, 1))
        given = CausalLMOutput(logits=logits[None])
        return count * self.plugin_loss(given, labels[None], num_items_in_batch=count, loss_scale=weights)


def weighted_unit(row: LoadedRow) -> Unit[Tensor]:
    sequence = conversation(row)
    positions = sequence.output_positions
    weights = torch.tensor(row["weights"])[1:][positions] if row["weights"] else torch.ones(len(positions))
    return Unit([sequence], weights, count=len(positions), location=row["place"], channel=row["channel"])


def token_weights(outputs: Outputs, units: list[Unit[Tensor]]) -> Tensor:
    """One for each output position, on the device."""
    return outputs.batch.to_device(torch.cat([torch.zeros(0), *(unit.inputs for unit in units)]))
