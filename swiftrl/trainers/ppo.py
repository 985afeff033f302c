"""PPO: GRPO's rollouts and clipping, with a critic in place of the group's mean."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import add_fused_lm_head

from swiftrl.data.encode import IGNORED, Example
from swiftrl.losses.advantages import gae, total_rewards
from swiftrl.losses.masked import masked_mean
from swiftrl.losses.policy import PolicyLoss, clipped, clipped_value_error
from swiftrl.model.checkpointing import set_checkpointing
from swiftrl.model.head import Head
from swiftrl.model.load import causal_lm
from swiftrl.options.options import Options
from swiftrl.packing.cuts import Shape
from swiftrl.packing.reader import in_rows, reading, reading_scores
from swiftrl.trainers import groups
from swiftrl.trainers.batches import Batch, row_batch, row_shape
from swiftrl.trainers.critic import ActorCritic
from swiftrl.trainers.extras import Extras
from swiftrl.trainers.measures import add_means, mean_and_variance
from swiftrl.trainers.policy_loss import PolicyObjective
from swiftrl.trainers.rates import rates_of
from swiftrl.trainers.rollouts import RolloutTrainer


class PpoTrainer(RolloutTrainer):
    model: Any

    def __init__(self, options: Options, critic: Any, ptx_rows: Any, **arguments: Any) -> None:
        super().__init__(options, **arguments)
        self.objective = PolicyObjective(options, PolicyLoss(clipped, "micro_batch"))
        self.pair, self.ptx_rows = ActorCritic(self.model, critic), ptx_rows
        self.critic = causal_lm(critic if options.deepspeed else critic.to(self.args.device))
        self.strangers.append(self.critic)
        self.widen(self.critic)
        add_fused_lm_head(self.critic, self.head_temperature)  # for the self-check
        trained = {name: parameter for name, parameter in self.critic.named_parameters() if parameter.requires_grad}
        self.extras.append(Extras("critic", self.critic, trained, self.resting))

    @property
    def scored_models(self) -> list[Any]:
        return [*super().scored_models, self.critic]

    @property
    def engines(self) -> list[Any]:
        return [*super().engines[:-1], partial(self.model_wrapped, "critic")]

    @property
    def policy(self) -> Any:
        return self.pair

    def use_checkpointing(self, on: bool) -> None:
        super().use_checkpointing(on)
        set_checkpointing(self.critic, on, self.options.gradient_checkpointing_kwargs)

    def trial_loss(self, rows: Batch) -> Tensor:
        output, values = self.pair("both", **rows, fused_lm_head=True)
        return output.log_probs.mean() + values.mean()

    def learning_rates(self) -> dict[Any, float]:
        options, is_vlm = self.options, bool(self.vision)
        own = options.learning_rate if options.critic_learning_rate is None else options.critic_learning_rate
        actor = rates_of(causal_lm(self.pair.actor), options, is_vlm, options.learning_rate)
        return rates_of(self.critic, options, is_vlm, own) | actor

    def shape(self, example: Example) -> Shape:
        """Every token counts alike."""
        if "labels" in example:
            return row_shape(example)
        return replace(super().shape(example), units=example["live"] * len(example["completion_ids"]))

    def collate(self, examples: list[Example]) -> Batch:
        return row_batch(examples, self.pad_id) if "labels" in examples[0] else super().collate(examples)

    def compute_advantages(self, examples: list[Example], scores: Tensor) -> None:
        options, device = self.options, self.args.device
        self.critic.train(self.model.training)  # transformers switches only its own model to evaluation
        final = self.mine(total_rewards(scores, self.reward_weights))
        truncated = torch.tensor([example["sample"].truncated for example in examples])
        final = final - (options.missing_eos_penalty or 0.0) * truncated
        for example, left_out in zip(examples, final.isnan() | (truncated & options.overlong_filter), strict=True):
            example["live"] = not left_out
        self.add_log_probs(examples, needs_old=options.has_reference)
        self.add_per_token(examples, "old_values", self._values)

        batch = {name: rows.to(device) for name, rows in groups.collate(examples, self.pad_id).items()}
        mask, values = batch["completion_mask"], batch["old_values"] * batch["completion_mask"]
        rewards = torch.zeros_like(values)
        if options.has_reference:
            drift = batch["old_per_token_logps"] - batch["ref_per_token_logps"]
            add_means(self.meter, {"kl": drift}, mask)
            rewards -= options.kl_coef * drift
        ends = [len(example["completion_ids"]) - 1 for example in examples]
        rewards[range(len(examples)), ends] += final.nan_to_num(0.0).to(device)
        if options.whiten_rewards:
            mean, variance = mean_and_variance(rewards, mask)
            rewards = (rewards - mean) / (variance + 1e-8) ** 0.5 + mean
        advantages = gae(rewards * mask, values, options.gamma, options.lam)
        returns = advantages + values
        mean, variance = mean_and_variance(advantages, mask)
        add_means(self.meter, {"critic/value": values, "critic/return": returns}, mask)
        if spread := mean_and_variance(returns, mask)[1]:
            self.meter.add({"critic/explained_variance": 1 - variance / spread}, len(scores))
        advantages = mask * (advantages - mean) / (variance + 1e-8) ** 0.5
        for example, end, *rows in zip(examples, ends, advantages.cpu(), returns.cpu(), strict=True):
            example["advantages"], example["returns"] = (row[: end + 1].clone() for row in rows)

    def _values(self, rows: Batch) -> Tensor:
        return in_rows(self.pair("critic", **rows, **reading_scores(self.critic)), rows["labels"][:, 1:] != IGNORED)

    def run_pieces(self, model: Any, examples: list[Example], sizes: list[int] | None, final: bool = True) -> Tensor:
        if not self.model.training:
            return super().run_pieces(self.pair, examples, sizes)
        if not self.ptx_rows:
            return super().run_pieces(model, examples, sizes)
        # As many rows as completions. They go first, since the last pass must reach the critic too.
        count = self.options.per_device_train_batch_size * self.options.gradient_accumulation_steps
        first = (self.state.global_step * self.options.world_size + self.accelerator.process_index) * count
        rows = [self.ptx_rows[place % len(self.ptx_rows)] for place in range(first, first + count)]
        return super().run_pieces(model, rows, None, final=False) + super().run_pieces(model, examples, sizes)

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        if "labels" in inputs:
            return self.options.ptx_coef * self._pretraining_loss(model, inputs)
        found = []

        def actor(**rows: Any) -> Any:
            output, values = model("both", **rows)
            found.append(values)
            return output

        policy_loss, mask = super().compute_loss(actor, inputs, *args, **kwargs), inputs["completion_mask"]
        values, old = in_rows(found[0], mask), inputs["old_values"]
        errors = clipped_value_error(values, old, inputs["returns"], self.options.cliprange_value)
        add_means(self.meter, {"critic/loss": errors}, mask)
        return policy_loss + self.options.vf_coef * masked_mean(errors, mask)

    def _pretraining_loss(self, model: Any, rows: Batch) -> Tensor:
        """At temperature 1, unlike the policy's own scores."""
        weights = rows.pop("weights", None)
        with self.accelerator.autocast():
            nll = -model(**rows, **reading(lambda *read: Head.of(causal_lm(self.model)).log_probs(*read)))
        add_means(self.meter, {"ptx_loss": nll})
        return (nll if weights is None else nll * weights[rows["labels"] != IGNORED]).mean()

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        """Set `self.model` to the actor-critic pair while Trainer builds the optimizer and the DDP wrapper."""
        self.model = self.model_wrapped = self.pair
        try:
            return super()._prepare_for_training(*args, **kwargs)
        finally:
            self.model = self.callback_handler.model = self.pair.actor

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        """Under ZeRO-3 it is given both models' weights."""
        if state_dict is not None:
            state_dict = {n.removeprefix("actor."): w for n, w in state_dict.items() if n.startswith("actor.")}
        super()._save(output_dir, state_dict)
