"""Generalised knowledge distillation (Agarwal et al., 2024), on the data's responses or sampled ones."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor
from transformers import PreTrainedModel

from swiftrl.data.loaded import LoadedRow
from swiftrl.losses.distillation import divergence
from swiftrl.losses.output import LossOutput, means
from swiftrl.methods.rollout_correction import GAP, RolloutCorrection
from swiftrl.methods.teacher import LocalTeacher, TopK, open_teacher, vocabulary_size, without_tokens
from swiftrl.model.head import LmHead, LogProbHead
from swiftrl.packing.batch import PackedBatch
from swiftrl.packing.forward import ModelCall, Outputs
from swiftrl.packing.sequence import TokenSequence, Unit
from swiftrl.rollout.completions import sampling_of
from swiftrl.rollout.episodes import Episode
from swiftrl.rollout.generation import Generation
from swiftrl.seeds import seeded
from swiftrl.train.data_order import Step
from swiftrl.train.engines import start_generation, stop_generation
from swiftrl.train.method import Method, Resources
from swiftrl.train.rows import as_prompt, conversation
from swiftrl.train.runner import ModelRunner


@dataclass(frozen=True)
class GkdInputs:
    sampler_log_probs: Tensor | None = None  # for a completion that the student sampled
    teacher_states: Tensor | None = None  # [output positions, the teacher's hidden size], on the device
    top_k: TopK | None = None  # in their place, with --gkd_logits_topk


class Gkd(Method[GkdInputs]):
    def __init__(self, runner: ModelRunner, resources: Resources) -> None:
        super().__init__(runner, resources)
        self.teacher = open_teacher(runner, resources)
        sampling, size = sampling_of(self.options, runner.source), vocabulary_size(runner.models.policy)
        self.sampling = without_tokens(sampling, self.teacher.vocabulary, size)
        self.teacher_sampling = without_tokens(sampling, size, self.teacher.vocabulary)
        self.correction = RolloutCorrection(self.options)
        self._is_on_policy = False  # whether this step trains on the student's own completions

    def setup(self) -> None:
        self.teacher.setup()
        if self.options.teacher_samples:
            runner = self.runner
            self.teacher_generation = Generation(
                self.context, runner.source, runner.models.policy, self.teacher.engine(), self.teacher_sampling
            )
        if self.options.has_sampler:
            self.generation = start_generation(self.runner, self.resources, self.sampling)
            self.engine = self.generation.engine

    def close(self) -> None:
        if self.options.has_sampler:
            stop_generation(self.generation)

    def prepare(self, step: Step[LoadedRow]) -> list[list[Unit[GkdInputs]]]:
        """Whether a step samples follows from its number. An evaluation samples only if every step does."""
        context, lmbda = self.context, self.options.lmbda
        draw = seeded((self.options.seed, context.global_step)).random()
        self._is_on_policy = lmbda == 1 or (context.training and draw < lmbda)
        context.meter.add({"on_policy": float(self._is_on_policy)}, 1)
        if not (self._is_on_policy or self.options.seq_kd):
            return [[_unit(row, conversation(row), GkdInputs()) for row in step.rows]]

        indices: list[int] = []  # of the rows in the step, as a single process would have loaded it
        first, mesh = 0, context.loading_mesh
        for rows in step.micro_batches:
            indices += range(first + mesh.rank * len(rows), first + (mesh.rank + 1) * len(rows))
            first += mesh.size * len(rows)
        prompts = list(map(as_prompt, step.rows))
        generation = self.generation if self._is_on_policy else self.teacher_generation
        if generation.episode_loop:
            played = generation.play(list(zip(indices, prompts, strict=True)), 1, context.global_step)
            return [[self._episode_unit(each.episode) for each in played if each.episode.completion]]
        requests = generation.requests(zip(indices, prompts, strict=True), 1, context.global_step)
        with nullcontext() if self._is_on_policy else self.teacher.on_device():
            completions = generation.generate(requests)
        units = []
        for row, completion in zip(prompts, completions, strict=True):
            sequence = TokenSequence.from_completion(row["prompt"], completion.token_ids, row.get("media"))
            units.append(_unit(row, sequence, GkdInputs(torch.tensor(completion.log_probs))))
            context.meter.add({"completions/mean_length": len(completion.token_ids)}, 1)
        return [units]

    def _episode_unit(self, episode: Episode) -> Unit[GkdInputs]:
        self.context.meter.add({"completions/mean_length": len(episode.completion)}, 1)
        return Unit(episode.sequences, GkdInputs(episode.sampler_log_probs), len(episode.completion), episode.location)

    def after_balancing(self, micro_batches: list[list[Unit[GkdInputs]]]) -> list[list[Unit[GkdInputs]]]:
        """The teacher runs first, and leaves its last hidden states or its likeliest tokens."""
        units, k = list(chain(*micro_batches)), self.options.gkd_logits_topk
        if k:
            inputs = [replace(u.inputs, top_k=own) for u, own in zip(units, self.teacher.top_k(units, k), strict=True)]
        else:
            assert isinstance(self.teacher, LocalTeacher)
            states = self.teacher.states(units)
            inputs = [replace(u.inputs, teacher_states=own) for u, own in zip(units, states, strict=True)]
        return [[replace(unit, inputs=own) for unit, own in zip(units, inputs, strict=True)]]

    def _teacher_outputs(self, batch: PackedBatch, inputs: list[GkdInputs]) -> tuple[Tensor, ...]:
        """The teacher's likeliest tokens and their logits, or its states. The memory trial has no inputs: zeros."""
        count = len(batch.targets)
        if k := self.options.gkd_logits_topk:
            known = [each.top_k for each in inputs if each.top_k]
            zeros = batch.targets.new_zeros(count, k)
            known = known or [TopK(zeros, zeros.float())]
            return torch.cat([each.ids for each in known]), torch.cat([each.logits for each in known])
        assert isinstance(self.teacher, LocalTeacher)
        states = [each.teacher_states for each in inputs if each.teacher_states is not None]
        weight = self.teacher.head.weight
        return (torch.cat(states) if states else weight.new_zeros(count, weight.size(1)),)

    def _divergence(self, head: LmHead, states: Tensor, theirs: tuple[Tensor, ...]) -> Tensor:
        options = self.options
        if options.gkd_logits_topk:
            ids, logits = theirs
            return divergence(head.logits_of(states, ids), logits, options.beta, options.temperature)
        assert isinstance(self.teacher, LocalTeacher)
        return head.divergence(states, self.teacher.head, theirs[0], options.beta, options.temperature)

    def forward(self, model: ModelCall, batch: PackedBatch, units: list[Unit[GkdInputs]]) -> Outputs:
        options = self.options

        def head(student: PreTrainedModel, states: Tensor, targets: Tensor, *theirs: Tensor) -> dict[str, Tensor]:
            values = {"divergence": self._divergence(LmHead.of(student), states, theirs)}
            if self._is_on_policy:
                with torch.no_grad():
                    return values | LogProbHead(options.temperature)(student, states, targets)
            return values | (LogProbHead()(student, states, targets) if options.sft_alpha else {})

        return self.runner.forward(model, batch, head, extras=self._teacher_outputs(batch, [u.inputs for u in units]))

    def loss(self, outputs: Outputs, units: list[Unit[GkdInputs]]) -> LossOutput:
        terms = {"divergence": outputs.values["divergence"]}
        total = terms["divergence"].sum()
        if self._is_on_policy:
            sampled = [unit.inputs.sampler_log_probs for unit in units if unit.inputs.sampler_log_probs is not None]
            sampler = outputs.batch.to_device(torch.cat([torch.zeros(0), *sampled]))
            terms[GAP] = (outputs.values["log_probs"] - sampler).abs()
        elif self.options.sft_alpha:
            terms["nll_loss"] = -outputs.values["log_probs"]
            total = total + self.options.sft_alpha * terms["nll_loss"].sum()
        return LossOutput(total, means(terms))

    def postprocess_logs(self, logs: dict[str, float]) -> None:
        self.correction.postprocess_logs(logs)


def _unit(row: LoadedRow, sequence: TokenSequence, inputs: GkdInputs) -> Unit[GkdInputs]:
    return Unit([sequence], inputs, count=len(sequence.output_positions), location=row["place"])
