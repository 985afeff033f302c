"""Direct preference optimisation: a pair is a group of two."""

from typing import Any

from trl import DPOTrainer

from swiftrl.data.encode import Example
from swiftrl.packing.cuts import Shape
from swiftrl.trainers.pieces import PieceTrainer


class DpoTrainer(PieceTrainer, DPOTrainer):
    def shape(self, example: Example) -> Shape:
        return Shape.of(example["prompt_ids"], len(example["chosen_ids"]), len(example["rejected_ids"]))

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The pairs are token ids already."""
        return dataset
