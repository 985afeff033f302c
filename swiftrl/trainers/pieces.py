"""What all trainers share: an optimizer step's examples are collected, cut into pieces and trained on.

A piece is one micro-batch, of up to the run's token budget. Its loss is the mean over that piece, weighted
by its share of the global batch, so the update does not depend on the cuts.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from trl.models.utils import prepare_deepspeed
from trl.trainer.utils import add_fused_lm_head, identity

from swiftrl import ranks
from swiftrl.data.encode import Example
from swiftrl.data.media.inputs import KEYWORD as MEDIA
from swiftrl.errors import require
from swiftrl.model.checkpointing import set_checkpointing
from swiftrl.model.load import causal_lm
from swiftrl.model.oom import is_oom, release_memory
from swiftrl.model.token_rows import expose_head_bias
from swiftrl.options.options import Options
from swiftrl.packing.balance import balanced
from swiftrl.packing.cuts import Shape, cut, grouped_order
from swiftrl.packing.media import items_of
from swiftrl.rollout.offload import CpuOffloader
from swiftrl.runs.checkpoints import read_record
from swiftrl.runs.memory import PeakMemory
from swiftrl.runs.meter import Meter
from swiftrl.runs.timing import Timing
from swiftrl.trainers.batches import Batch
from swiftrl.trainers.evaluation import evened_out, held_out_loader
from swiftrl.trainers.guard import Guard
from swiftrl.trainers.half_precision import keep_small_updates
from swiftrl.trainers.loading import Collator, Load
from swiftrl.trainers.measures import add_means
from swiftrl.trainers.paths import install_packing
from swiftrl.trainers.rates import GroupSettings, apply_settings, rates_of, set_rates, settings_of
from swiftrl.trainers.saving import SavingTrainer
from swiftrl.trainers.vision import Vision
from swiftrl.trainers.zero import Zero

Result = TypeVar("Result")


class PieceTrainer(SavingTrainer):
    """Goes before one of TRL's trainers in a class's bases. That class defines `shape` and `collate`."""

    def __init__(
        self, options: Options, peak_memory: PeakMemory, vision: Vision | None = None, **arguments: Any
    ) -> None:
        super().__init__(options, **arguments)
        self.vision, self.guard = vision, Guard(self.folder)
        # Loaders hand over plain examples. They are collated once the pieces are known.
        self.load_rows: Load = vision.loader if vision else identity
        self.data_collator = Collator(self.load_rows)
        self.widen(self.model)
        expose_head_bias(self.model)
        self.timing = Timing(options, peak_memory)
        self.clock = self.timing.clock
        self.meters = {"train": Meter(), "eval": Meter()}
        self.add_callback(self.timing)
        self.zero: Zero | None = None
        self.strangers: list[Any] = []  # the scored models that did not start from the policy's weights
        self.resting = CpuOffloader(self.args.device, self.clock)
        self.step_down: Callable[[], bool] = lambda: False  # after an OOM: whether there was a leaner setting to take
        self._waiting: list[list[Example]] = []
        self.is_replicated = False  # whether all ranks are evaluating the same rows
        self._group_settings: list[GroupSettings] = []  # empty if DeepSpeed builds the optimizer from its config

    def settle(self) -> None:
        """Run the self-checks, and choose the paths. Under DeepSpeed the model cannot run until training begins."""
        if self.options.deepspeed:
            self.zero = Zero(self.model_wrapped, self.model)
        self.packing = install_packing(self)

    def use_checkpointing(self, on: bool) -> None:
        set_checkpointing(self.model, on, self.options.gradient_checkpointing_kwargs)

    def trial_loss(self, rows: Batch) -> Tensor:
        """A loss that takes the memory of the real one, and makes no collective call."""
        return self.model(**rows, fused_lm_head=True).log_probs.mean()

    def close(self) -> None:
        """Once everything is saved."""
        if torch.distributed.is_initialized():
            self.accelerator.end_training()

    def widen(self, model: Any) -> None:
        for parameter in () if self.options.deepspeed else model.parameters():
            if parameter.requires_grad and parameter.dtype == torch.float16:
                parameter.data = parameter.data.float()  # the loss scaler cannot unscale float16 gradients

    def adopt(self, model: Any) -> Any:
        """A frozen model, ready to be scored as the policy is."""
        add_fused_lm_head(model, self.head_temperature)
        self.strangers.append(model)
        if self.options.deepspeed:
            return prepare_deepspeed(model, self.accelerator)
        return self.accelerator.prepare_model(model, evaluation_mode=True)

    @property
    def head_temperature(self) -> float:
        return self.options.temperature if self.options.has_rewards else 1.0

    @property
    def scored_models(self) -> list[Any]:
        """The policy, then the other models that read its rows."""
        return [model for model in (self.model, getattr(self, "ref_model", None)) if model is not None]

    @property
    def engines(self) -> list[Any]:
        """What calls each of those through DeepSpeed."""
        return [self.model_wrapped, *self.scored_models[1:]]

    @property
    def pad_id(self) -> int:
        return int(self.processing_class.pad_token_id)

    @property
    def meter(self) -> Meter:
        return self.meters[self.mode]

    def shape(self, example: Example) -> Shape:
        raise NotImplementedError

    def collate(self, examples: list[Example]) -> Batch:
        raise NotImplementedError

    def examples(self, batch: list[Example]) -> list[Example]:
        """What to train on, given a batch from the loader."""
        return [example for item in batch for example in item.get("pack", [item])]

    def step_examples(self, batches: list[list[Example]]) -> list[Example]:
        """A trainer's chance to complete the examples, once it has all of a step's micro-batches."""
        return [example for batch in batches for example in batch]

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        if complaint := self.guard.complaint:
            self.stop(2, f"error: {complaint}")
        if not self.may_step():
            return [], None
        self.timing.begin_step()
        with self.clock.phase("data"):
            return self.fetch(epoch_iterator, num_batches), None

    def fetch(self, batches: Iterator[Any], count: int) -> list[Any]:
        return list(islice(batches, count))

    def training_step(self, model: Any, inputs: list[Example], num_items_in_batch: Any = None) -> Tensor:
        model.train()
        self._waiting.append(self.examples(self.received(inputs)))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._waiting = self._waiting, []
        examples = self.step_examples(batches)
        self.wait_for_ranks()
        sizes = list(map(len, batches)) if self.options.micro_batch_term else None

        def train() -> Tensor:
            with self.clock.phase("train"):
                return self.run_pieces(model, examples if sizes else self._balanced(examples), sizes)

        loss = self._retrying_after_oom(train)
        if self.zero:
            with self.clock.phase("optimizer"):
                self.guard.conclude(self.state.global_step + 1, self.zero.step(), scaling=self.args.fp16)
        return loss

    def _retrying_after_oom(self, passes: Callable[[], Result]) -> Result:
        """Only for one process without DeepSpeed: other ranks would be waiting in the middle of the failed pass."""
        while True:
            meters, tokens = {mode: meter.copy() for mode, meter in self.meters.items()}, self.timing.tokens
            try:
                return passes()
            except (RuntimeError, MemoryError) as error:
                if not is_oom(error) or self.zero or ranks.several() or not self.step_down():
                    raise
            self.meters, self.timing.tokens, self.clock.failed_in = meters, tokens, None
            self._metrics[self.mode].clear()
            self.policy.zero_grad()
            release_memory()

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """transformers calls it just before the optimizer, which leaves a weight without a gradient alone."""
        norm = super()._get_grad_norm(model, grad_norm)
        if not self.zero:
            finite, scaler = bool(torch.as_tensor(norm).isfinite()), self.accelerator.scaler
            if not finite:
                model.zero_grad()
            self.guard.conclude(
                self.state.global_step + 1, finite, bool(not finite and scaler and scaler.get_scale() > 1)
            )
        return norm

    @property
    def eval_rows(self) -> int:
        """Held-out rows in a rank's batch."""
        return int(self.options.per_device_eval_batch_size)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        load = self.vision.loader.without_spares() if self.vision else identity
        return held_out_loader(rows, load, self.eval_rows, self.accelerator.process_index, self.options)

    def prediction_step(self, model: Any, inputs: list[Example], *args: Any, **kwargs: Any) -> tuple[None, None, None]:
        """The loss goes to the meter, like the other metrics."""
        readable = [row for row in self.received(inputs) if not row.get("is_unreadable")]
        for rows, is_replicated in evened_out(readable, self.eval_rows):
            self.is_replicated, self.meter.scale = is_replicated, 1 / self.options.world_size if is_replicated else 1.0
            self._evaluate_rows(model, rows)
        self.is_replicated = False
        return None, None, None

    @torch.no_grad()
    def _evaluate_rows(self, model: Any, rows: list[Example]) -> None:
        examples = self.step_examples([self.examples(rows)])
        # A term that is defined over a micro-batch is taken row by row, so that no batch size changes it.
        sizes = [1] * len(examples) if self.options.micro_batch_term else None
        loss = self._retrying_after_oom(lambda: self.run_pieces(model, examples, sizes))
        units = sum(gather_object([sum(self.shape(example).units for example in examples)]))
        self.meter.add({"loss": self.accelerator.reduce(loss, "mean").item()}, units)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self.meters["train"].take() | self.timing.take()
        else:
            measured = self.meters["eval"].take()
            require(
                measured or "eval_runtime" not in logs,
                "no held-out row can be read any more. Check that their media are still there, and resume.",
            )
            logs |= {f"eval_{name}": value for name, value in measured.items()}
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
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new:
            set_rates(optimizer, self.learning_rates(), self.options.learning_rate)
            self._group_settings = settings_of(optimizer)
        if is_new and not self.options.deepspeed:
            keep_small_updates(optimizer, lambda: (self.args.seed, self.state.global_step))
        return optimizer

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """A checkpoint also holds the learning rates, the betas and the weight decay of the command that wrote it."""
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint:
            stored = read_record(Path(checkpoint, "args.json")).get("learning_rate")
            apply_settings(self.lr_scheduler, self._group_settings, self.options, stored)

    def learning_rates(self) -> dict[Any, float]:
        return rates_of(causal_lm(self.model), self.options, bool(self.vision), self.options.learning_rate)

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

    def plan(
        self, shapes: Sequence[Shape], sizes: list[int] | None = None
    ) -> tuple[list[int], list[slice], list[list[Shape]]]:
        """The order of this rank's examples, the pieces of that order, and every rank's shapes in its own order.

        With `sizes`, the pieces are the loader's micro-batches.
        """
        if sizes:
            pieces = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
            return list(range(len(shapes))), pieces, gather_object([list(shapes)])
        options, training = self.options, self.model.training
        batch_size = options.per_device_train_batch_size if training else options.per_device_eval_batch_size
        order = grouped_order(shapes)
        hands = gather_object([[shapes[index] for index in order]])
        return order, cut(hands, self.packing, batch_size, self.token_budget(training)), hands

    def token_budget(self, training: bool) -> int | None:
        options = self.options
        if options.packing and training and not options.max_tokens_per_micro_batch:
            return options.per_device_train_batch_size * (options.packing_length or 0) or None
        return options.max_tokens_per_micro_batch

    def scored(self, examples: list[Example], score: Callable[[Batch], Iterable[Any]]) -> list[Any]:
        """What `score` gives for each example, in passes without gradients. A dead example may get None."""
        return self._retrying_after_oom(lambda: self._scored(examples, score))

    def _scored(self, examples: list[Example], score: Callable[[Batch], Iterable[Any]]) -> list[Any]:
        order, pieces, _ = self.plan(list(map(self.shape, examples)))
        results: dict[int, Any] = {}
        with self.clock.phase("reference"), torch.no_grad(), self.accelerator.autocast():
            for piece in pieces:
                batch = self._batch(examples, order[piece])
                results.update(zip(order[piece], score(batch), strict=True))
        self.wait_for_ranks()
        return [results.get(index) for index in range(len(examples))]

    def _batch(self, examples: list[Example], places: list[int]) -> Batch:
        """Under DeepSpeed, transformers' own move would round stored log-probabilities to half precision."""
        return dict(send_to_device(self.collate([examples[place] for place in places]), self.args.device))

    def received(self, batch: list[Example]) -> list[Example]:
        if self.vision:
            self.vision.skips.add(skip for item in batch for row in item.get("pack", [item]) for skip in row["skips"])
        return batch

    def _balanced(self, examples: list[Example]) -> list[Example]:
        if not ranks.several() or self.aux_loss_enabled:
            return examples
        return ranks.redistribute(examples, balanced(gather_object([list(map(self.shape, examples))]), self.packing))

    def run_pieces(self, model: Any, examples: list[Example], sizes: list[int] | None, final: bool = True) -> Tensor:
        """Their loss, and in training its gradients. Unless these are the step's `final` ones, more must follow."""
        order, pieces, hands = self.plan(list(map(self.shape, examples)), sizes)
        self.timing.tokens += sum(shape.tokens for shapes in hands for shape in shapes)
        # Ranks average their gradients, so each weighs its pieces against the mean rank.
        units_a_rank = max(1, sum(shape.units for shapes in hands for shape in shapes)) / len(hands)
        total = torch.zeros((), device=self.args.device)
        for piece in pieces:
            share = sum(shape.units for shape in hands[self.accelerator.process_index][piece]) / units_a_rank
            batch = self._batch(examples, order[piece])
            own = [examples[place] for place in order[piece]]
            total += self._run_piece(model, batch, own, share, last=final and piece is pieces[-1])
            live_units = sum(shape.units for shapes in hands for shape in shapes[piece] if shape.live)
            self.meter.add(self.take_trl_metrics(), live_units)
            self.release_features(batch)
        return total

    def release_features(self, batch: Batch) -> None:
        """Drop the cached vision features of a micro-batch, or the device would hold a whole step's."""
        for item in items_of(batch.get(MEDIA, ())):
            item.kept.clear()

    def forward(self, model: Any, batch: Batch) -> tuple[Any, Tensor | float]:
        """For a loss of our own: the tokens' scores, and the term that balances a mixture's experts."""
        routed = {"output_router_logits": True} if self.aux_loss_enabled else {}
        with self.accelerator.autocast():
            output = model(**batch, **routed, fused_lm_head=True)
        if not routed:
            return output, 0.0
        add_means(self.meter, {"aux_loss": output.aux_loss})
        return output, self.options.router_aux_loss_coef * output.aux_loss

    def _run_piece(self, model: Any, batch: Batch, examples: list[Example], share: float, last: bool) -> Tensor:
        with nullcontext() if last or self.zero else self.accelerator.no_sync(model):
            # The losses gather their metrics straight after the forward pass.
            with causal_lm(self.model).register_forward_hook(self.wait_for_ranks):
                loss = self.compute_loss(model, batch) * share
            if self.model.training and self.zero:
                self.zero.backward(self.guard.watched(loss, examples), last)
            elif self.model.training:
                self.accelerator.backward(self.guard.watched(loss, examples))
        return loss.detach()

    def _send_telemetry(self) -> None:
        """TRL would report the run to the hub."""

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL would write a README into the run folder at every save."""
