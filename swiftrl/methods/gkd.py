"""Generalised knowledge distillation (Agarwal et al., 2024), on the data's responses and the student's own."""

from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor
from transformers import PreTrainedModel

from swiftrl.data.loaded import LoadedRow
from swiftrl.distributed import shards
from swiftrl.losses.output import LossOutput, means
from swiftrl.methods.rollout_correction import GAP, RolloutCorrection
from swiftrl.model.head import LmHead, LogProbHead, hidden_state_head
from swiftrl.packing.batch import PackedBatch
from swiftrl.packing.forward import ModelCall, Outputs
from swiftrl.packing.sequence import TokenSequence, Unit
from swiftrl.rollout.completions import sampling_of
from swiftrl.rollout.episodes import Episode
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


class Gkd(Method[GkdInputs]):
    def __init__(self, runner: ModelRunner, resources: Resources) -> None:
        super().__init__(runner, resources)
        teacher: PreTrainedModel = resources.teacher
        self.teacher = runner.models.teacher = runner.backend.prepare_frozen(teacher)
        runner.models.independent.append(teacher)
        size, known = (
            shards.shape(model.get_output_embeddings().weight)[0] for model in (runner.models.policy, teacher)
        )
        self.teacher_head = LmHead.of(teacher)
        if size != known or self.options.offload_teacher_model or shards.is_sharded(self.teacher_head.weight):
            self.teacher_head = self.teacher_head.resized(size)
        sampling = sampling_of(self.options, runner.source)
        self.sampling = replace(sampling, banned_ids=(*sampling.banned_ids, *range(known, size)))
        self.correction = RolloutCorrection(self.options)
        self._is_on_policy = False  # whether this step trains on the student's own completions

    def setup(self) -> None:
        if self.options.offload_teacher_model:
            self.runner.offloader.add(self.teacher)  # first, so that vLLM finds that memory free
        if self.options.has_sampler:
            self.generation = start_generation(self.runner, self.resources, self.sampling)

    def close(self) -> None:
        if self.options.has_sampler:
            stop_generation(self.generation)

    def prepare(self, step: Step[LoadedRow]) -> list[list[Unit[GkdInputs]]]:
        """Whether a step samples follows from its number. An evaluation samples only if every step does."""
        context, lmbda = self.context, self.options.lmbda
        draw = seeded((self.options.seed, context.global_step)).random()
        self._is_on_policy = lmbda == 1 or (context.training and draw < lmbda)
        context.meter.add({"on_policy": float(self._is_on_policy)}, 1)
        if not self._is_on_policy:
            return [[_unit(row, conversation(row), GkdInputs()) for row in step.rows]]

        indices: list[int] = []  # of the rows in the step, as a single process would have loaded it
        first = 0
        for rows in step.micro_batches:
            indices += range(first + context.mesh.rank * len(rows), first + (context.mesh.rank + 1) * len(rows))
            first += context.mesh.size * len(rows)
        prompts = list(map(as_prompt, step.rows))
        if self.generation.episode_loop:
            played = self.generation.play(list(zip(indices, prompts, strict=True)), 1, context.global_step)
            return [[self._episode_unit(each.episode) for each in played if each.episode.completion]]
        requests = self.generation.requests(zip(indices, prompts, strict=True), 1, context.global_step)
        units = []
        for row, completion in zip(prompts, self.generation.generate(requests), strict=True):
            sequence = TokenSequence.from_completion(row["prompt"], completion.token_ids, row.get("media"))
            units.append(_unit(row, sequence, GkdInputs(torch.tensor(completion.log_probs))))
            context.meter.add({"completions/mean_length": len(completion.token_ids)}, 1)
        return [units]

    def _episode_unit(self, episode: Episode) -> Unit[GkdInputs]:
        self.context.meter.add({"completions/mean_length": len(episode.completion)}, 1)
        return Unit(episode.sequences, GkdInputs(episode.sampler_log_probs), len(episode.completion), episode.location)

    def after_balancing(self, micro_batches: list[list[Unit[GkdInputs]]]) -> list[list[Unit[GkdInputs]]]:
        """The teacher runs first and leaves only its last hidden states, so it can be offloaded during training."""
        units = list(chain(*micro_batches))
        with self.runner.offloader.on_device(self.teacher):
            states = self.runner.run_by_unit(self.teacher, list(units), hidden_state_head, "states")
        return [
            [replace(u, inputs=replace(u.inputs, teacher_states=own)) for u, own in zip(units, states, strict=True)]
        ]

    def forward(self, model: ModelCall, batch: PackedBatch, units: list[Unit[GkdInputs]]) -> Outputs:
        options, weight = self.options, self.teacher_head.weight
        known = [unit.inputs.teacher_states for unit in units if unit.inputs.teacher_states is not None]
        teacher_states = torch.cat(known) if known else weight.new_zeros(len(batch.targets), weight.size(1))

        def head(student: PreTrainedModel, states: Tensor, targets: Tensor) -> dict[str, Tensor]:
            divergence = LmHead.of(student).divergence(
                states, self.teacher_head, teacher_states, options.beta, options.temperature
            )
            if self._is_on_policy:
                with torch.no_grad():
                    return {"divergence": divergence} | LogProbHead(options.temperature)(student, states, targets)
            return {"divergence": divergence} | (LogProbHead()(student, states, targets) if options.sft_alpha else {})

        return self.runner.forward(model, batch, head)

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
