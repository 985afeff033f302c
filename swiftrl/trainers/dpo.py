"""Direct preference optimisation: a pair is a group of two."""

from typing import Any

from torch import Tensor
from trl import DPOTrainer

from swiftrl.data.encode import IGNORED, Example
from swiftrl.packing.cuts import Shape
from swiftrl.trainers.pieces import PieceTrainer, first_target, labelled_batch


class DpoTrainer(PieceTrainer, DPOTrainer):
    def shape(self, example: Example) -> Shape:
        chosen, rejected = example["input_ids"], example["rejected_ids"]
        prompt = chosen[: first_target(example["labels"])]
        if prompt != rejected[: first_target(example["rejected_labels"])]:
            prompt = []
        return Shape.of(prompt, len(chosen) - len(prompt), len(rejected) - len(prompt))

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        """All chosen rows, then all rejected. TRL's own collator could not leave a tool's reply unscored."""
        rows = [(e["input_ids"], e["labels"]) for e in examples] + [
            (e["rejected_ids"], e["rejected_labels"]) for e in examples
        ]
        batch = labelled_batch(rows, self.processing_class.pad_token_id)
        batch["completion_mask"] = (batch.pop("labels") != IGNORED).long()
        return batch

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The pairs are token ids already."""
        return dataset
