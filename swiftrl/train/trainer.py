"""Where swiftrl attaches to transformers' Trainer. Every override of its methods, private ones too, is in this file.

TRL's constructors set up the adapters, the reference and DeepSpeed. The Trainer keeps the loop over epochs and steps,
the optimizer and its files. The loader, the step and the loss are ours.
"""

import copy
import math
import signal
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import (
    EarlyStoppingCallback,
    PreTrainedModel,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    set_seed,
)
from transformers.trainer import SCHEDULER_NAME
from trl import DPOTrainer, SFTTrainer

from swiftrl import checkpoints
from swiftrl.data.encode import Example
from swiftrl.data.loaded import LoadedRow, without_media
from swiftrl.distributed import collectives
from swiftrl.distributed.backend import Backend
from swiftrl.distributed.fsdp import FsdpBackend
from swiftrl.distributed.mesh import Mesh, Meshes
from swiftrl.distributed.split_layers import SplitLayersBackend, skip_input_check
from swiftrl.distributed.zero import ZeroBackend
from swiftrl.errors import Stopped, did_you_mean, require
from swiftrl.model.load import causal_lm
from swiftrl.model.score_head import save_as_classifier
from swiftrl.model.source import ModelSource
from swiftrl.model.token_rows import expose_head_bias
from swiftrl.options.options import Options
from swiftrl.runs.context import RunContext, StopTraining
from swiftrl.runs.folder import RunFolder
from swiftrl.runs.signals import StopRequest
from swiftrl.runs.timing import Timing
from swiftrl.seeds import seeded
from swiftrl.train import loading, rates
from swiftrl.train.checkpoints import Checkpointer, whole_weights
from swiftrl.train.config import projector_classes
from swiftrl.train.data_order import Step
from swiftrl.train.generated_scores import GeneratedScores
from swiftrl.train.guard import NonFiniteGuard
from swiftrl.train.half_precision import keep_small_updates
from swiftrl.train.method import Method
from swiftrl.train.muon import build_muon
from swiftrl.train.plugins import build_plugins
from swiftrl.train.runner import ModelRunner, Models
from swiftrl.train.setup import can_keep_prefixes, choose_forward_mode
from swiftrl.train.step import evaluation_step, train_step
from swiftrl.train.vision import Vision


class Seeds(TrainerCallback):
    """Random numbers follow from the epoch or the step, whatever was evaluated, saved or resumed before."""

    def __init__(self, rank: int) -> None:
        self.rank = rank  # equal on the ranks that split a layer, since they must drop out the same activations

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        set_seed(seeded((args.seed, int(state.epoch or 0))).getrandbits(32))

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        set_seed(seeded((args.seed, state.global_step, self.rank)).getrandbits(32))


