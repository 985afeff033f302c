"""ORPO, CPO and SimPO: pairs without a reference. TRL's SFT trainer is the base, since it loads none."""

from typing import Any

from torch import Tensor
from torch.nn.functional import logsigmoid
from trl import SFTTrainer

from swiftrl.data.encode import Example
from swiftrl.losses.masked import masked_mean
from swiftrl.losses.preference import contrast, log_odds
from swiftrl.packing.cuts import Shape
from swiftrl.trainers.batches import Batch, pair_shape, row_batch, sides
from swiftrl.trainers.measures import add_means, pair_measures
from swiftrl.trainers.pieces import PieceTrainer


class ContrastTrainer(PieceTrainer, SFTTrainer):
    def shape(self, example: Example) -> Shape:
        return pair_shape(example)

    def collate(self, examples: list[Example]) -> Batch:
        return row_batch(sides(examples), self.pad_id)

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        options, (kind,) = self.options, self.options.loss_type or ["orpo"]
        output, balancing = self.forward(model, inputs)
        totals, mask = output.log_probs.sum(dim=1), output.label_mask
        chosen, rejected = (totals / mask.sum(dim=1) if kind in ("orpo", "simpo", "ipo") else totals).chunk(2)
        measures = pair_measures(options.beta * chosen, options.beta * rejected)
        if kind == "orpo":
            measures["log_odds_chosen"] = log_odds(chosen) - log_odds(rejected)
            preference, nll_weight = -options.beta * logsigmoid(measures["log_odds_chosen"]), 1.0
        else:
            margin, nll_weight = chosen - rejected, options.cpo_alpha
            preference = contrast(margin, kind, options.beta, options.simpo_gamma, options.label_smoothing)
        nll, learnt = -output.log_probs.chunk(2)[0], mask.chunk(2)[0]
        add_means(self.meter, measures | {"logps/chosen": chosen, "logps/rejected": rejected})
        add_means(self.meter, {"nll_loss": nll}, learnt)
        return preference.mean() + nll_weight * masked_mean(nll, learnt) + balancing
