"""GRPO and its family. TRL computes the advantages within groups, and every loss."""

from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from swiftrl.console import notice
from swiftrl.data.encode import Example
from swiftrl.options.options import Options
from swiftrl.seeds import seeded
from swiftrl.trainers import groups
from swiftrl.trainers.batches import Batch
from swiftrl.trainers.correction import row_mean
from swiftrl.trainers.dead_groups import Watch, refilled
from swiftrl.trainers.loading import read_rows
from swiftrl.trainers.measures import add_means
from swiftrl.trainers.rollouts import RolloutTrainer


class GrpoTrainer(RolloutTrainer):
    def __init__(self, options: Options, **arguments: Any) -> None:
        super().__init__(options, **arguments)
        self._kl_in_reward = options.kl_in_reward and options.beta > 0
        self.beta = 0.0 if self._kl_in_reward else options.beta
        self._watch = Watch(self.reward_func_names, options.reward_weights, options.num_generations)
        self._step_tokens, self._has_run_short = 0.0, False

    def roll_out(self, prompts: list[Example], *attempt: int) -> list[Example]:
        examples = super().roll_out(prompts, *attempt)
        if attempt or not (self.options.dynamic_sample and self.model.training):
            return examples

        def dead(examples: list[Example]) -> Tensor:
            return self._dead(self.gathered([example["scores"] for example in examples]))

        drawn = groups.total_rewards(self.gathered([example["scores"] for example in examples]), self.reward_weights)
        filled, rounds = refilled(
            examples,
            lambda attempt: self.roll_out(self._other_prompts(len(prompts), attempt), attempt),
            dead,
            self.options.max_resample_times,
        )
        self.meter.add({"dynamic_sample/rounds": rounds, "dynamic_sample/first_reward": drawn.nanmean().item()}, 1)
        if not filled and not self._has_run_short:
            self._has_run_short = True
            notice(
                f"--dynamic_sample found too few groups with unequal rewards in {rounds} further rollouts, so this "
                "step trains on the first, as later such steps will. Raise --max_resample_times."
            )
        return filled or examples

    def _other_prompts(self, count: int, attempt: int) -> list[Example]:
        """They follow from the step alone, so they leave the place in the data as it is."""
        size, first = self.group_size, self.accelerator.process_index * count
        draws = seeded((self.args.seed, self._micro_step // self._period, attempt))
        rows = draws.sample(range(len(self.train_dataset)), self.options.generation_batch_size // size)
        with self.clock.phase("data"):
            prompts = read_rows(self.train_dataset, [rows[place // size] for place in range(first, first + count)])
            return self.received(self.load_rows(prompts))

    def _dead(self, scores: Tensor) -> Tensor:
        if self.options.scale_rewards != "gdpo":
            return groups.dead_completions(groups.total_rewards(scores, self.reward_weights), self.group_size)
        columns = (scores * self.reward_weights.to(scores.device)).T.contiguous()
        return torch.stack([groups.dead_completions(column, self.group_size) for column in columns]).all(dim=0)

    def learn_from(self, examples: list[Example], scores: Tensor) -> None:
        options, dead = self.options, self._dead(scores)
        if self.model.training:
            self._watch.see(scores, dead)
        kept = [not (options.overlong_filter and example["sample"].truncated) for example in examples]
        # With no other term in the loss, and no mean that it is part of, a dead group adds exactly nothing.
        counts = options.beta > 0 or self.aux_loss_enabled or options.micro_batch_term
        for example, is_kept, is_dead in zip(examples, kept, self.mine(dead).tolist(), strict=True):
            example["live"] = self._kl_in_reward or (is_kept and bool(counts or not is_dead))
        self.add_log_probs(examples, needs_old=self._kl_in_reward)

        weights = self.reward_weights
        if self._kl_in_reward:  # to TRL it is one more reward
            drifts = [example["old_per_token_logps"] - example["ref_per_token_logps"] for example in examples]
            add_means(self.meter, {"kl": torch.cat(drifts).to(scores.device)})
            kl = self.gathered([drift.sum().item() for drift in drifts]).masked_fill(
                scores.isnan().all(dim=1), torch.nan
            )
            scores, weights = (
                torch.cat([scores, kl[:, None]], dim=1),
                torch.cat([weights, torch.tensor([-options.beta])]),
            )
            dead = groups.dead_completions(groups.total_rewards(scores, weights), self.group_size)
        # Equal rewards leave TRL a rounding error over its epsilon, not zero.
        advantages = self.gathered(self.measure(examples, scores, weights).tolist()).masked_fill(dead, 0.0)
        advantages = self._estimated(advantages, groups.total_rewards(scores, weights))

        tokens = sum(len(example["completion_ids"]) for example, is_kept in zip(examples, kept, strict=True) if is_kept)
        tokens = int(self.gathered([tokens]).sum())
        for example, advantage, is_kept in zip(examples, self.mine(advantages), kept, strict=True):
            example.update(advantages=advantage.reshape(1).clone(), rollout_tokens=tokens)
            example["live"] &= is_kept

    def _estimated(self, advantages: Tensor, rewards: Tensor) -> Tensor:
        estimator = self.options.advantage_estimator
        if estimator == "rloo":
            return groups.leave_one_out(advantages, rewards, self.group_size)
        if estimator == "reinforce_plus_plus" and self.options.scale_rewards == "batch":
            return groups.batch_scaled(advantages, rewards)
        return advantages

    def step_examples(self, batches: list[list[Example]]) -> list[Example]:
        """TRL's dapo and cispo divide by a rollout's tokens, in proportion to the part of it that a step is."""
        examples = super().step_examples(batches)
        self._step_tokens = fmean(example["rollout_tokens"] for example in examples) * len(batches)
        return examples

    def collate(self, examples: list[Example]) -> Batch:
        return super().collate(examples) | {"num_items_in_batch": torch.tensor(self._step_tokens)}

    def piece_weight(self, share: float) -> float:
        return 1.0 if self.loss_type in ("dapo", "cispo") else share  # theirs is a sum already

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        log_probs, *others = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        if log_probs is not None and self.options.importance_sampling_level == "sequence_token":
            # TRL reads these next. Each token's ratio is then its completion's, and its gradient is its own.
            now, piece = log_probs.detach(), self._piece
            drift = row_mean(now - piece.get("old_per_token_logps", now), piece["completion_mask"])
            piece["old_per_token_logps"] = now - drift[:, None]
        return log_probs, *others
