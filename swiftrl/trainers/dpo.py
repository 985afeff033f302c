"""Direct preference optimisation: a pair is a group of two."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from trl import DPOTrainer

from swiftrl.data.encode import IGNORED, Example
from swiftrl.data.media.inputs import KEYWORD as MEDIA
from swiftrl.model.load import causal_lm
from swiftrl.packing.cuts import Shape
from swiftrl.packing.media import items_of
from swiftrl.trainers.pieces import PieceTrainer, labelled_batch, media_of, shared_prompt


class DpoTrainer(PieceTrainer, DPOTrainer):
    def shape(self, example: Example) -> Shape:
        chosen, rejected = example["input_ids"], example["rejected_ids"]
        media, other = example.get("media"), example.get("rejected_media")
        prompt = shared_prompt(chosen, example["labels"], media)
        same_media = (media and media.key) == (other and other.key)
        if not same_media or prompt != shared_prompt(rejected, example["rejected_labels"], other):
            prompt = []
        return Shape.of(prompt, len(chosen) - len(prompt), len(rejected) - len(prompt), media=media)

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        """All chosen rows, then all rejected. TRL's own collator could not leave a tool's reply unscored."""
        rows = [(e["input_ids"], e["labels"]) for e in examples] + [
            (e["rejected_ids"], e["rejected_labels"]) for e in examples
        ]
        batch = labelled_batch(rows, self.processing_class.pad_token_id)
        batch["completion_mask"] = (batch.pop("labels") != IGNORED).long()
        return batch | media_of([e.get(side) for side in ("media", "rejected_media") for e in examples])

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        with self._timing_reference():
            loss = super().compute_loss(model, inputs, *args, **kwargs)
        for item in items_of(inputs.get(MEDIA, ())):
            item.kept.clear()  # or the device would hold a whole step's features
        return loss

    @contextmanager
    def _timing_reference(self) -> Iterator[None]:
        """TRL's loss makes both passes. The reference's is the one without gradients."""
        reference = causal_lm(self.scored_models[-1])
        with (
            reference.register_forward_pre_hook(
                lambda *_: None if torch.is_grad_enabled() else self.clock.start("reference")
            ),
            reference.register_forward_hook(lambda *_: None if torch.is_grad_enabled() else self.clock.stop()),
        ):
            yield

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The pairs are token ids already."""
        return dataset
