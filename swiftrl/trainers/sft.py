"""Supervised tuning: the mean loss over the step's supervised tokens."""

from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from trl import SFTTrainer

from swiftrl.data.encode import IGNORED, Example
from swiftrl.model.load import causal_lm
from swiftrl.packing.cuts import Shape
from swiftrl.trainers.batches import Batch, row_batch, row_shape
from swiftrl.trainers.pieces import PieceTrainer

FILLER = {"input_ids": [0, 0], "labels": [IGNORED, IGNORED], "weights": []}


class SftTrainer(PieceTrainer, SFTTrainer):
    def shape(self, example: Example) -> Shape:
        return row_shape(example)

    def examples(self, batch: list[Example]) -> list[Example]:
        examples = super().examples(batch)
        if not self.options.packing:
            return examples
        # Packs hold unequal numbers of rows, and ranks must have equally many.
        return examples + [FILLER] * (max(gather_object([len(examples)])) - len(examples))

    def collate(self, examples: list[Example]) -> Batch:
        return row_batch(examples, self.pad_id)

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        weights, rows_right = inputs.pop("weights", None), []

        def on_scores(module: Any, arguments: Any, output: Any) -> None:
            """TRL's loss is minus the sum of these scores, over their count."""
            if "log_probs" in output:
                rows_right.append((output.is_top1 == output.label_mask).all(dim=1)[output.label_mask.any(dim=1)])
                if weights is not None:
                    output.log_probs = output.log_probs * weights[:, 1:]

        with causal_lm(self.model).register_forward_hook(on_scores):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
        if self.options.acc_strategy == "seq":
            del self._metrics[self.mode]["mean_token_accuracy"]
            right, rows = self.accelerator.reduce(
                torch.stack([rows_right[0].sum(), torch.ones_like(rows_right[0]).sum()]), "sum"
            )
            self.meter.add({"seq_acc": (right / rows).item()}, rows.item())
        return loss