class StepMixin(Trainer):
    """It goes before one of TRL's trainers in a class's bases."""

    model: PreTrainedModel
    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self,
        options: Options,
        source: ModelSource,
        vision: Vision | None,
        timing: Timing,
        build_method: Callable[[ModelRunner], Method[Any]],
        **arguments: object,
    ) -> None:
        self.options = options
        reference = None if options.trl_prepares_reference else arguments.pop("ref_model", None)
        super().__init__(**arguments)
        self.timing = timing
        self.folder = RunFolder(Path(self.args.output_dir))
        meshes = Meshes.of_all_ranks(options.sequence_parallel_size, options.deepspeed_autotp_size, options.ddp_timeout)
        self.context = RunContext(
            options, Mesh.of_all_ranks(), meshes, self.args.device, timing.clock, self.accelerator.autocast,
            lambda: self.state,
        )  # fmt: skip
        if options.fsdp and options.resume_from_checkpoint and options.has_adapters:
            super()._load_from_checkpoint(options.resume_from_checkpoint)
        backend = self._backend()
        backend.prepare_trained(self.model)
        expose_head_bias(self.model)
        models = Models(self.model, self.model, self.ref_model if options.trl_prepares_reference else None)
        if isinstance(reference, nn.Module):
            models.reference = backend.prepare_frozen(reference)
        if models.reference is not None and options.names_reference:
            models.independent.append(causal_lm(models.reference))
        self.runner = ModelRunner(self.context, source, models, backend, vision)
        self.runner.optimizer = lambda: self.optimizer
        self.method = build_method(self.runner)
        self.method.plugin_loss, self.method.plugin_metrics, self._optimizer_plugin = (
            next(iter(build_plugins(flag, options, self)), None) for flag in ("loss_type", "eval_metric", "optimizer")
        )
        self.checkpointer = Checkpointer(self.folder, self.method, self.args.should_save)
        self.guard = NonFiniteGuard(self.folder, self.context.mesh)
        self.stop_request = StopRequest()
        self.loader = loading.TrainingLoader(
            self.train_dataset, self.runner.load_rows, options, self.context.loading_mesh
        )
        for callback in (
            Seeds(self.args.process_index // options.deepspeed_autotp_size),
            timing,
            self.loader.order,
            *self.method.callbacks,
            *build_plugins("callbacks", options, self),
        ):
            self.add_callback(callback)
        self.generated_scores: GeneratedScores | None = None  # from the start of training on, if the flags ask for any
        self._eval_labels: Iterator[str] = iter(())  # of each held-out batch's data set, if there are several
        self._has_read_eval_rows = False  # in the latest evaluation; GRPO may score rows and still have no loss
        self._has_ended = False  # true if the checkpoint that it resumes from is the end of its run
        self._group_settings: list[rates.GroupSettings] = []  # empty if DeepSpeed builds the optimizer from its config

    def _backend(self) -> Backend:
        if self.options.fsdp:
            return FsdpBackend(self.accelerator, self.model, self.options)
        if self.options.splits_layers:
            return SplitLayersBackend(self.accelerator, self.model)
        return (ZeroBackend if self.options.deepspeed else Backend)(self.accelerator, self.model)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The backend does that. Under FSDP2 the whole model may not fit."""

    def setup(self) -> None:
        """Run the parity check and start the engine. Under DeepSpeed the model cannot run until training begins."""
        self.runner.backend.start(self.model_wrapped)
        for engine in (self.model_wrapped, self.runner.models.reference):
            skip_input_check(engine)
        self.runner.mode = choose_forward_mode(self.runner, self.model_wrapped)
        self.runner.keeps_prefixes = can_keep_prefixes(self.runner)
        self.method.setup()

    def close(self) -> None:
        """Call it once everything is saved."""
        if self.generated_scores:
            self.generated_scores.close()
        self.method.close()
        self.loader.close()
        if torch.distributed.is_initialized():
            self.accelerator.end_training()

    # The step

    def get_train_dataloader(self) -> DataLoader[Step[Example]]:
        return self.loader.steps

    def get_batch_samples(
        self, epoch: Iterator[Step[object]], count: int, device: torch.device
    ) -> tuple[list[Step[LoadedRow]], None]:
        """This runs between two steps, where a run can stop and be resumed exactly."""
        if reason := self.guard.reason_to_stop:
            self._stop(2, f"error: {reason}")
        if self._has_ended:
            self.control.should_training_stop = True
            return [], None
        if number := collectives.all_reduce_max(self.stop_request.number):
            self._stop(128 + number, f"stopped by {signal.Signals(number).name} after step {self.state.global_step}.")
        self.timing.begin_step()
        with self.context.clock.phase("data"):
            step = self.loader.next_step(epoch)
        return [step] if step else [], None

    def training_step(self, model: nn.Module, step: Step[LoadedRow], num_items_in_batch: None = None) -> Tensor:
        model.train()
        if hasattr(self.optimizer, "train"):  # a schedule-free optimizer has other weights for evaluation
            self.optimizer.train()
        if (every := self.options.torch_empty_cache_steps) and self.state.global_step % every == 0:
            torch.cuda.empty_cache()
        self.runner.report_skips(step.rows)
        try:
            result = train_step(self.method, model, step, self.guard)
        except StopTraining as reason:
            self._stop(2, f"error: {reason}")
        self.timing.tokens = result.tokens
        if not self.options.has_rewards:  # a rollout's tokens are counted once, when it is sampled
            self.state.num_input_tokens_seen += result.tokens
            self.context.meter.add({"num_tokens": self.state.num_input_tokens_seen}, 1)
        return result.loss

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        if isinstance(backend := self.runner.backend, FsdpBackend):
            return backend.clip_gradients(model, self.args.max_grad_norm)
        return super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor | float:
        """The Trainer calls it just before the optimizer, so gradients that are not finite are dropped here."""
        if self.options.fsdp and grad_norm is None:
            grad_norm = self._clip_grad_norm(model)
        norm = super()._get_grad_norm(model, grad_norm)
        if not self.runner.backend.steps_optimizer:
            is_finite, scaler = bool(torch.as_tensor(norm).isfinite()), self.accelerator.scaler
            if not is_finite:
                model.zero_grad()  # the optimizer skips a weight that has no gradient
            can_rescale = not is_finite and scaler is not None and scaler.get_scale() > 1
            self.guard.end_step(self.state.global_step + 1, is_finite, can_rescale)
        return norm

    def floating_point_ops(self, step: Step[LoadedRow]) -> int:
        """The Trainer's estimate needs a padded batch."""
        return 0

    def _stop(self, code: int, cause: str) -> NoReturn:
        """Save and end the run. Every rank must call it, before any of a step's gradients exist."""
        if self.state.global_step > self.checkpointer.resumable_step:
            self.args.save_only_model = False
            self._save_checkpoint(self.model_wrapped, None)
        collectives.barrier()
        raise Stopped(code, f"{cause}\n{self.checkpointer.how_to_resume()}") from None

    # Evaluation and logs

    def evaluate(self, *args: object, **kwargs: object) -> dict[str, float]:
        sizes, meter = self.method.resources.eval_sizes, self.context.meters["eval"]
        meter.add({f"{label}_num_rows": size for label, size in sizes.items() if len(sizes) > 1}, 1)
        if self.generated_scores:
            self.runner.models.trained.eval()
            if hasattr(self.optimizer, "eval"):  # a schedule-free optimizer
                self.optimizer.eval()
            try:
                meter.add(self.generated_scores.measure(), 1)
            except StopTraining as reason:
                self._stop(2, f"error: {reason}")
        metrics: dict[str, float] = super().evaluate(*args, **kwargs)
        best = self.args.metric_for_best_model
        if best and f"eval_{best.removeprefix('eval_')}" not in metrics:
            names = [name.removeprefix("eval_") for name in metrics]
            hint = did_you_mean(best, names) or f" Choose from: {', '.join(names)}."
            self._stop(2, f"error: --metric_for_best_model {best} is not among the evaluation's metrics.{hint}")
        return metrics

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> DataLoader[Step[Example]]:
        vision, sizes = self.runner.vision, self.method.resources.eval_sizes
        load = vision.loader.without_spares() if vision else without_media
        self.method.start_evaluation()
        loader, labels = loading.evaluation_loader(
            self.eval_dataset, sizes, load, self.options, self.context.loading_mesh
        )
        self._eval_labels = iter(labels if len(sizes) > 1 else [])
        self._has_read_eval_rows = False
        return loader

    def prediction_step(
        self, model: nn.Module, step: Step[LoadedRow], *args: object, **kwargs: object
    ) -> tuple[None, None, None]:
        self.runner.report_skips(step.rows)
        label = next(self._eval_labels, None)
        readable = [rows for rows in step.micro_batches if not any(row.get("is_unreadable") for row in rows)]
        if any(self.context.mesh.gather(len(readable))):
            self._has_read_eval_rows = True
            self.runner.models.trained.eval()
            try:
                with self.context.evaluating(), self.context.meter.also_for(label):
                    evaluation_step(self.method, Step(readable))
            except StopTraining as reason:
                self._stop(2, f"error: {reason}")
        return None, None, None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        meters, mesh = self.context.meters, self.context.mesh
        if "loss" in logs:
            logs |= meters["train"].take(mesh) | self.timing.take()
        else:
            measured = meters["eval"].take(mesh) | (self.method.end_evaluation() if "eval_runtime" in logs else {})
            require(
                self._has_read_eval_rows or "eval_runtime" not in logs or not self.options.has_validation,
                "no held-out row can be read any more. Check that their media are still there, and resume.",
            )
            logs |= {f"eval_{name}": value for name, value in measured.items()}
            if "eval_runtime" in logs and self.options.reward_weights and self.options.has_validation:
                logs.setdefault("eval_reward", math.nan)  # it may pick the best checkpoint, even if no row was scored
        self.method.postprocess_logs(logs)
        super().log(logs, start_time)

    # The optimizer

    def create_optimizer(self, *args: object, **kwargs: object) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        if is_new and self.options.optimizer == "muon":
            self.optimizer = build_muon(self.model, set(self.get_decay_parameter_names(self.model)), self.options)
        elif is_new and self._optimizer_plugin:
            self.optimizer = self._optimizer_plugin.create_optimizer()
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new:
            rates.set_rates(optimizer, rates.learning_rates(self.runner), self.options.learning_rate)
            if isinstance(backend := self.runner.backend, SplitLayersBackend):
                backend.group_experts(optimizer, self.options.expert_parallel_size)
            self._group_settings = rates.settings_of(optimizer)
        if is_new and not self.options.deepspeed:
            keep_small_updates(optimizer, lambda: (self.args.seed, self.state.global_step))
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> object:
        if self._optimizer_plugin and self.lr_scheduler is None:
            self.lr_scheduler = self._optimizer_plugin.create_scheduler(num_training_steps, optimizer or self.optimizer)
        return super().create_scheduler(num_training_steps, optimizer)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not isinstance(backend := self.runner.backend, FsdpBackend):
            return super()._save_optimizer_and_scheduler(output_dir)
        backend.save_shards(Path(output_dir), self.optimizer)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """A checkpoint also holds its command's learning rates, betas and weight decay. Put this command's back."""
        with torch.serialization.safe_globals(projector_classes(self.options)):
            super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and isinstance(backend := self.runner.backend, FsdpBackend):
            backend.load_shards(Path(checkpoint), self.optimizer)
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        if checkpoint:
            stored = checkpoints.read_record(Path(checkpoint, "args.json")).get("learning_rate")
            rates.apply_settings(self.lr_scheduler, self._group_settings, self.options, stored)

    def _prepare_for_training(
        self, max_steps: int, loader: DataLoader[Step[Example]], checkpoint: str | None
    ) -> tuple[nn.Module, DataLoader[Step[Example]]]:
        """Set `self.model` to all that trains while the Trainer builds the optimizer and the wrapper around it."""
        options, models = self.options, self.runner.models
        if checkpoint:
            self._resume(Path(checkpoint).resolve(), max_steps)
        only_model = bool(checkpoint and options.resume_only_model)
        if checkpoint and only_model and options.deepspeed and options.has_adapters:  # full weights came with the model
            self._load_from_checkpoint(checkpoint, models.policy)
        if options.fsdp:  # accelerate leaves a model that it has seen as it is, and so puts no DDP around this one
            self.accelerator.prepare_model(models.trained, device_placement=False, evaluation_mode=True)
        self.model = self.model_wrapped = models.trained
        try:
            prepared = super()._prepare_for_training(max_steps, loader, None if only_model else checkpoint)
        finally:
            self.model = self.callback_handler.model = models.policy
        if only_model and options.lr_scheduler_type != "reduce_lr_on_plateau":
            schedule = getattr(self.lr_scheduler, "scheduler", None) or self.lr_scheduler  # inside accelerate's wrapper
            with warnings.catch_warnings(action="ignore"):  # torch warns of a schedule that steps without its optimizer
                for _ in range(self.state.global_step):
                    schedule.step()
        return prepared

    # Checkpoints

    def _resume(self, checkpoint: Path, max_steps: int) -> None:
        is_final = self.options.continued_run and checkpoints.read_record(checkpoint / checkpoints.MANIFEST).get(
            "final"
        )
        self._has_ended = bool(is_final or self.state.global_step >= max_steps)
        self.state.compute_steps(self.args, max_steps)  # or it would log and save as often as the checkpoint's run did
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, EarlyStoppingCallback):
                stored = self.state.stateful_callbacks.setdefault(type(callback).__name__, callback.state())
                vars(callback).update(stored["attributes"])
        self.checkpointer.resume_from(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Under FSDP2 the weights were loaded before the model was sharded."""
        if not self.options.fsdp:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """`Seeds` sets the random state at each step."""

    def _load_best_model(self) -> None:
        """transformers skips the weights that a checkpoint stores under other names, such as fused experts."""
        if isinstance(backend := self.runner.backend, FsdpBackend):
            return backend.load_shards(Path(self.state.best_model_checkpoint), self.optimizer)
        super()._load_best_model()
        if self.options.tuner_type == "full" and not self.options.deepspeed:
            config = copy.deepcopy(self.model.config)
            best = type(self.model).from_pretrained(self.state.best_model_checkpoint, config=config, dtype="auto")
            self.model.load_state_dict(best.state_dict(), strict=False)

    def _get_output_dir(self, trial: None) -> str:
        return str(self.folder.path / checkpoints.DRAFTS if self.checkpointer.is_drafting else self.folder.path)

    def _save_checkpoint(self, model: nn.Module, trial: None) -> None:
        write_draft = super()._save_checkpoint
        is_final = self.control.should_training_stop
        self.checkpointer.save(lambda: write_draft(model, trial), not self.args.save_only_model, is_final)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        backend = self.runner.backend
        if isinstance(backend, FsdpBackend | SplitLayersBackend):
            with backend.plain_layers():
                weights = whole_weights(self.model, self.args.should_save)
                if self.args.should_save:
                    self._save(output_dir, weights)
        elif not self.options.deepspeed or backend.shards_weights:
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save:
            self._save(output_dir)  # accelerate would clone each tensor first, and so store a tied head twice

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        if state_dict is not None and self.runner.models.critic is not None and self.options.deepspeed:
            # Under ZeRO-3 it has both models' weights.
            state_dict = {n.removeprefix("actor."): w for n, w in state_dict.items() if n.startswith("actor.")}
        super()._save(output_dir, state_dict)
        folder = output_dir or self.args.output_dir
        if vision := self.runner.vision:
            vision.loader.processing.processor.save_pretrained(folder)
        if self.options.tuner_type == "full" and hasattr(self.model, "score"):
            save_as_classifier(self.model.config, folder)

    def _send_telemetry(self) -> None:
        """TRL would report the run to the hub."""

    def create_model_card(self, *args: object, **kwargs: object) -> None:
        """TRL would write a README into the run folder at every save."""


class PolicyTrainer(StepMixin, SFTTrainer):
    """For the methods that have no reference model."""


class ReferenceTrainer(StepMixin, DPOTrainer):
    """For the methods that have one, which TRL's DPO trainer loads, or keeps as a frozen copy of the adapters."""

    def _prepare_dataset(self, dataset: Dataset, *args: object, **kwargs: object) -> Dataset:
        """The rows are token ids already. Only TRL's SFT trainer has a setting to say so."""
        return dataset
