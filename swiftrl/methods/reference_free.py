"""ORPO, CPO and SimPO: preference pairs without a reference model."""

from torch.nn.functional import logsigmoid

from swiftrl.data.loaded import LoadedRow
from swiftrl.losses import preference
from swiftrl.losses.masked import masked_mean, row_mean
from swiftrl.losses.output import LossOutput, means
from swiftrl.methods.pairs import pair_units, reward_metrics, sides
from swiftrl.model.head import LogProbHead
from swiftrl.packing.forward import Outputs
from swiftrl.packing.sequence import Unit
from swiftrl.train.data_order import Step
from swiftrl.train.method import Method

LENGTH_NORMALISED = ("orpo", "simpo", "ipo")  # these losses take a response's mean log-prob, not its sum


class ReferenceFreePreference(Method[None]):
    head = LogProbHead()

    def prepare(self, step: Step[LoadedRow]) -> list[list[Unit[None]]]:
        return pair_units(step)

    def loss(self, outputs: Outputs, units: list[Unit[None]]) -> LossOutput:
        options, log_probs, mask = self.options, outputs.rows("log_probs"), outputs.batch.mask
        (kind,) = options.loss_type or ["orpo"]
        chosen, rejected = sides(row_mean(log_probs, mask) if kind in LENGTH_NORMALISED else log_probs.sum(dim=1))
        nll, chosen_mask = -sides(log_probs)[0], sides(mask)[0]
        metrics = reward_metrics(options.beta * chosen, options.beta * rejected)
        metrics |= means({"logps/chosen": chosen, "logps/rejected": rejected}) | means({"nll_loss": nll}, chosen_mask)
        if kind == "orpo":
            log_odds = preference.log_odds(chosen) - preference.log_odds(rejected)
            metrics |= means({"log_odds_chosen": log_odds})
            losses = masked_mean(nll, chosen_mask) - options.beta * logsigmoid(log_odds)
        else:
            losses = options.cpo_alpha * masked_mean(nll, chosen_mask) + preference.reference_free(
                chosen - rejected, kind, options.beta, options.simpo_gamma, options.label_smoothing
            )
        return LossOutput(losses.sum(), metrics)
