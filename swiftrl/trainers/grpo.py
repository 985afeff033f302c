"""GRPO. TRL computes advantages and the loss; sampling, scoring and the cutting of batches are ours."""

import pickle
import random
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import torch
from accelerate.utils import gather
from torch import Tensor
from trl import GRPOTrainer

from swiftrl import ranks
from swiftrl.data.encode import Example
from swiftrl.model.merged import Rounding
from swiftrl.model.parts import placeholder_ids
from swiftrl.model.shards import require_finite
from swiftrl.model.source import UNLIMITED, ModelSource
from swiftrl.options.options import Options
from swiftrl.packing.cuts import Shape
from swiftrl.rewards.scorer import Scorer
from swiftrl.rewards.styles import Sample
from swiftrl.rollout.engine import Completion, Request, Sampling
from swiftrl.rollout.vllm.remote import Servers
from swiftrl.runs.completions import CompletionLog
from swiftrl.trainers import groups
from swiftrl.trainers.engines import build_engine
from swiftrl.trainers.gap import UPDATE_KEPT, Gap
from swiftrl.trainers.lookahead import Lookahead
from swiftrl.trainers.pieces import PieceTrainer, media_of


@dataclass
class Rollout:
    """What our overrides hand to each other while TRL works through one batch of prompts."""

    prompts: list[Example]
    completions: list[Completion] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    scores: Tensor = field(default_factory=lambda: torch.empty(0))  # [completions of all ranks, rewards]
    passes: int = 0  # by the old policy and the reference


