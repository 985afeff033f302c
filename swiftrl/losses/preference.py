"""The losses of DPO, CPO, SimPO, ORPO, KTO and reward models. Each gives one value for each pair or row.

To add one to DPO, write a function of `Pairs`, and give it a row in `DPO_LOSSES`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, sigmoid
from torch.nn.functional import logsigmoid

from swiftrl.losses.masked import masked_mean
from swiftrl.options.options import Options


@dataclass(frozen=True)
class Responses:
    """The chosen or the rejected responses of a micro-batch."""

    log_probs: Tensor  # [pairs]: the policy's, summed over the tokens
    ref_log_probs: Tensor
    token_log_probs: Tensor  # [pairs, tokens]
    mask: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.log_probs - self.ref_log_probs


@dataclass(frozen=True)
class Pairs:
    chosen: Responses
    rejected: Responses

    @property
    def margin(self) -> Tensor:
        return self.chosen.log_ratio - self.rejected.log_ratio


def smoothed_sigmoid(logits: Tensor, label_smoothing: float) -> Tensor:
    """The logistic loss, if that share of the preferences is taken to be the wrong way round."""
    return -(1 - label_smoothing) * logsigmoid(logits) - label_smoothing * logsigmoid(-logits)


def dpo(pairs: Pairs, options: Options) -> Tensor:
    """Rafailov et al., 2023."""
    return smoothed_sigmoid(options.beta * pairs.margin, options.label_smoothing)


def hinge(pairs: Pairs, options: Options) -> Tensor:
    return torch.relu(1 - options.beta * pairs.margin)


def ipo(pairs: Pairs, options: Options) -> Tensor:
    """Azar et al., 2023, with each log-ratio as a mean over its tokens."""
    chosen, rejected = (side.log_ratio / side.mask.sum(dim=1).clamp(min=1) for side in (pairs.chosen, pairs.rejected))
    return (chosen - rejected - 1 / (2 * options.beta)).square()


def robust(pairs: Pairs, options: Options) -> Tensor:
    """Chowdhury et al., 2024: an unbiased estimate of DPO's loss when a known share of the labels is flipped."""
    logits, flipped = options.beta * pairs.margin, options.label_smoothing
    return (flipped * logsigmoid(-logits) - (1 - flipped) * logsigmoid(logits)) / (1 - 2 * flipped)


def exo_pair(pairs: Pairs, options: Options) -> Tensor:
    """Ji et al., 2024: the KL divergence from the policy's preference to the smoothed label."""
    logits, smoothing = options.beta * pairs.margin, options.label_smoothing
    sides = ((logits, 1 - smoothing), (-logits, smoothing))
    return torch.stack([sigmoid(own) * (logsigmoid(own) - math.log(label)) for own, label in sides]).sum(dim=0)


def nca_pair(pairs: Pairs, options: Options) -> Tensor:
    """Chen et al., 2024."""
    chosen, rejected = options.beta * pairs.chosen.log_ratio, options.beta * pairs.rejected.log_ratio
    return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2


def bco_pair(pairs: Pairs, options: Options) -> Tensor:
    """Jung et al., 2024: each response is classified on its own."""
    return -logsigmoid(options.beta * pairs.chosen.log_ratio) - logsigmoid(-options.beta * pairs.rejected.log_ratio)


def sppo_hard(pairs: Pairs, options: Options) -> Tensor:
    """Wu et al., 2024."""
    target = 1 / (2 * options.beta)
    return (pairs.chosen.log_ratio - target).square() + (pairs.rejected.log_ratio + target).square()


def aot(pairs: Pairs, options: Options) -> Tensor:
    """Melnyk et al., 2024: the policy's sorted margins should beat the reference's."""
    own = pairs.chosen.log_probs - pairs.rejected.log_probs
    reference = pairs.chosen.ref_log_probs - pairs.rejected.ref_log_probs
    return smoothed_sigmoid(options.beta * (own.sort().values - reference.sort().values), options.label_smoothing)


def aot_unpaired(pairs: Pairs, options: Options) -> Tensor:
    """The sorted chosen log-ratios should beat the sorted rejected ones."""
    margin = pairs.chosen.log_ratio.sort().values - pairs.rejected.log_ratio.sort().values
    return smoothed_sigmoid(options.beta * margin, options.label_smoothing)


def apo_zero(pairs: Pairs, options: Options) -> Tensor:
    """D'Oosterlinck et al., 2024: make the chosen response likelier, and the rejected one less likely."""
    return sigmoid(-options.beta * pairs.chosen.log_ratio) + sigmoid(options.beta * pairs.rejected.log_ratio)


def apo_down(pairs: Pairs, options: Options) -> Tensor:
    """Make both less likely, and the rejected one more so."""
    return sigmoid(options.beta * pairs.chosen.log_ratio) + sigmoid(-options.beta * pairs.margin)


def discopop(pairs: Pairs, options: Options) -> Tensor:
    """Lu et al., 2024: the logistic loss for negative margins, blending into the exponential one for positive ones."""
    logits = options.beta * pairs.margin
    return torch.lerp(-logsigmoid(logits), (-logits).exp(), sigmoid(logits / options.discopop_tau))


def chosen_nll(pairs: Pairs, options: Options) -> Tensor:
    """The mean over all chosen tokens of the micro-batch, for each pair."""
    return -masked_mean(pairs.chosen.token_log_probs, pairs.chosen.mask).expand_as(pairs.chosen.log_probs)


DPO_LOSSES: dict[str, Callable[[Pairs, Options], Tensor]] = {
    "sigmoid": dpo,
    "hinge": hinge,
    "ipo": ipo,
    "robust": robust,
    "exo_pair": exo_pair,
    "nca_pair": nca_pair,
    "bco_pair": bco_pair,
    "sppo_hard": sppo_hard,
    "aot": aot,
    "aot_unpaired": aot_unpaired,
    "apo_zero": apo_zero,
    "apo_down": apo_down,
    "discopop": discopop,
    "sft": chosen_nll,
}


def reference_free(margin: Tensor, kind: str, beta: float, gamma: float, label_smoothing: float) -> Tensor:
    """CPO (Xu et al., 2024) and SimPO (Meng et al., 2024). `margin` is the chosen log-prob minus the rejected one."""
    if kind == "hinge":
        return torch.relu(1 - beta * margin)
    if kind == "ipo":
        return (margin - 1 / (2 * beta)).square()
    return smoothed_sigmoid(beta * margin - (gamma if kind == "simpo" else 0), label_smoothing)


def log_odds(log_prob: Tensor) -> Tensor:
    """For ORPO (Hong et al., 2024). The clamp keeps the odds of a certain response finite."""
    return log_prob - torch.log(-torch.expm1(log_prob.clamp(max=-1e-7)))


def kto(log_ratio: Tensor, desirable: Tensor, kl: Tensor, beta: float, weights: tuple[float, float]) -> Tensor:
    """Ethayarajh et al., 2024. `weights` are those of desirable and of undesirable rows."""
    gain = beta * (log_ratio - kl)
    return torch.where(desirable, weights[0] * sigmoid(-gain), weights[1] * sigmoid(gain))


def ranking(chosen: Tensor, rejected: Tensor, margin: Tensor, center_coef: float) -> Tensor:
    """The Bradley-Terry loss, plus a term that pulls the sum of each pair's scores toward zero."""
    return -logsigmoid(chosen - rejected - margin) + center_coef * (chosen + rejected).square()
