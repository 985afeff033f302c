"""Generalised knowledge distillation (Agarwal et al., 2024), on the data's replies and on the student's own."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from trl import SFTTrainer

from swiftrl.data.encode import IGNORED, Example
from swiftrl.model import shards
from swiftrl.model.head import Head
from swiftrl.model.load import causal_lm
from swiftrl.options.options import Options
from swiftrl.packing.cuts import Shape
from swiftrl.packing.reader import reading
from swiftrl.seeds import seeded
from swiftrl.trainers.batches import Batch, reply_start, row_batch, row_shape
from swiftrl.trainers.gap import GAP
from swiftrl.trainers.measures import add_means
from swiftrl.trainers.sampling import SamplingTrainer


class GkdTrainer(SamplingTrainer, SFTTrainer):
    def __init__(self, options: Options, teacher: Any, **arguments: Any) -> None:
        super().__init__(options, **arguments)
        self.teacher = self.adopt(teacher)
        size, known = (shards.shape(model.get_output_embeddings().weight)[0] for model in (self.model, teacher))
        head = Head.of(teacher)
        as_it_is = size == known and not options.offload_teacher_model and not shards.is_sharded(head.weight)
        self.teacher_head = head if as_it_is else head.copy(size)
        self.sampling = replace(self.sampling, banned_ids=(*self.sampling.banned_ids, *range(known, size)))

    def put_to_rest(self) -> None:
        if self.options.offload_teacher_model:
            self.resting.add(self.teacher)

    @property
    def scored_models(self) -> list[Any]:
        return [self.model, self.teacher]

    def shape(self, example: Example) -> Shape:
        return row_shape(example)

    def collate(self, examples: list[Example]) -> Batch:
        extras = {
            name: torch.cat([e[name] for e in examples]) for name in ("teacher", "sampler") if name in examples[0]
        }
        return row_batch(examples, self.pad_id) | extras

    def step_examples(self, batches: list[list[Example]]) -> list[Example]:
        """Whether a step samples follows from its number. Evaluation samples only if every step does."""
        examples, step = super().step_examples(batches), self.state.global_step
        drawn = self.model.training and seeded((self.args.seed, step)).random() < self.options.lmbda
        sampled = drawn or "prompt" in examples[0]
        self.meter.add({"on_policy": float(sampled)}, 1)
        if not sampled:
            return examples
        rank, world, first = self.accelerator.process_index, self.options.world_size, 0
        places: list[int] = []  # in the step, as one process would have loaded it
        for batch in batches:
            places += range(first + rank * len(batch), first + (rank + 1) * len(batch))
            first += world * len(batch)
        prompts = [e if "prompt" in e else e | {"prompt": e["input_ids"][: reply_start(e)]} for e in examples]
        completions = self.generate(self.requests(zip(places, prompts, strict=True), 1, step))
        lengths = torch.tensor([len(completion.token_ids) for completion in completions], device=self.args.device)
        add_means(self.meter, {"completions/mean_length": lengths})
        return [
            {
                "input_ids": prompt["prompt"] + completion.token_ids,
                "labels": [IGNORED] * len(prompt["prompt"]) + completion.token_ids,
                "sampler": torch.tensor(completion.log_probs),
                "media": prompt.get("media"),
                "place": prompt["place"],
            }
            for prompt, completion in zip(prompts, completions, strict=True)
        ]

    def run_pieces(self, model: Any, examples: list[Example], sizes: list[int] | None, final: bool = True) -> Tensor:
        """The teacher goes first and leaves only its last states, so it needs no memory while the student trains."""

        def last_states(batch: Batch) -> tuple[Tensor, ...]:
            batch.pop("sampler", None)
            states = self.teacher(**batch, **reading(lambda states, targets: states))
            return states.split((batch["labels"][:, 1:] != IGNORED).sum(dim=1).tolist())

        with self.resting.on_device(self.teacher):
            states = self.scored(examples, last_states)
        return super().run_pieces(model, [e | {"teacher": s} for e, s in zip(examples, states, strict=True)], sizes)

    def trial_loss(self, rows: Batch) -> Tensor:
        def compare(states: Tensor, targets: Tensor) -> Tensor:
            theirs = self.teacher_head.weight.new_zeros(len(states), self.teacher_head.weight.size(1))
            return Head.of(causal_lm(self.model)).divergence(states, self.teacher_head, theirs, self.options.beta, 1.0)

        return self.model(**rows, **reading(compare)).mean()

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        options, theirs, sampler = self.options, inputs.pop("teacher"), inputs.pop("sampler", None)

        def compare(states: Tensor, targets: Tensor) -> dict[str, Tensor]:
            head = Head.of(causal_lm(self.model))
            terms = {
                "divergence": head.divergence(states, self.teacher_head, theirs, options.beta, options.temperature)
            }
            if sampler is not None:
                with torch.no_grad():
                    terms[GAP] = (head.log_probs(states, targets, options.temperature) - sampler).abs()
            elif options.sft_alpha:
                terms["nll_loss"] = -head.log_probs(states, targets)
            return terms

        with self.accelerator.autocast():
            terms = model(**inputs, **reading(compare))
        add_means(self.meter, terms)
        return (terms["divergence"] + options.sft_alpha * terms.get("nll_loss", 0.0)).mean()
