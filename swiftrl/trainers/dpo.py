"""Direct preference optimisation: a pair is a group of two. The losses are TRL's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from tqdm import trange
from trl import DPOTrainer

from swiftrl.console import is_first_rank
from swiftrl.data.encode import IGNORED, Example
from swiftrl.model.load import causal_lm
from swiftrl.options.options import Options
from swiftrl.packing.cuts import Shape
from swiftrl.trainers.batches import Batch, pair_shape, row_batch, sides
from swiftrl.trainers.measures import add_means
from swiftrl.trainers.pieces import PieceTrainer
from swiftrl.trainers.reference import Reference


class DpoTrainer(PieceTrainer, DPOTrainer):
    def __init__(self, options: Options, reference: Any = None, **arguments: Any) -> None:
        super().__init__(options, ref_model=reference, **arguments)
        self.strangers += [] if reference is None else [reference]
        self.reference = Reference(self)
        self._known: dict[int, list[float]] = {}  # the reference's scores of each pair, if they are precomputed

    def settle(self) -> None:
        super().settle()
        if self.options.precompute_ref_log_probs and self.options.method == "dpo":
            self._precompute()

    def shape(self, example: Example) -> Shape:
        return pair_shape(example)

    def collate(self, examples: list[Example]) -> Batch:
        """TRL's own collator could not leave a tool's reply unscored."""
        batch = row_batch(sides(examples), self.pad_id)
        batch["completion_mask"] = (batch.pop("labels") != IGNORED).long()
        if self._known:
            scores = torch.tensor([self._known[_identity(example)] for example in examples])
            batch["ref_chosen_logps"], batch["ref_rejected_logps"] = scores.T
        return batch

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        with self._watching() as outputs, self.accelerator.autocast():
            loss = super().compute_loss(model, inputs, *args, **kwargs)
        if "sft" in self.loss_types:
            add_means(self.meter, {"nll_loss": -outputs[0].log_probs.chunk(2)[0]}, outputs[0].label_mask.chunk(2)[0])
        return loss

    @contextmanager
    def _watching(self) -> Iterator[list[Any]]:
        """TRL's loss makes both passes: the policy's, whose output is kept, then the reference's, which is timed."""
        outputs: list[Any] = []
        policy, reference = causal_lm(self.model), causal_lm(self.scored_models[-1])
        with (
            policy.register_forward_hook(lambda module, arguments, output: outputs.append(output)),
            reference.register_forward_pre_hook(
                lambda *_: None if torch.is_grad_enabled() else self.clock.start("reference")
            ),
            reference.register_forward_hook(lambda *_: None if torch.is_grad_enabled() else self.clock.stop()),
        ):
            yield outputs

    def _precompute(self) -> None:
        def score(batch: Batch) -> list[list[float]]:
            return torch.stack(self.compute_ref_log_probs(self.scored_models[-1], batch), dim=1).tolist()

        rank, world = self.accelerator.process_index, self.options.world_size
        size = self.options.per_device_train_batch_size * self.options.gradient_accumulation_steps
        known: dict[int, list[float]] = {}
        hidden = None if is_first_rank() and not self.options.disable_tqdm else True
        self.model.eval()
        for rows in filter(None, (self.train_dataset, self.eval_dataset)):
            for start in trange(
                0, len(rows), size * world, desc="Scoring by the reference", leave=False, disable=hidden
            ):
                # Ranks must have equally many rows, so the last ones wrap around.
                places = [(start + rank + index * world) % len(rows) for index in range(min(size, len(rows)))]
                examples = self.examples(self.received(self.load_rows([rows[place] for place in places])))
                known.update(zip(map(_identity, examples), self.scored(examples, score), strict=True))
        self._known = dict(gather_object(list(known.items())))
        self.precompute_ref_logps = True
        self.reference.free()

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The pairs are token ids already."""
        return dataset


def _identity(pair: Example) -> int:
    """Equal on all ranks, since only integers are hashed."""
    rows = sides([pair])
    return hash(tuple((*row["input_ids"], *row["labels"], row["media"].key if row["media"] else 0) for row in rows))
