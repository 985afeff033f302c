"""Comparing the trainer with the engine that sampled, at every pass: metrics, a warning, and the correction."""

from torch import Tensor

from swiftrl.console import notice
from swiftrl.losses.masked import row_mean
from swiftrl.options.options import Options
from swiftrl.runs.meter import Meter
from swiftrl.trainers import correction
from swiftrl.trainers.measures import add_means

GAP = "sampler/log_prob_gap"
PREFIX = "rollout_correction/"


class Gap:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.mode = options.rollout_importance_sampling_mode if options.has_rewards else None
        self._has_warned = False

    def corrected(self, log_probs: Tensor, batch: dict[str, Tensor], meter: Meter, stale: bool) -> Tensor:
        """The policy's log-probabilities, for the loss. If `stale`, the loss's own ratio is against the sampler."""
        mask, sampler = batch["completion_mask"], batch["sampling_per_token_logps"]
        trainer = log_probs.detach() if stale else batch.get("old_per_token_logps", log_probs.detach())
        log_ratio = correction.log_ratio_of(trainer, sampler, mask)
        measures = {GAP: log_ratio.abs()}
        if self.mode or self.options.log_rollout_offpolicy_metrics:
            measures |= _prefixed(correction.token_measures(log_ratio))
            add_means(meter, _prefixed(correction.completion_measures(trainer, sampler, mask)), mask.any(dim=1))
        if self.mode:
            cap = self.options.rollout_importance_sampling_threshold
            weights, over = correction.importance_weights(log_ratio, mask, self.mode, cap)
            measures |= _prefixed({"is_weight_mean": weights, "clipped_frac": over, "is_weight_square": weights**2})
            if stale:  # the loss has a ratio of its own, whose place the weight takes
                by_token = self.options.importance_sampling_level == "token" or self.options.method != "grpo"
                weights = weights / (log_ratio if by_token else row_mean(log_ratio, mask)[:, None]).exp()
            log_probs = correction.weighted(log_probs, weights)
        add_means(meter, measures, mask)
        return log_probs

    def review(self, logs: dict[str, float]) -> None:
        """Complete a log row, and warn once if the sampler is far from the policy."""
        for split in ("", "eval_"):
            if (square := logs.pop(f"{split}{PREFIX}is_weight_square", None)) is not None:
                logs[f"{split}{PREFIX}ess"] = logs[f"{split}{PREFIX}is_weight_mean"] ** 2 / (square or 1.0)
        options = self.options
        if logs.get(GAP, 0.0) > (0.3 if options.async_generate else 0.1) and not self._has_warned:
            self._has_warned = True
            can_correct = options.has_rewards and not self.mode
            suggestions = ["a lower --learning_rate"] * options.async_generate
            suggestions += ["--rollout_importance_sampling_mode token_truncate, which corrects for it"] * can_correct
            suggestions += ["the built-in sampler, to see whether vLLM is the cause"] if options.engine else []
            notice(
                f"the sampler's log-probabilities are {logs[GAP]:.2g} a token from the trainer's, so the samples are "
                f"not quite this policy's. Try {'; '.join(suggestions) or '--sampler_merge_weights false'}."
            )


def _prefixed(measures: dict[str, Tensor]) -> dict[str, Tensor]:
    return {PREFIX + name: values for name, values in measures.items()}
