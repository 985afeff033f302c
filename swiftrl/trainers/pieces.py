"""What the three trainers share: an optimizer step's examples are collected, cut into pieces and trained on.

The loader's micro-batches only say how large a pass may be. A piece's loss is TRL's mean over that piece, weighted
by its share of the global batch, so the update does not depend on the cuts.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import Trainer
from trl.trainer.utils import identity, pad

from swiftrl import ranks
from swiftrl.data.encode import IGNORED, Example
from swiftrl.data.media.inputs import KEYWORD as MEDIA
from swiftrl.data.media.inputs import Media
from swiftrl.model.load import causal_lm
from swiftrl.options.options import Options
from swiftrl.packing.balance import balanced
from swiftrl.packing.cuts import Shape, cut, grouped_order
from swiftrl.runs.meter import Meter
from swiftrl.runs.timing import Timing
from swiftrl.trainers.paths import install_packing
from swiftrl.trainers.rates import set_rates
from swiftrl.trainers.vision import Vision
from swiftrl.trainers.zero import Zero


class PieceTrainer(Trainer):
    """Goes before one of TRL's trainers in a class's bases. That class defines `shape` and `collate`."""

    def __init__(self, options: Options, vision: Vision | None = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.options, self.vision = options, vision
        # Loaders hand over plain examples. They are collated once the pieces are known.
        self.data_collator = vision.loader if vision else identity
        for parameter in () if options.deepspeed else self.model.parameters():
            if parameter.requires_grad and parameter.dtype == torch.float16:
                parameter.data = parameter.data.float()  # the loss scaler cannot unscale float16 gradients
        self.timing = Timing(options, self.args.device)
        self.clock = self.timing.clock
        self.meters = {"train": Meter(), "eval": Meter()}
        self.add_callback(self.timing)
        self.zero: Zero | None = None
        self._waiting: list[Example] = []

    def settle(self) -> None:
        """Run the self-checks, and choose the paths. Under DeepSpeed the model cannot run until training begins."""
        if self.options.deepspeed:
            self.zero = Zero(self.model_wrapped, self.scored_models[1:])
        self.packing = install_packing(self)

    def close(self) -> None:
        """Once everything is saved."""
        if torch.distributed.is_initialized():
            self.accelerator.end_training()

    @property
    def scored_models(self) -> list[Any]:
        """The policy, then any reference model."""
        return [model for model in (self.model, getattr(self, "ref_model", None)) if model is not None]

    def shape(self, example: Example) -> Shape:
        raise NotImplementedError

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        raise NotImplementedError

    def examples(self, batch: list[Example]) -> list[Example]:
        """What to train on, given a batch from the loader."""
        return [example for item in batch for example in item.get("pack", [item])]

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        self.timing.begin_step()
        with self.clock.phase("data"):
            return self.fetch(epoch_iterator, num_batches), None

    def fetch(self, batches: Iterator[Any], count: int) -> list[Any]:
        return list(islice(batches, count))

    def training_step(self, model: Any, inputs: list[Example], num_items_in_batch: Any = None) -> Tensor:
        model.train()
        self._waiting += self._received(inputs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        examples, self._waiting = self._waiting, []
        self.wait_for_ranks()
        with self.clock.phase("train"):
            return self._run_pieces(model, self._balanced(examples))

    def prediction_step(
        self, model: Any, inputs: list[Example], *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None, None]:
        with torch.no_grad():
            return self._run_pieces(model, self._received(inputs)), None, None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self.meters["train"].take() | self.timing.take()
        else:
            logs |= {f"eval_{name}": value for name, value in self.meters["eval"].take().items()}
        self.review(logs)
        super().log(logs, start_time)

    def review(self, logs: dict[str, float]) -> None:
        """A trainer's last look at a log row."""

    def wait_for_ranks(self, *hook_arguments: Any) -> None:
        """Call it where ranks are about to meet anyway, so that the wait is not charged to another phase."""
        if ranks.several():
            with self.clock.phase("wait"):
                ranks.meet()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        set_rates(optimizer, causal_lm(self.model), self.options, bool(self.vision))
        return optimizer

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self.zero or self.zero.shards_weights:
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save:
            self._save(output_dir)  # accelerate would clone each tensor first, and so store a tied head twice
        if self.vision and self.args.should_save:
            self.vision.loader.processing.processor.save_pretrained(output_dir or self.args.output_dir)

    @property
    def mode(self) -> str:
        return "train" if self.model.training else "eval"

    def take_trl_metrics(self) -> dict[str, float]:
        """Take what TRL has just measured, before it averages pieces of unequal size as equals."""
        measured = {name: values[-1] for name, values in self._metrics[self.mode].items()}
        self._metrics[self.mode].clear()
        if "mean_token_accuracy" in measured:
            measured["token_acc"] = measured.pop("mean_token_accuracy")
        return measured

    def plan(self, shapes: Sequence[Shape]) -> tuple[list[int], list[slice], list[list[Shape]]]:
        """The order of this rank's examples, the pieces of that order, and every rank's shapes in its own order."""
        options, training = self.options, self.model.training
        batch_size = options.per_device_train_batch_size if training else options.per_device_eval_batch_size
        limit = options.max_tokens_per_micro_batch
        if options.packing and training and not limit:
            limit = batch_size * (options.packing_length or 0) or None
        order = list(range(len(shapes))) if self._as_loaded else grouped_order(shapes)
        hands = gather_object([[shapes[index] for index in order]])
        return order, cut(hands, self.packing, batch_size, None if self._as_loaded else limit), hands

    @property
    def _as_loaded(self) -> bool:
        """Load balancing is defined over a micro-batch, so those stay as the loader made them."""
        return self.aux_loss_enabled and not self.options.packing

    def _received(self, batch: list[Example]) -> list[Example]:
        if self.vision:
            self.vision.skips.add(skip for item in batch for row in item.get("pack", [item]) for skip in row["skips"])
        return self.examples(batch)

    def _balanced(self, examples: list[Example]) -> list[Example]:
        if not ranks.several() or self.aux_loss_enabled:
            return examples
        return ranks.redeal(examples, balanced(gather_object([list(map(self.shape, examples))]), self.packing))

    def _run_pieces(self, model: Any, examples: list[Example]) -> Tensor:
        order, pieces, hands = self.plan([self.shape(example) for example in examples])
        self.timing.tokens += sum(shape.tokens for shapes in hands for shape in shapes)
        # Ranks average their gradients, so each weighs its pieces against the mean rank.
        units_a_rank = sum(shape.units for shapes in hands for shape in shapes) / len(hands)
        self.current_gradient_accumulation_steps = 1  # GRPO's loss divides by it
        total = torch.zeros((), device=self.args.device)
        for piece in pieces:
            share = sum(shape.units for shape in hands[self.accelerator.process_index][piece]) / units_a_rank
            batch = self._prepare_input(self.collate([examples[index] for index in order[piece]]))
            total += self._run_piece(model, batch, share, last=piece is pieces[-1])
            live_units = sum(shape.units for shapes in hands for shape in shapes[piece] if shape.live)
            self.meters[self.mode].add(self.take_trl_metrics(), live_units)
        if self.zero and self.model.training:
            with self.clock.phase("optimizer"):
                self.zero.step()
        return total

    def _run_piece(self, model: Any, batch: dict[str, Any], share: float, last: bool) -> Tensor:
        with nullcontext() if last or self.zero else self.accelerator.no_sync(model):
            # TRL's losses gather their metrics straight after the forward pass.
            with causal_lm(self.model).register_forward_hook(self.wait_for_ranks):
                loss = self.compute_loss(model, batch) * share
            if self.model.training and self.zero:
                self.zero.backward(loss, last)
            elif self.model.training:
                self.accelerator.backward(loss)
        return loss.detach()

    def _send_telemetry(self) -> None:
        """TRL would report the run to the hub."""

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL would write a README into the run folder at every save."""


def first_target(labels: list[int]) -> int:
    return next((index for index, label in enumerate(labels) if label != IGNORED), len(labels))


def shared_prompt(ids: list[int], labels: list[int], media: Media | None) -> list[int]:
    """What other rows could share: all before the first target, unless media come after that."""
    start = first_target(labels)
    return [] if media and media.end > start else ids[:start]


def media_of(shown: list[Media | None]) -> dict[str, Any]:
    return {MEDIA: shown} if any(shown) else {}


def labelled_batch(rows: list[tuple[list[int], list[int]]], pad_id: int) -> dict[str, Any]:
    """Rows of ids and labels, padded on the right."""
    ids = [torch.tensor(row) for row, _ in rows]
    return {
        "input_ids": pad(ids, pad_id),
        "attention_mask": pad([torch.ones_like(row) for row in ids]),
        "labels": pad([torch.tensor(labels) for _, labels in rows], IGNORED),
    }
