"""The gap between the sampler's log-probs and the trainer's: its metrics, a warning, and the correction for it."""

from torch import Tensor

from swiftrl.console import notice
from swiftrl.losses import correction
from swiftrl.losses.masked import row_mean
from swiftrl.losses.output import Mean, means
from swiftrl.options.options import Options

GAP = "sampler/log_prob_gap"
PREFIX = "rollout_correction/"


class RolloutCorrection:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.mode = options.rollout_importance_sampling_mode if options.has_rewards else None
        self._has_warned = False

    def apply(
        self, log_probs: Tensor, old_log_probs: Tensor, sampler: Tensor, mask: Tensor, is_stale: bool
    ) -> tuple[Tensor, dict[str, Mean]]:
        """The policy's log-probs with their gradients weighted, and the metrics.

        A rollout is stale if it was sampled during the steps before. Its old log-probs are then the sampler's own.
        """
        trainer = log_probs.detach() if is_stale else old_log_probs
        log_ratio = correction.log_ratio_of(trainer, sampler, mask)
        metrics = means({GAP: log_ratio.abs()}, mask)
        if self.mode or self.options.log_rollout_offpolicy_metrics:
            metrics |= means(_prefixed(correction.token_metrics(log_ratio)), mask)
            metrics |= means(_prefixed(correction.completion_metrics(trainer, sampler, mask)), mask.any(dim=1))
        if not self.mode:
            return log_probs, metrics
        cap = self.options.rollout_importance_sampling_threshold
        weights, over = correction.importance_weights(log_ratio, mask, self.mode, cap)
        metrics |= means(
            _prefixed({"is_weight_mean": weights, "clipped_frac": over, "is_weight_square": weights**2}), mask
        )
        if is_stale:  # the loss multiplies by this ratio already, and the capped weight is to replace it
            by_token = self.options.importance_sampling_level == "token" or self.options.method != "grpo"
            weights = weights / (log_ratio if by_token else row_mean(log_ratio, mask)[:, None]).exp()
        return correction.weighted(log_probs, weights), metrics

    def postprocess_logs(self, logs: dict[str, float]) -> None:
        """Add the effective sample size, and warn once if the sampler is far from the policy."""
        for split in ("", "eval_"):
            if (square := logs.pop(f"{split}{PREFIX}is_weight_square", None)) is not None:
                logs[f"{split}{PREFIX}ess"] = logs[f"{split}{PREFIX}is_weight_mean"] ** 2 / (square or 1.0)
        options = self.options
        if logs.get(GAP, 0.0) <= (0.3 if options.async_generate else 0.1) or self._has_warned:
            return
        self._has_warned = True
        fixes = []
        if options.async_generate:
            fixes.append("a lower --learning_rate")
        if options.has_rewards and not self.mode:
            fixes.append("--rollout_importance_sampling_mode token_truncate, which corrects for it")
        if options.engine:
            fixes.append("the built-in sampler, to see whether vLLM is the cause")
        notice(
            f"the sampler's log-probabilities are {logs[GAP]:.2g} a token from the trainer's, so the samples are "
            f"not quite this policy's. Try {'; '.join(fixes) or '--sampler_merge_weights false'}."
        )


def _prefixed(metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    return {PREFIX + name: values for name, values in metrics.items()}
