"""What the three trainers share: an optimizer step's examples are collected, cut into pieces and trained on.

The loader's micro-batches only say how large a pass may be. A piece's loss is TRL's mean over that piece, weighted
by its share of the global batch, so the update does not depend on the cuts.
"""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import Trainer, TrainerCallback
from trl.trainer.utils import identity, pad

from swiftrl.console import notice
from swiftrl.data.encode import IGNORED, Example
from swiftrl.data.media.inputs import KEYWORD as MEDIA
from swiftrl.data.media.inputs import Media
from swiftrl.model.load import causal_lm
from swiftrl.model.parts import Parts
from swiftrl.options.options import Options
from swiftrl.packing.attention import has_varlen
from swiftrl.packing.cuts import Shape, cut, grouped_order
from swiftrl.packing.hooks import PADDED, Packer, Packing
from swiftrl.packing.selfcheck import compute_dtype, safest_needed
from swiftrl.runs.clock import PhaseClock
from swiftrl.runs.meter import Meter
from swiftrl.trainers.rates import set_rates
from swiftrl.trainers.vision import Vision


class PieceTrainer(Trainer):
    """Goes before one of TRL's trainers in a class's bases. That class defines `shape` and `collate`."""

    def __init__(self, options: Options, vision: Vision | None = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.options, self.vision = options, vision
        # Loaders hand over plain examples. They are collated once the pieces are known.
        self.data_collator = vision.loader if vision else identity
        for parameter in self.model.parameters():
            if parameter.requires_grad and parameter.dtype == torch.float16:
                parameter.data = parameter.data.float()  # the loss scaler cannot unscale float16 gradients
        self.clock = PhaseClock(self._now)
        self.meters = {"train": Meter(), "eval": Meter()}
        self.add_callback(_OptimizerTimer(self.clock))
        self.packing = self._install_packing()
        self._waiting: list[Example] = []
        self._steps_since_log = 0

    def shape(self, example: Example) -> Shape:
        raise NotImplementedError

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        raise NotImplementedError

    def examples(self, batch: list[Example]) -> list[Example]:
        """What to train on, given a batch from the loader."""
        return [example for item in batch for example in item.get("pack", [item])]

    def training_step(self, model: Any, inputs: list[Example], num_items_in_batch: Any = None) -> Tensor:
        model.train()
        self._waiting += self._received(inputs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        examples, self._waiting = self._waiting, []
        self._steps_since_log += 1
        with self.clock.phase("train"):
            return self._run_pieces(model, examples)

    def prediction_step(
        self, model: Any, inputs: list[Example], *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None, None]:
        with torch.no_grad():
            return self._run_pieces(model, self._received(inputs)), None, None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # Evaluation has its own runtime metric, so its phases are dropped.
        seconds = self.clock.take()
        if "loss" in logs:
            logs |= self.meters["train"].take()
            logs |= {f"time/{name}": value / self._steps_since_log for name, value in seconds.items()}
        else:
            logs |= {f"eval_{name}": value for name, value in self.meters["eval"].take().items()}
        self._steps_since_log = 0
        super().log(logs, start_time)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        set_rates(optimizer, causal_lm(self.model), self.options, bool(self.vision))
        return optimizer

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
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
        # Load balancing is defined over a micro-batch, so those stay as the loader made them.
        as_loaded = self.aux_loss_enabled and not options.packing
        order = list(range(len(shapes))) if as_loaded else grouped_order(shapes)
        ranks = gather_object([[shapes[index] for index in order]])
        return order, cut(ranks, self.packing, batch_size, None if as_loaded else limit), ranks

    def _received(self, batch: list[Example]) -> list[Example]:
        if self.vision:
            self.vision.skips.add(skip for item in batch for row in item.get("pack", [item]) for skip in row["skips"])
        return self.examples(batch)

    def _run_pieces(self, model: Any, examples: list[Example]) -> Tensor:
        order, pieces, ranks = self.plan([self.shape(example) for example in examples])
        # Ranks average their gradients, so each weighs its pieces against the mean rank.
        units_a_rank = sum(shape.units for shapes in ranks for shape in shapes) / len(ranks)
        self.current_gradient_accumulation_steps = 1  # GRPO's loss divides by it
        total = torch.zeros((), device=self.args.device)
        for piece in pieces:
            share = sum(shape.units for shape in ranks[self.accelerator.process_index][piece]) / units_a_rank
            batch = self._prepare_input(self.collate([examples[index] for index in order[piece]]))
            with nullcontext() if piece is pieces[-1] else self.accelerator.no_sync(model):
                loss = self.compute_loss(model, batch) * share
                if self.model.training:
                    self.accelerator.backward(loss)
            total += loss.detach()
            live_units = sum(shape.units for shapes in ranks for shape in shapes[piece] if shape.live)
            self.meters[self.mode].add(self.take_trl_metrics(), live_units)
        return total

    def _install_packing(self) -> Packing:
        models = [model for model in (self.model, getattr(self, "ref_model", None)) if model is not None]
        packers = [Packer(causal_lm(model)) for model in models]
        picture = self.vision.attach([packer.model for packer in packers], self.options) if self.vision else None
        if self.vision and Parts(packers[0].model).training() != {"llm"} and self.accelerator.ddp_handler:
            # A pass of plain text leaves the vision parts without gradients, and DDP would wait for those.
            self.accelerator.ddp_handler.find_unused_parameters = True
        with self.accelerator.autocast():
            varlen = has_varlen(self.args.device, compute_dtype(self.model))
            wanted = Packing(True, self.options.share_prefix, varlen, bool(picture))
            wanted = wanted if self.options.padding_free else PADDED
            verdict = safest_needed(packers[0], wanted, getattr(self, "temperature", 1.0), picture)
        # Ranks must cut alike, so the most cautious one decides.
        packing, reason = min(gather_object([verdict]), key=lambda verdict: verdict[0])
        if reason:
            notice(f'this model cannot take the path "{wanted}": {reason}. Falling back to "{packing}".')
        for packer in packers:
            packer.use(packing)
        return packing

    def _now(self) -> float:
        if self.args.device.type == "cuda":
            torch.cuda.synchronize()  # or a phase's queued kernels would be charged to the next
        return time.perf_counter()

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


class _OptimizerTimer(TrainerCallback):
    def __init__(self, clock: PhaseClock) -> None:
        self.clock = clock

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.clock.start("optimizer")

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.clock.stop()
