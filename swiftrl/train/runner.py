"""The models of a run, and running units through them in micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from swiftrl.data.loaded import LoadedRow, LoadRows, without_media
from swiftrl.distributed import collectives
from swiftrl.distributed.backend import Backend
from swiftrl.model.checkpointing import set_checkpointing
from swiftrl.model.head import Head
from swiftrl.model.load import causal_lm
from swiftrl.model.oom import is_oom, release_memory
from swiftrl.model.source import ModelSource
from swiftrl.options.options import Options
from swiftrl.packing.batch import PackedBatch, pack
from swiftrl.packing.forward import ModelCall, Outputs, cached_prefix, forward
from swiftrl.packing.micro_batches import UnitSize, batch_budget
from swiftrl.packing.mode import PADDED
from swiftrl.packing.schedule import MicroBatch, aligned, schedule, split_step, waits_more_than_it_saves
from swiftrl.packing.sequence import TokenSequence, Unit, sequences_of
from swiftrl.packing.shared_prefix import SharedPrefix, shareable_length
from swiftrl.rollout.offload import CpuOffloader
from swiftrl.runs.context import RunContext
from swiftrl.train.aux_checkpoint import AuxCheckpoint
from swiftrl.train.vision import Vision

Result = TypeVar("Result")


@dataclass
class Models:
    policy: PreTrainedModel  # with its adapters, and without the wrapper of DDP or DeepSpeed
    trained: nn.Module  # what holds every weight that trains: the policy, or in PPO the policy and the critic
    reference: nn.Module | None = None  # None if there is none, or if it is the policy under other adapters
    teacher: nn.Module | None = None
    critic: PreTrainedModel | None = None
    independent: list[PreTrainedModel] = field(default_factory=list)  # those not loaded from the policy's weights

    @property
    def all(self) -> list[PreTrainedModel]:
        """The policy, then the other models that read its tokens."""
        return [model for model in (self.policy, self.reference, self.teacher, self.critic) if model is not None]


class ModelRunner:
    def __init__(
        self, context: RunContext, source: ModelSource, models: Models, backend: Backend, vision: Vision | None
    ) -> None:
        self.context = context
        self.options = context.options
        self.source = source
        self.models = models
        self.backend = backend
        self.vision = vision
        self.load_rows: LoadRows = vision.loader if vision else without_media
        self.offloader = CpuOffloader(context.device, context.clock)
        self.aux_checkpoints: list[AuxCheckpoint] = []
        self.mode = PADDED  # until the parity check has chosen
        self.keeps_prefixes = False  # whether micro-batches may share one; the parity check decides that too
        self.sampler_max_num_seqs = self.options.sampler_max_num_seqs
        # The micro-batch setting, which is lowered after an OOM.
        self.max_tokens = self.options.max_tokens_per_micro_batch
        self.checkpointing = bool(self.options.gradient_checkpointing)
        self.optimizer: Callable[[], torch.optim.Optimizer | None] = lambda: None  # it is built as training begins
        self.lower_memory: Callable[[], bool] = lambda: False  # called after an OOM; false if nothing is left to try

    def current_options(self) -> Options:
        """The options with the micro-batch setting that is now in use, as args.json stores them."""
        return replace(
            self.options,
            max_tokens_per_micro_batch=self.max_tokens,
            gradient_checkpointing=self.checkpointing,
            sampler_max_num_seqs=self.sampler_max_num_seqs,
        )

    def report_skips(self, rows: list[LoadedRow]) -> None:
        """Tell the user of the rows whose media could not be read when these were loaded."""
        if self.vision:
            self.vision.skips.add(skip for row in rows for skip in row["skips"])

    def pack(self, sequences: list[TokenSequence], prefix: SharedPrefix | None = None) -> PackedBatch:
        if self.options.router_aux_loss_coef:
            sequences = [replace(sequence, in_router_loss=True) for sequence in sequences]
        batch = pack(sequences, self.mode, causal_lm(self.models.policy), prefix.length if prefix else 0)
        return replace(batch, prefix=prefix)

    def forward(
        self,
        model: ModelCall,
        batch: PackedBatch,
        head: Head,
        with_router_loss: bool = False,
        extras: tuple[Tensor, ...] = (),
    ) -> Outputs:
        with_router_loss = with_router_loss and bool(self.options.router_aux_loss_coef)
        with self.context.autocast():
            cache = cached_prefix(self.backend.outlasting(model), batch, self.mode, causal_lm(self.models.policy))
        with self.context.autocast():  # a new one, so that the two graphs share no cast of a weight
            return forward(model, batch, head, with_router_loss, cache, extras)

    def for_model_ranks(self, prepared: list[Result]) -> list[Result]:
        """Give the ranks that run each micro-batch together the same units.

        With rollouts each has sampled its own. Otherwise all have loaded the same rows, but a download or a sampler
        may have given one of them something else, so all use the first rank's.
        """
        ranks = self.context.meshes.model
        return ranks.concatenate(prepared)[0] if self.options.has_rewards else ranks.broadcast(prepared)

    def split(self, units: Sequence[Unit[object]]) -> list[MicroBatch]:
        """Every rank must call it, and all get equally many micro-batches."""
        options, training, mesh = self.options, self.context.training, self.context.meshes.data
        batch_size = options.per_device_train_batch_size if training else options.per_device_eval_batch_size
        sizes, budget = list(map(UnitSize.of, units)), self.token_budget(training)
        # A budget of one token means one row at a time, in the least memory.
        start = shareable_length(sequences_of(list(units))) if self.keeps_prefixes and budget != 1 else None
        if budget is None and self.mode.packed:
            budget = max(mesh.gather(batch_budget(sizes, batch_size)))
        split = split_step(sizes, self.mode, batch_size, budget, start)
        shapes = mesh.gather(split.shape)
        if (options.deepspeed or options.fsdp) and waits_more_than_it_saves(shapes, budget or 0):
            split = split_step(sizes, self.mode, batch_size, budget, None)
            shapes = mesh.gather(split.shape)
        return schedule(aligned(split, shapes), units)

    def packed_without_gradients(self, units: Sequence[Unit[object]]) -> Iterator[tuple[list[int], PackedBatch]]:
        """Each micro-batch, with the indices of its units."""
        for micro_batch in self.split(units):
            indices = micro_batch.indices
            yield indices, self.pack(sequences_of([units[index] for index in indices]), micro_batch.prefix)
            for prefix in micro_batch.finishes:
                prefix.finish()

    def token_budget(self, training: bool) -> int | None:
        options = self.options
        if options.packing and training and not self.max_tokens:
            return options.per_device_train_batch_size * (options.packing_length or 0) or None
        return self.max_tokens

    def run_without_gradients(self, model: ModelCall, units: list[Unit[object]], head: Head, name: str) -> list[Tensor]:
        """The head's output `name` for each sequence of the units, on the device. Every rank must call it."""
        own = slice(None)
        if self.options.has_rewards:  # each rank has episodes of its own
            units, own = self.context.meshes.model.concatenate(units)

        def run() -> list[Tensor]:
            empty = torch.zeros(0, device=self.context.device)
            results = [[empty] * len(unit.sequences) for unit in units]
            for indices, batch in self.packed_without_gradients(units):
                values = iter(self.forward(model, batch, head).values[name].split(batch.output_counts))
                for index in indices:
                    results[index] = [next(values) for _ in units[index].sequences]
            return [values for of_unit in results[own] for values in of_unit]

        with self.context.clock.phase("reference"), torch.no_grad():
            results = self.retrying_after_oom(run)
        self.context.wait_for_ranks()
        return results

    def run_by_unit(self, model: ModelCall, units: list[Unit[object]], head: Head, name: str) -> list[Tensor]:
        """`run_without_gradients`, with the values of each unit's sequences joined."""
        values = iter(self.run_without_gradients(model, units, head, name))
        parts = [list(islice(values, len(unit.sequences))) for unit in units]
        return [torch.cat(own) if own[1:] else own[0] for own in parts]

    def retrying_after_oom(self, passes: Callable[[], Result]) -> Result:
        """Only one process without DeepSpeed can retry: other ranks would be waiting inside the failed pass."""
        while True:
            try:
                return passes()
            except (RuntimeError, MemoryError) as error:
                can_retry = not self.options.deepspeed and not collectives.is_distributed()
                if not (is_oom(error) and can_retry and self.lower_memory()):
                    raise
            self.context.clock.failed_in = None
            self.models.trained.zero_grad()
            release_memory()

    def use_checkpointing(self, on: bool) -> None:
        self.checkpointing = on
        for model in (self.models.policy, self.models.critic):
            if model is not None:
                set_checkpointing(model, on, self.options.gradient_checkpointing_kwargs)


def to_host(tensors: list[Tensor]) -> list[Tensor]:
    """Copy vectors to the CPU, with one wait for the device."""
    parts = torch.cat(tensors).cpu().split([len(tensor) for tensor in tensors]) if tensors else ()
    return [part.clone() for part in parts]
