"""Supervised tuning: the mean loss over the step's supervised tokens."""

from trl import SFTTrainer

from swiftrl.data.encode import IGNORED, Example
from swiftrl.packing.cuts import Shape
from swiftrl.trainers.pieces import PieceTrainer


class SftTrainer(PieceTrainer, SFTTrainer):
    def shape(self, example: Example) -> Shape:
        ids, labels = example["input_ids"], example["labels"]
        start = next(index for index, label in enumerate(labels) if label != IGNORED)
        return Shape.of(ids[:start], len(ids) - start, units=len(labels) - labels.count(IGNORED))
