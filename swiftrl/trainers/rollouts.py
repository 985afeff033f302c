"""What GRPO and PPO share: TRL's loader and loss, fed with rollouts whose groups stay together.

An example is one completion, with a tensor for each thing that is known of its tokens.
"""

import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather
from torch import Tensor
from trl import GRPOTrainer

from swiftrl.data.encode import IGNORED, Example
from swiftrl.options.options import Options
from swiftrl.packing.cuts import Shape
from swiftrl.rewards.scorer import Scorer
from swiftrl.rewards.styles import Sample
from swiftrl.rollout.engine import Completion, Request
from swiftrl.runs.completions import CompletionLog
from swiftrl.trainers import groups
from swiftrl.trainers.batches import Batch, media_of
from swiftrl.trainers.lookahead import Lookahead
from swiftrl.trainers.reference import Reference
from swiftrl.trainers.sampling import SamplingTrainer
from swiftrl.trainers.zero import ShardedScoring


class RolloutTrainer(SamplingTrainer, GRPOTrainer):
    """A subclass defines `learn_from`."""

    reward_weights: Tensor

    def __init__(
        self,
        options: Options,
        scorer: Scorer,
        judges: list[Any],
        completion_log: CompletionLog | None,
        reference: Any = None,
        **arguments: Any,
    ) -> None:
        super().__init__(options, reward_funcs=[reward.function for reward in scorer.rewards], **arguments)
        self.reward_func_names = [reward.label for reward in scorer.rewards]
        self.scorer, self.judges, self.completion_log = scorer, judges, completion_log
        for reward in scorer.rewards:
            if isinstance(reward.function, ShardedScoring):
                reward.function.shard(self.accelerator)
        if completion_log:
            self.add_callback(completion_log)
        if reference is not None:
            self.ref_model = self.adopt(reference)
        self.reference = Reference(self)
        self.beta = 0.0  # the weight of the KL term in TRL's loss
        self._period = options.steps_per_generation * options.num_iterations  # micro-steps a rollout
        self._lookahead = Lookahead(self._period if options.async_generate else 0)
        self._ahead: Future[list[Completion]] | None = None  # the next rollout, if it is being sampled already
        self._buffer: list[Example] = []
        self._micro_step = 0

    def put_to_rest(self) -> None:
        references = [self.ref_model] * (self.options.offload_ref_model and self.ref_model is not None)
        for model in references + self.judges * self.options.offload_reward_model:
            self.resting.add(model)

    def fetch(self, batches: Iterator[Any], count: int) -> list[Any]:
        return self._lookahead.take(batches, count)

    def shape(self, example: Example) -> Shape:
        return Shape.of(example["prompt"], len(example["completion_ids"]), live=example["live"], media=example["media"])

    def collate(self, examples: list[Example]) -> Batch:
        self._piece_media = media_of([example["media"] for example in examples])  # TRL's loss would not pass it on
        return groups.collate(examples, self.pad_id)

    def examples(self, batch: list[Example]) -> list[Example]:
        """The loader repeats a rollout's prompts for each of its micro-steps. Unlike TRL, keep its groups together."""
        if not self.model.training:
            return self._rollout(batch)
        parts, size = self.args.steps_per_generation, self.args.per_device_train_batch_size
        if not self._buffer:  # a resumed run starts part of the way in
            self._micro_step = self.state.global_step * self.args.gradient_accumulation_steps
        self._lookahead.advance()
        if not self._buffer or self._micro_step % self._period == 0:
            self._buffer = self._rollout(batch)
        start = self._micro_step % parts * size
        self._micro_step += 1
        return self._buffer[start : start + size]

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        self._piece = inputs
        return super().compute_loss(model, inputs, *args, **kwargs)

    @property
    def group_size(self) -> int:
        return int(self.num_generations if self.model.training else self.num_generations_eval)

    @property
    def stale(self) -> bool:
        """Whether the loss's ratio is taken against the sampler, which may be a rollout behind."""
        return self.options.async_generate and self.model.training

    def learn_from(self, examples: list[Example], scores: Tensor) -> None:
        """Give this rank's completions their advantages. `scores` is [completions of all ranks, rewards]."""
        raise NotImplementedError

    def roll_out(self, prompts: list[Example], *attempt: int) -> list[Example]:
        """Completions, with their `sample` and `scores`."""
        completions = self.generate(self._requests(prompts, self.state.global_step, *attempt))
        samples = list(map(self._sample_of, prompts, completions))
        with self.resting.awake(*self.judges), self.clock.phase("reward"), torch.no_grad():
            scores = self.scorer.score(samples, self.state)
        self.wait_for_ranks()
        return [
            {
                "prompt": prompt["prompt"],
                "media": prompt.get("media"),
                "completion_ids": torch.tensor(completion.token_ids),
                "sampling_per_token_logps": torch.tensor(completion.log_probs),
                "live": True,
                "sample": sample,
                "scores": own,
            }
            for prompt, completion, sample, *own in zip(prompts, completions, samples, *scores, strict=True)
        ]

    def sample(self, requests: list[Request]) -> list[Completion]:
        if not self.stale:
            return super().sample(requests)
        completions, self._ahead = self._ahead.result() if self._ahead else super().sample(requests), None
        # An epoch's first rollout, and a resumed run's, are sampled when they are needed.
        distance = self._period - self._micro_step % self._period
        step = (self._micro_step + distance) // self.args.gradient_accumulation_steps
        if step < self.state.max_steps and (prompts := self._lookahead.peek(distance)):
            self._ahead = self.engine.submit(self._requests(prompts, step), self.sampling)
        return completions

    def gathered(self, values: list[Any]) -> Tensor:
        return gather(torch.tensor(values, dtype=torch.float32, device=self.args.device))

    def mine(self, values: Tensor) -> Tensor:
        """This rank's part of what all ranks' completions have."""
        return values.chunk(self.accelerator.num_processes)[self.accelerator.process_index].cpu()

    def add_log_probs(self, examples: list[Example], needs_old: bool) -> None:
        """The reference's, and the policy's as it sampled if they are needed or it will have moved."""
        if self.stale:
            for example in examples:
                example["old_per_token_logps"] = example["sampling_per_token_logps"]
        elif needs_old or (self.model.training and self.args.gradient_accumulation_steps % self._period):
            self.add_per_token(examples, "old_per_token_logps", partial(self._log_probs, self.policy))
        if self.options.has_reference:
            with self.reference() as reference:
                self.add_per_token(examples, "ref_per_token_logps", partial(self._log_probs, reference))

    def add_per_token(self, examples: list[Example], name: str, score: Callable[[Batch], Tensor]) -> None:
        rows = self.scored(
            examples, lambda piece: score(self._as_rows(piece))[:, -piece["completion_ids"].size(1) :].cpu()
        )
        for example, row in zip(examples, rows, strict=True):
            length = len(example["completion_ids"])
            example[name] = torch.zeros(length) if row is None else row[:length].clone()

    def measure(self, examples: list[Example], scores: Tensor, weights: Tensor) -> Tensor:
        """Have TRL measure the rollout. Returns the advantages that it gives this rank's completions."""
        self._replayed = [example["completion_ids"].tolist() for example in examples], scores
        own = self.beta, self.reward_weights
        self.beta, self.reward_weights = 0.0, weights  # the reference has scored already
        batch = self._generate_and_score_completions([{"prompt": example["prompt"]} for example in examples])
        self.beta, self.reward_weights = own
        return batch["advantages"]

    def _rollout(self, prompts: list[Example]) -> list[Example]:
        examples = self.roll_out(prompts)
        scores = self.gathered([example["scores"] for example in examples])
        self.learn_from(examples, scores)
        rewards = groups.total_rewards(scores, self.reward_weights)
        metrics = {name: value for name, value in self.take_trl_metrics().items() if "terminated" not in name}
        dead = groups.dead_completions(rewards, self.group_size)
        metrics |= groups.reward_metrics(rewards, dead, self.group_size, self.options.scale_rewards == "batch")
        if self.group_size == 1:
            del metrics["frac_reward_zero_std"]
        # TRL counts a stop word as clipping.
        metrics["completions/clipped_ratio"] = self.gathered([e["sample"].truncated for e in examples]).mean().item()
        self.meter.add(metrics, len(rewards))
        if self.completion_log:
            self.completion_log.add(list(map(self._record, examples, self.mine(rewards).tolist())), self.mode)
        for example in examples:
            del example["sample"]  # it holds the whole row, and examples travel between ranks
        return examples

    def _requests(self, prompts: list[Example], *occasion: int) -> list[Request]:
        first = self.accelerator.process_index * len(prompts)
        return self.requests(enumerate(prompts, first), self.group_size, *occasion)

    def _sample_of(self, prompt: Example, completion: Completion) -> Sample:
        ids = completion.token_ids
        # Other special tokens stay: some models' <think> is one, and rewards look for it.
        text = self.source.tokenizer.decode(ids[:-1] if ids[-1] in self.sampling.stop_ids else ids)
        return Sample(pickle.loads(prompt["row"]), prompt["prefix"] + text, ids, completion.truncated)

    def _record(self, example: Example, reward: float) -> dict[str, Any]:
        sample = example["sample"]
        return {
            "prompt": self.source.readable(example["prompt"]),
            **({"media": getattr(example["media"], "labels", [])} if self.vision else {}),
            "question": sample.row.messages[-1]["content"],
            "completion": sample.text,
            **dict(zip(self.reward_func_names, example["scores"], strict=True)),
            "reward": reward,
            "advantages": example["advantages"].mean().item(),
            **({"solution": sample.value("solution")} if "solution" in self.scorer.columns else {}),
        }

    def _as_rows(self, piece: Batch) -> Batch:
        ids, mask = (torch.cat([piece[f"prompt_{n}"], piece[f"completion_{n}"]], dim=1) for n in ("ids", "mask"))
        scored = torch.cat([0 * piece["prompt_mask"], piece["completion_mask"]], dim=1)
        labels = ids.masked_fill(scored == 0, IGNORED)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels, **self._piece_media}

    @staticmethod
    def _log_probs(model: Any, rows: Batch) -> Tensor:
        return model(**rows, fused_lm_head=True).log_probs

    # TRL calls the methods below from `_generate_and_score_completions` and from its loss.

    def _tokenize_prompts(self, prompts: list[list[int]]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return prompts, None, {}

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> tuple[list[list[int]], None, None]:
        return self._replayed[0], None, None

    def _calculate_rewards(self, inputs: list[Example], *args: Any) -> Tensor:
        return self._replayed[1]

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids: Tensor, mask: Tensor, completion_width: int, batch_size: int | None = None, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        if batch_size:  # it asks for the old policy's scores of a rollout, which it would cut through the groups
            return None, None, None
        log_probs, entropies, balance = super()._get_per_token_logps_and_entropies(
            partial(model, **self._piece_media), ids, mask, completion_width, **kwargs
        )
        return self.gap.corrected(log_probs, self._piece, self.meter, self.stale), entropies, balance
