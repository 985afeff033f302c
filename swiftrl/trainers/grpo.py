"""GRPO and its family."""

from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from swiftrl.console import notice
from swiftrl.data.encode import Example
from swiftrl.losses.advantages import group_advantages, total_rewards, without_signal
from swiftrl.losses.policy import POLICY_LOSSES
from swiftrl.options.options import Options
from swiftrl.seeds import seeded
from swiftrl.trainers.dead_groups import Watch, refilled
from swiftrl.trainers.loading import read_rows
from swiftrl.trainers.measures import add_means
from swiftrl.trainers.policy_loss import PolicyObjective
from swiftrl.trainers.rollouts import RolloutTrainer


class GrpoTrainer(RolloutTrainer):
    def __init__(self, options: Options, **arguments: Any) -> None:
        super().__init__(options, **arguments)
        self._kl_in_reward = options.kl_in_reward and options.beta > 0
        self.objective = PolicyObjective(
            options,
            POLICY_LOSSES[options.loss_type[0]],
            options.importance_sampling_level,
            kl_weight=0.0 if self._kl_in_reward else options.beta,
            entropy_share=options.top_entropy_quantile,
        )
        self._watch = Watch(self.scoring.labels, options.reward_weights, options.num_generations)
        self._has_run_short = False

    def roll_out(self, prompts: list[Example], *attempt: int) -> list[Example]:
        examples = super().roll_out(prompts, *attempt)
        if attempt or not (self.options.dynamic_sample and self.model.training):
            return examples

        def dead(examples: list[Example]) -> Tensor:
            return self._dead(self.gathered([example["scores"] for example in examples]))

        drawn = total_rewards(self.gathered([example["scores"] for example in examples]), self.reward_weights)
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
        return without_signal(scores, self.reward_weights, self.group_size, self.options.scale_rewards)

    def compute_advantages(self, examples: list[Example], scores: Tensor) -> None:
        options, dead = self.options, self._dead(scores)
        if self.model.training:
            self._watch.see(scores, dead)
        kept = [not (options.overlong_filter and example["sample"].truncated) for example in examples]
        # A zero-variance group can skip the forward pass, unless the loss has another term or a mean that it is in.
        counts = options.beta > 0 or self.aux_loss_enabled or options.micro_batch_term
        for example, is_kept, is_dead in zip(examples, kept, self.mine(dead).tolist(), strict=True):
            example["live"] = self._kl_in_reward or (is_kept and bool(counts or not is_dead))
        self.add_log_probs(examples, needs_old=self._kl_in_reward)

        weights = self.reward_weights
        if self._kl_in_reward:  # as one more reward, with a negative weight
            scores = torch.cat([scores, self._kl_scores(examples, scores)[:, None]], dim=1)
            weights = torch.cat([weights, torch.tensor([-options.beta])])
        advantages = group_advantages(
            scores, weights, self.group_size, options.advantage_estimator, options.scale_rewards
        )

        tokens = sum(len(example["completion_ids"]) for example, is_kept in zip(examples, kept, strict=True) if is_kept)
        tokens = int(self.gathered([tokens]).sum())
        for example, advantage, is_kept in zip(examples, self.mine(advantages), kept, strict=True):
            example.update(advantages=advantage.reshape(1).clone(), rollout_tokens=tokens)
            example["live"] &= is_kept

    def _kl_scores(self, examples: list[Example], scores: Tensor) -> Tensor:
        """Each completion's log-ratio to the reference, for all ranks. One that no reward scored gets none."""
        log_ratios = [example["old_per_token_logps"] - example["ref_per_token_logps"] for example in examples]
        add_means(self.meter, {"kl": torch.cat(log_ratios).to(scores.device)})
        sums = self.gathered([log_ratio.sum().item() for log_ratio in log_ratios])
        return sums.masked_fill(scores.isnan().all(dim=1), torch.nan)

    def step_examples(self, batches: list[list[Example]]) -> list[Example]:
        examples, options = super().step_examples(batches), self.options
        completions = options.generation_batch_size if self.model.training else len(examples) * options.world_size
        self.rollout_length = max(1, fmean(example["rollout_tokens"] for example in examples)) / completions
        return examples
