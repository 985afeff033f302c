"""What GRPO and PPO share: TRL's loader, rollouts whose groups stay together, and the policy loss.

An example is one completion, with a tensor for each thing that is known of its tokens.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, gather, gather_object
from torch import Tensor
from trl import GRPOTrainer

from swiftrl.data.encode import IGNORED, Example
from swiftrl.data.media.inputs import KEYWORD as MEDIA
from swiftrl.losses.advantages import total_rewards
from swiftrl.options.options import Options
from swiftrl.packing.cuts import Shape
from swiftrl.rewards.styles import Sample
from swiftrl.rollout.completions import sample_of
from swiftrl.rollout.engine import Completion, Request
from swiftrl.runs.completions import CompletionLog
from swiftrl.trainers import groups
from swiftrl.trainers.batches import Batch, media_of
from swiftrl.trainers.loading import RepeatedBatch, RolloutPrompts, read_rows, repeat_stream
from swiftrl.trainers.lookahead import Lookahead
from swiftrl.trainers.policy_loss import PolicyObjective
from swiftrl.trainers.reference import Reference
from swiftrl.trainers.sampling import SamplingTrainer
from swiftrl.trainers.scoring import Scoring
from swiftrl.trainers.sharded_scoring import ShardedScoring


class RolloutTrainer(SamplingTrainer, GRPOTrainer):
    """A subclass defines `compute_advantages` and sets `objective`."""

    objective: PolicyObjective
    reward_weights: Tensor

    def __init__(
        self,
        options: Options,
        scoring: Scoring,
        judges: list[Any],
        plugins: list[Any],
        has_solutions: bool,
        completion_log: CompletionLog | None,
        reference: Any = None,
        **arguments: Any,
    ) -> None:
        # TRL's constructor checks the number of rewards against their weights. It never calls them.
        super().__init__(options, reward_funcs=[lambda: None] * len(scoring.labels), **arguments)
        self.scoring, self.judges, self.completion_log = scoring, judges, completion_log
        self.has_solutions = has_solutions
        for plugin in plugins:
            if isinstance(plugin, ShardedScoring):
                plugin.shard(self.accelerator)
        if completion_log:
            self.add_callback(completion_log)
        if reference is not None:
            self.ref_model = self.adopt(reference)
        self.reference = Reference(self)
        self.rollout_length = 1.0  # the mean length of a completion, in the rollouts that this step trains on
        self._period = options.steps_per_generation * options.num_iterations  # micro-steps a rollout
        self._lookahead = Lookahead(self._period if options.async_generate else 0)
        self._ahead: Future[list[Completion]] | None = None  # the next rollout, if it is being sampled already
        self._buffer: list[Example] = []
        self._micro_step = 0
        self._at_step_start: Any = None
        self._order: Iterable[int] = ()

    def close(self) -> None:
        self.scoring.close(patience=10)
        self.scoring.report_totals()
        super().close()

    def review(self, logs: dict[str, float]) -> None:
        if "eval_runtime" in logs:
            logs.setdefault("eval_reward", torch.nan)  # no row was scored, and the best checkpoint is chosen by it
        super().review(logs)

    def carried(self) -> dict[str, Any]:
        """A rollout that has steps left to serve, and one that was sampled ahead."""
        rollout = self._buffer if self._micro_step % self._period else []
        return {"micro_step": self._micro_step, "rollout": rollout, "ahead": self._ahead and self._ahead.result()}

    def carry_on(self, state: dict[str, Any]) -> None:
        self._micro_step = state.get("micro_step", self.state.global_step * self.args.gradient_accumulation_steps)
        self._buffer, self._ahead = state.get("rollout", []), None
        if state.get("ahead") and self.options.async_generate:
            self._ahead = Future()
            self._ahead.set_result(state["ahead"])
        for _ in range(int(self.state.epoch)):  # each epoch's order follows from those before it
            next(iter(self._order), None)

    def get_train_dataloader(self) -> Any:
        """The batches of TRL's loader: a whole rollout's prompts for each micro-step."""
        options, size = self.options, self.options.per_device_train_batch_size * self.options.steps_per_generation
        if options.streaming:
            prompts = options.generation_batch_size // options.num_generations
            rows = repeat_stream(self.train_dataset, prompts, options.num_generations, self._period)
        else:
            rows = RolloutPrompts(self.train_dataset)
        return self._get_dataloader(rows, "Training", size, self._get_train_sampler, is_training=True)

    def _prompts_in(self, batch: Any) -> list[Example]:
        """A run that resumes inside a rollout, or has a single rollout's prompts, may need a repeat's rows."""
        if isinstance(batch, RepeatedBatch):
            return self.received(self.load_rows(read_rows(self.train_dataset, batch.indices)))
        return list(batch)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        self._order = super()._get_train_sampler(*args, **kwargs)
        return self._order

    def put_to_rest(self) -> None:
        references = [self.ref_model] * (self.options.offload_ref_model and self.ref_model is not None)
        for model in references + self.judges * self.options.offload_reward_model:
            self.resting.add(model)

    def fetch(self, batches: Iterator[Any], count: int) -> list[Any]:
        self._at_step_start = self._micro_step, self._buffer, self._ahead
        return self._lookahead.take(batches, count)

    def shape(self, example: Example) -> Shape:
        return Shape.of(example["prompt"], len(example["completion_ids"]), live=example["live"], media=example["media"])

    def collate(self, examples: list[Example]) -> Batch:
        return groups.collate(examples, self.pad_id) | media_of([example["media"] for example in examples])

    def examples(self, batch: list[Example]) -> list[Example]:
        """The loader repeats a rollout's prompts for each of its micro-steps. Unlike TRL, keep its groups together."""
        if not self.model.training:
            return self._rollout([prompt for prompt in batch for _ in range(self.group_size)])
        parts, size = self.args.steps_per_generation, self.args.per_device_train_batch_size
        self._lookahead.advance()
        if not self._buffer or self._micro_step % self._period == 0:
            self._buffer = self._rollout(self._prompts_in(batch))
        start = self._micro_step % parts * size
        self._micro_step += 1
        return self._buffer[start : start + size]

    def release_features(self, batch: Batch) -> None:
        """They stay for as long as the rollout does, whose other micro-batches and steps show the same images."""

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        output, router_loss = self.forward(model, self._as_rows(inputs))
        width = inputs["completion_ids"].size(1)
        log_probs = self.gap.corrected(output.log_probs[:, -width:], inputs, self.meter, self.stale)
        entropies = output.entropy[:, -width:]
        return self.objective.loss(log_probs, entropies, inputs, self.rollout_length, self.meter) + router_loss

    @property
    def group_size(self) -> int:
        return int(self.num_generations if self.model.training else self.num_generations_eval)

    @property
    def eval_rows(self) -> int:
        """The batch size counts completions, and a batch holds whole groups."""
        return max(1, self.options.per_device_eval_batch_size // self.options.num_generations_eval)

    @property
    def repeats_first_rank(self) -> bool:
        """Then the first rank alone calls the reward functions, and logs the completions."""
        return self.is_replicated and self.accelerator.process_index > 0

    @property
    def stale(self) -> bool:
        """Whether the loss's ratio is taken against the sampler, which may be a rollout behind."""
        return self.options.async_generate and self.model.training

    def compute_advantages(self, examples: list[Example], scores: Tensor) -> None:
        """Give this rank's completions their advantages. `scores` is [completions of all ranks, rewards]."""
        raise NotImplementedError

    def roll_out(self, prompts: list[Example], *attempt: int) -> list[Example]:
        """Completions, with their `sample` and `scores`."""
        completions, samples = self._sample_and_submit(prompts, attempt)
        examples = [
            {
                "prompt": prompt["prompt"],
                "media": prompt.get("media"),
                "place": prompt["place"],
                "completion_ids": torch.tensor(completion.token_ids),
                "sampling_per_token_logps": torch.tensor(completion.log_probs),
                # Rewards are not known yet, so only truncated completions can skip the reference pass.
                "live": self.options.kl_in_reward or not (self.options.overlong_filter and sample.truncated),
                "sample": sample,
            }
            for prompt, completion, sample in zip(prompts, completions, samples, strict=True)
        ]
        if not (self.options.dynamic_sample and self.model.training):  # which may yet discard them
            self._add_reference(examples)
        with self.resting.on_device(*self.judges), self.clock.phase("reward"), torch.no_grad():
            scores, calls = self.scoring.finish(samples, self.state)
        self.wait_for_ranks()
        complaint, unscored = self.scoring.verdict(calls)
        if complaint:
            self.scoring.close(patience=0)
            if self.model.training:
                self._micro_step, self._buffer, self._ahead = self._at_step_start
            self.stop(2, f"error: {complaint}")
        self.scoring.count_skipped([] if self.repeats_first_rank else samples, scores, unscored)
        scores = broadcast_object_list([scores])[0] if self.is_replicated else scores
        if self.options.reward_on_error == "skip":
            self.meter.add({"frac_reward_failed": unscored / (len(samples) * self.options.world_size)}, len(samples))
        for name, value in gather_object(self.scoring.extras.metrics):
            self.meter.add({name: value}, 1)
        return [
            example | {"scores": own, "extras": self.scoring.extras.of(place), "live": True}
            for place, (example, own) in enumerate(zip(examples, scores, strict=True))
        ]

    def _sample_and_submit(
        self, prompts: list[Example], attempt: tuple[int, ...]
    ) -> tuple[list[Completion], list[Sample]]:
        """The pool gets the rollout when it is whole, or each group as soon as the engine tells of it."""
        step, parts = self.state.global_step, {}

        def submit(first: int, completions: list[Completion]) -> None:
            with self.clock.phase("reward"):
                parts[first] = list(map(partial(sample_of, self.source), prompts[first:], completions))
                occasion = self.args.seed, self.accelerator.process_index, self.mode, self._micro_step, *attempt
                if not self.repeats_first_rank:
                    self.scoring.start(first, parts[first], self.state, *occasion)

        requests, edges = self._requests(prompts, step, *attempt), [0, len(prompts)]
        if self.options.reward_num_workers:
            edges = list(accumulate((request.count for request in requests), initial=0))
            requests = [replace(r, finished=partial(submit, first)) for r, first in zip(requests, edges, strict=False)]
        completions = self.generate(requests)
        for first, end in pairwise(edges):
            if first not in parts:
                submit(first, completions[first:end])
        return completions, [sample for first in sorted(parts) for sample in parts[first]]

    def sample(self, requests: list[Request]) -> list[Completion]:
        if not self.stale:
            return super().sample(requests)
        completions, self._ahead = self._ahead.result() if self._ahead else super().sample(requests), None
        # An epoch's first rollout is sampled when it is needed.
        distance = self._period - self._micro_step % self._period
        step = (self._micro_step + distance) // self.args.gradient_accumulation_steps
        if step < self.state.max_steps and (batch := self._lookahead.peek(distance)) is not None:
            self._ahead = self.engine.submit(self._requests(self._prompts_in(batch), step), self.sampling)
        return completions

    def gathered(self, values: list[Any]) -> Tensor:
        return gather(torch.tensor(values, dtype=torch.float32, device=self.args.device))

    def mine(self, values: Tensor) -> Tensor:
        """This rank's part of what all ranks' completions have."""
        return values.chunk(self.accelerator.num_processes)[self.accelerator.process_index].cpu()

    def add_log_probs(self, examples: list[Example], needs_old: bool) -> None:
        """Add reference log-probs, and old-policy log-probs if they are needed or the rollout serves several steps."""
        if self.stale:
            for example in examples:
                example["old_per_token_logps"] = example["sampling_per_token_logps"]
        elif needs_old or (self.model.training and self.args.gradient_accumulation_steps % self._period):
            self.add_per_token(examples, "old_per_token_logps", partial(self._log_probs, self.policy))
        self._add_reference(examples)

    def _add_reference(self, examples: list[Example]) -> None:
        if self.options.has_reference and "ref_per_token_logps" not in examples[0]:
            with self.reference() as reference:
                self.add_per_token(examples, "ref_per_token_logps", partial(self._log_probs, reference))

    def add_per_token(self, examples: list[Example], name: str, score: Callable[[Batch], Tensor]) -> None:
        rows = self.scored(
            examples, lambda piece: score(self._as_rows(piece))[:, -piece["completion_ids"].size(1) :].cpu()
        )
        for example, row in zip(examples, rows, strict=True):
            length = len(example["completion_ids"])
            example[name] = torch.zeros(length) if row is None else row[:length].clone()

    def _rollout(self, prompts: list[Example]) -> list[Example]:
        examples = self.roll_out(prompts)
        scores = self.gathered([example["scores"] for example in examples])
        self.compute_advantages(examples, scores)
        rewards, by_batch = total_rewards(scores, self.reward_weights), self.options.scale_rewards == "batch"
        groups.add_reward_metrics(self.meter, scores, self.scoring.labels, rewards, self.group_size, by_batch)
        self._add_length_metrics(examples)
        if self.completion_log:
            records = list(map(self._record, examples, self.mine(rewards).tolist()))
            self.completion_log.add([] if self.repeats_first_rank else records, self.mode)
        for example in examples:
            del example["sample"], example["extras"]  # it holds the whole row, and examples travel between ranks
        return examples

    def _add_length_metrics(self, examples: list[Example]) -> None:
        own = [(len(e["prompt"]), len(e["completion_ids"]), e["sample"].truncated) for e in examples]
        prompts, lengths, truncated = zip(*gather_object(own), strict=True)
        if self.model.training:
            self.state.num_input_tokens_seen += sum(prompts) + sum(lengths)
        metrics = {
            "num_tokens": self.state.num_input_tokens_seen,
            "completions/mean_length": fmean(lengths),
            "completions/min_length": float(min(lengths)),
            "completions/max_length": float(max(lengths)),
            "completions/clipped_ratio": fmean(truncated),
        }
        self.meter.add(metrics, len(lengths))

    def _requests(self, prompts: list[Example], *occasion: int) -> list[Request]:
        first = self.accelerator.process_index * len(prompts)
        return self.requests(enumerate(prompts, first), self.group_size, *occasion)

    def _record(self, example: Example, reward: float) -> dict[str, Any]:
        sample = example["sample"]
        return example["extras"] | {
            "prompt": self.source.readable(example["prompt"]),
            **({"media": getattr(example["media"], "labels", [])} if self.vision else {}),
            "question": sample.row.messages[-1]["content"],
            "completion": sample.text,
            **dict(zip(self.scoring.labels, example["scores"], strict=True)),
            "reward": reward,
            "advantages": example["advantages"].mean().item(),
            **({"solution": sample.value("solution")} if self.has_solutions else {}),
        }

    def _as_rows(self, piece: Batch) -> Batch:
        ids, mask = (torch.cat([piece[f"prompt_{n}"], piece[f"completion_{n}"]], dim=1) for n in ("ids", "mask"))
        scored = torch.cat([0 * piece["prompt_mask"], piece["completion_mask"]], dim=1)
        labels = ids.masked_fill(scored == 0, IGNORED)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels} | media_of(piece.get(MEDIA, []))

    @staticmethod
    def _log_probs(model: Any, rows: Batch) -> Tensor:
        return model(**rows, fused_lm_head=True).log_probs