class GrpoTrainer(PieceTrainer, GRPOTrainer):
    def __init__(
        self,
        options: Options,
        source: ModelSource,
        scorer: Scorer,
        completion_log: CompletionLog | None,
        servers: Servers,
        **arguments: Any,
    ) -> None:
        super().__init__(options, reward_funcs=[reward.function for reward in scorer.rewards], **arguments)
        self.reward_func_names = [reward.label for reward in scorer.rewards]
        self.source, self.scorer, self.completion_log = source, scorer, completion_log
        if completion_log:
            self.add_callback(completion_log)
        self.sampling = Sampling(
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            stop_ids=tuple(source.stop_ids),
            stop_words=tuple(options.stop_words),
            banned_ids=tuple(placeholder_ids(source.config)),
        )
        self.servers, self.gap, self.rounding = servers, Gap(options), Rounding()
        self._period = options.steps_per_generation * options.num_iterations  # micro-steps a rollout
        self._lookahead = Lookahead(self._period if options.async_generate else 0)
        self._ahead: Future[list[Completion]] | None = None  # the next rollout, if it is being sampled already
        self._buffer: list[Example] = []
        self._micro_step = 0

    def settle(self) -> None:
        super().settle()
        self.engine: Any = build_engine(self, self.servers, self.rounding)
        self.rounding.take()  # the self-check's

    def close(self) -> None:
        if self.options.engine == "colocate":
            ranks.meet()
            self.engine.close()
        super().close()

    def fetch(self, batches: Iterator[Any], count: int) -> list[Any]:
        return self._lookahead.take(batches, count)

    def shape(self, example: Example) -> Shape:
        return Shape.of(
            example["prompt_ids"], len(example["completion_ids"]), live=example["live"], media=example["media"]
        )

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        self._piece_media = media_of([example["media"] for example in examples])  # TRL's loss would not pass it on
        return groups.collate(examples, self.source.tokenizer.pad_token_id)

    def examples(self, batch: list[Example]) -> list[Example]:
        """The loader repeats a rollout's prompts for each of its micro-steps. Unlike TRL, keep its groups together."""
        if not self.model.training:
            return self._roll_out(batch)
        parts, size = self.args.steps_per_generation, self.args.per_device_train_batch_size
        if not self._buffer:  # a resumed run starts part of the way in
            self._micro_step = self.state.global_step * self.args.gradient_accumulation_steps
        self._lookahead.advance()
        if not self._buffer or self._micro_step % self._period == 0:
            self._buffer = self._roll_out(batch)
        start = self._micro_step % parts * size
        self._micro_step += 1
        return self._buffer[start : start + size]

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self._piece = inputs
        return super().compute_loss(model, inputs, *args, **kwargs)

    def review(self, logs: dict[str, float]) -> None:
        self.gap.review(logs)

    @property
    def _group_size(self) -> int:
        return int(self.num_generations if self.model.training else self.num_generations_eval)

    @property
    def _stale(self) -> bool:
        """Whether the loss's ratio is taken against the sampler, which may be a rollout behind."""
        return self.options.async_generate and self.model.training

    def _roll_out(self, prompts: list[Example]) -> list[Example]:
        self._rollout = rollout = Rollout(prompts)
        batch = self._generate_and_score_completions(prompts)
        if self._stale:
            batch["old_per_token_logps"] = batch["sampling_per_token_logps"]
        first = self.accelerator.process_index * len(prompts)
        mine = slice(first, first + len(prompts))
        rewards = groups.total_rewards(rollout.scores, self.reward_weights)
        dead = groups.dead_completions(rewards, self._group_size)
        # Equal rewards leave TRL a rounding error over its epsilon, not zero.
        batch["advantages"] = batch["advantages"].masked_fill(dead[mine], 0.0)

        truncated = gather(rewards.new_tensor([completion.truncated for completion in rollout.completions]))
        metrics = {name: value for name, value in self.take_trl_metrics().items() if "terminated" not in name}
        metrics |= groups.reward_metrics(rewards, dead, self._group_size)
        metrics["completions/clipped_ratio"] = truncated.mean().item()  # TRL counts a stop word as clipping
        if (kept := self.rounding.take()) is not None:
            metrics[UPDATE_KEPT] = kept
        self.meters[self.mode].add(metrics, len(rewards))
        if self.completion_log:
            self.completion_log.add(self._records(rollout, rewards[mine], rollout.scores[mine], batch), self.mode)
        # With no other term in the loss, a dead group's gradient is exactly zero.
        examples = groups.split(batch, live=(~dead[mine] | (self.beta != 0 or self.aux_loss_enabled)).tolist())
        return [example | {"media": prompt.get("media")} for example, prompt in zip(examples, prompts, strict=True)]

    def _records(
        self, rollout: Rollout, rewards: Tensor, scores: Tensor, batch: dict[str, Tensor]
    ) -> list[dict[str, Any]]:
        return [
            {
                "prompt": self.source.readable(rollout.prompts[index]["prompt"]),
                **({"media": getattr(rollout.prompts[index]["media"], "labels", [])} if self.vision else {}),
                "question": sample.row.messages[-1]["content"],
                "completion": sample.text,
                **dict(zip(self.reward_func_names, scores[index].tolist(), strict=True)),
                "reward": rewards[index].item(),
                "advantages": batch["advantages"][index].item(),
                **({"solution": sample.value("solution")} if "solution" in self.scorer.columns else {}),
            }
            for index, sample in enumerate(rollout.samples)
        ]

    def _requests(self, prompts: list[Example], step: int) -> list[Request]:
        """Seeds follow from the run, the step and the prompt, so samples do not depend on how a batch is split."""
        first = self.accelerator.process_index * len(prompts)
        reach = min(self.source.context_size, (self.options.engine and self.options.vllm_max_model_len) or UNLIMITED)
        requests = []
        for group, run in groupby(enumerate(prompts, first), key=lambda item: item[0] // self._group_size):
            (place, prompt), *others = run  # a group may straddle two ranks
            # Every evaluation draws the same numbers, which makes before and after comparable.
            occasion = (step, group) if self.model.training else "eval"
            media = prompt.get("media")
            identity = (prompt["prompt"], media.line) if media else prompt["prompt"]
            seed = random.Random(repr((self.args.seed, occasion, identity))).getrandbits(31)
            seed += place % self._group_size
            room = min(self.max_completion_length, reach - len(prompt["prompt"]))
            requests.append(Request(prompt["prompt"], 1 + len(others), room, seed, media))
        return requests

    def _sample_ahead(self) -> None:
        """An epoch's first rollout, and a resumed run's, are sampled when they are needed."""
        distance = self._period - self._micro_step % self._period
        step = (self._micro_step + distance) // self.args.gradient_accumulation_steps
        if step < self.state.max_steps and (prompts := self._lookahead.peek(distance)):
            self._ahead = self.engine.submit(self._requests(prompts, step), self.sampling)

    # TRL calls the methods below from `_generate_and_score_completions` and from its loss.

    def _tokenize_prompts(self, prompts: list[list[int]]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return prompts, None, {}

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> tuple[list[list[int]], list[list[float]], None]:
        step = self.state.global_step
        require_finite(self.model, step)
        with self.clock.phase("generate"), self.accelerator.autocast():
            if self._stale and self._ahead:
                completions, self._ahead = self._ahead.result(), None
            else:
                completions = self.engine.generate(self._requests(self._rollout.prompts, step), self.sampling)
            if self._stale:
                self._sample_ahead()
        self._rollout.completions = completions
        self.wait_for_ranks()
        return [c.token_ids for c in completions], [c.log_probs for c in completions], None

    def _calculate_rewards(self, inputs: list[Example], *args: Any) -> Tensor:
        rollout = self._rollout
        for prompt, completion in zip(inputs, rollout.completions, strict=True):
            ids = completion.token_ids
            # Other special tokens stay: some models' <think> is one, and rewards look for it.
            text = self.source.tokenizer.decode(ids[:-1] if ids[-1] in self.sampling.stop_ids else ids)
            rollout.samples.append(
                Sample(pickle.loads(prompt["row"]), prompt["prefix"] + text, ids, completion.truncated)
            )
        with self.clock.phase("reward"), torch.no_grad():
            scores = torch.tensor(self.scorer.score(rollout.samples, self.state), device=self.args.device)
        self.wait_for_ranks()
        rollout.scores = gather(scores.T.contiguous())
        return rollout.scores

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids: Tensor, mask: Tensor, completion_width: int, batch_size: int | None = None, **kwargs: Any
    ) -> tuple[Tensor, Any, Any]:
        score = super()._get_per_token_logps_and_entropies
        if batch_size is None:  # the loss is scoring one piece
            log_probs, entropies, balance = score(
                partial(model, **self._piece_media), ids, mask, completion_width, **kwargs
            )
            return self.gap.corrected(log_probs, self._piece, self.meters[self.mode], self._stale), entropies, balance
        self._rollout.passes += 1
        if self._stale and self._rollout.passes == 1 and self.args.gradient_accumulation_steps % self._period:
            return torch.empty(0), None, None  # TRL asks for the old policy's first, and the sampler's take their place
        # The reference or old policy scores the whole rollout. TRL would cut it through the groups.
        pairs = zip(self._rollout.prompts, self._rollout.completions, strict=True)
        shown = [prompt.get("media") for prompt in self._rollout.prompts]
        order, pieces, _ = self.plan([Shape.of(p["prompt"], len(c.token_ids), media=p.get("media")) for p, c in pairs])
        log_probs = torch.zeros(len(ids), completion_width, device=ids.device)
        with self.clock.phase("reference"):
            for piece in pieces:
                rows = order[piece]
                call = partial(model, **media_of([shown[row] for row in rows]))
                log_probs[rows] = score(call, ids[rows], mask[rows], completion_width, **kwargs)[0]
        self.wait_for_ranks()
        return log_probs, None, None
