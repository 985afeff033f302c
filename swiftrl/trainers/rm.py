"""Training a reward model on pairs, for text and vision alike."""

from typing import Any

import torch
from torch import Tensor
from trl import SFTTrainer

from swiftrl.data.encode import IGNORED, Example
from swiftrl.losses import preference
from swiftrl.model.load import causal_lm
from swiftrl.model.score_head import last_tokens, save_as_classifier
from swiftrl.options.options import Options
from swiftrl.packing.cuts import Shape
from swiftrl.packing.reader import in_rows, reading_scores
from swiftrl.trainers.batches import Batch, first_target, pair_shape, row_batch, sides
from swiftrl.trainers.measures import add_means, pair_measures
from swiftrl.trainers.pieces import PieceTrainer


class RewardTrainer(PieceTrainer, SFTTrainer):
    def __init__(self, options: Options, **arguments: Any) -> None:
        super().__init__(options, **arguments)
        if options.tuner_type == "lora":
            self.model.peft_config["default"].task_type = "SEQ_CLS"  # what PEFT is to load it as

    def shape(self, example: Example) -> Shape:
        return pair_shape(example)

    def collate(self, examples: list[Example]) -> Batch:
        """A pass keeps the states that predict a target. So each reply is all targets, and one more follows it."""
        rows = []
        for row in sides(examples):
            ids, start = [*row["input_ids"], self.pad_id], first_target(row["labels"])
            rows.append(row | {"input_ids": ids, "labels": [IGNORED] * start + ids[start:]})
        return row_batch(rows, self.pad_id) | {"margin": torch.tensor([example["margin"] for example in examples])}

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        margin = inputs.pop("margin")
        with self.accelerator.autocast():
            scores = model(**inputs, **reading_scores(causal_lm(self.model)))
        scores = in_rows(scores, inputs["labels"][:, 1:] != IGNORED)
        chosen, rejected = scores.gather(1, last_tokens(inputs["input_ids"], self.pad_id)[:, None])[:, 0].chunk(2)
        add_means(self.meter, pair_measures(chosen, rejected))
        return preference.ranking(chosen, rejected, margin, self.options.center_rewards_coefficient or 0.0).mean()

    def trial_loss(self, rows: Batch) -> Tensor:
        return self.model(**rows, **reading_scores(causal_lm(self.model))).mean()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self.options.tuner_type == "full" and self.args.should_save:
            save_as_classifier(self.model.config, output_dir or self.args.output_dir)
