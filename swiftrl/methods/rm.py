"""Training a reward model on preference pairs."""

from dataclasses import replace

import torch

from swiftrl.data.loaded import LoadedRow
from swiftrl.losses import preference
from swiftrl.losses.output import LossOutput
from swiftrl.methods.pairs import reward_metrics, sides
from swiftrl.model.head import score_head
from swiftrl.model.score_head import last_tokens
from swiftrl.packing.forward import Outputs
from swiftrl.packing.sequence import TokenSequence, Unit
from swiftrl.train.data_order import Step
from swiftrl.train.method import Method, Resources
from swiftrl.train.rows import pair
from swiftrl.train.runner import ModelRunner


class RewardModelling(Method[float]):
    """A unit's input is the margin by which its chosen response should win."""

    def __init__(self, runner: ModelRunner, resources: Resources) -> None:
        super().__init__(runner, resources)
        self.head = score_head
        if self.options.has_adapters:
            runner.models.policy.peft_config["default"].task_type = "SEQ_CLS"  # PEFT then loads it as a classifier

    def prepare(self, step: Step[LoadedRow]) -> list[list[Unit[float]]]:
        return [
            [Unit(list(map(self._scored_at_end, pair(row))), row["margin"], location=row["place"]) for row in rows]
            for rows in step.micro_batches
        ]

    def loss(self, outputs: Outputs, units: list[Unit[float]]) -> LossOutput:
        chosen, rejected = sides(outputs.values["scores"])
        margins = outputs.batch.to_device(torch.tensor([unit.inputs for unit in units]))
        losses = preference.ranking(chosen, rejected, margins, self.options.center_rewards_coefficient or 0.0)
        return LossOutput(losses.sum(), reward_metrics(chosen, rejected))

    def _scored_at_end(self, sequence: TokenSequence) -> TokenSequence:
        last = last_tokens(torch.tensor([sequence.ids]), self.runner.source.tokenizer.pad_token_id)
        return replace(sequence, output_positions=last.tolist())
