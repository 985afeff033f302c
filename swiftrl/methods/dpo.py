"""Direct preference optimisation (Rafailov et al., 2023), with the losses in `losses/preference.py`."""

from functools import partial

import torch
from datasets import Dataset
from torch import Tensor
from tqdm import trange

from swiftrl.console import is_first_rank
from swiftrl.data.loaded import LoadedRow
from swiftrl.losses.output import LossOutput, Mean, channel_means, means
from swiftrl.losses.preference import DPO_LOSSES, Pairs, Responses
from swiftrl.methods.pairs import pair_units, reward_metrics, sides
from swiftrl.model.head import STATISTICS, LogProbHead
from swiftrl.packing.batch import PackedBatch
from swiftrl.packing.forward import ModelCall, Outputs
from swiftrl.packing.sequence import Unit
from swiftrl.train.data_order import Step
from swiftrl.train.loading import load_step
from swiftrl.train.method import Method, Resources
from swiftrl.train.reference import Reference
from swiftrl.train.runner import ModelRunner


class Dpo(Method[None]):
    head = LogProbHead(1.0, STATISTICS)

    def __init__(self, runner: ModelRunner, resources: Resources) -> None:
        super().__init__(runner, resources)
        options = self.options
        self.reference = Reference(runner)
        self.callbacks.append(self.reference)
        self.terms = list(zip(options.loss_type, options.loss_weights or [1.0] * len(options.loss_type), strict=True))
        if options.rpo_alpha:
            self.terms.append(("sft", options.rpo_alpha))
        self._precomputed: dict[int, list[float]] = {}  # the reference's log-probs of each pair, by its `_key`

    def prepare(self, step: Step[LoadedRow]) -> list[list[Unit[None]]]:
        return pair_units(step)

    def forward(self, model: ModelCall, batch: PackedBatch, units: list[Unit[None]]) -> Outputs:
        """The reference goes first. Between the policy's two passes it would keep ZeRO-3 from releasing weights."""
        reference = {} if self._precomputed else {"ref_log_probs": self._reference_log_probs(batch)}
        return Outputs(batch, super().forward(model, batch, units).values | reference)

    def loss(self, outputs: Outputs, units: list[Unit[None]]) -> LossOutput:
        batch, token_log_probs = outputs.batch, outputs.rows("log_probs")
        if self._precomputed:
            known = [value for unit in units for value in self._precomputed[_key(unit)]]
            ref_log_probs = batch.to_device(torch.tensor(known))
        else:
            ref_log_probs = self._summed(outputs.rows("ref_log_probs"), batch.mask)
        columns = (self._summed(token_log_probs, batch.mask), ref_log_probs, token_log_probs, batch.mask)
        pairs = Pairs(*map(Responses, *map(sides, columns)))
        terms = [weight * DPO_LOSSES[name](pairs, self.options) for name, weight in self.terms]
        metrics = self._metrics(outputs, pairs)
        if self.options.enable_channel_loss:
            margins = self.options.beta * (pairs.chosen.log_ratio - pairs.rejected.log_ratio)
            values = {"loss": torch.stack(terms).sum(0), "rewards/accuracies": margins > 0, "rewards/margins": margins}
            metrics |= channel_means(values, [unit.channel for unit in units], [1] * len(units))
        return LossOutput(torch.stack([term.sum() for term in terms]).sum(), metrics)

    def setup(self) -> None:
        """With --precompute_ref_log_probs, score every pair now, and free the reference."""
        if not self.options.precompute_ref_log_probs:
            return
        self.runner.models.policy.eval()
        known: list[tuple[int, list[float]]] = []
        for rows in filter(None, (self.resources.train_rows, self.resources.eval_rows)):
            known += self._precompute(rows)
        self._precomputed = dict(self.context.mesh.concatenate(known)[0])
        self.reference.free()

    def _precompute(self, rows: Dataset) -> list[tuple[int, list[float]]]:
        """For this rank's share of the rows, as many at a time as it has in a step."""
        runner, mesh, options = self.runner, self.context.loading_mesh, self.options
        size = options.global_batch
        is_hidden = None if is_first_rank() and not options.disable_tqdm else True
        known = []
        for start in trange(0, len(rows), size, desc="Scoring by the reference", leave=False, disable=is_hidden):
            own = [rows[index] for index in range(start + mesh.rank, min(start + size, len(rows)), mesh.size)]
            step = load_step(runner.load_rows, Step([own]))
            runner.report_skips(step.rows)
            (units,) = runner.for_model_ranks(pair_units(step))
            known += runner.retrying_after_oom(partial(self._score_pairs, units))
        return known

    def _score_pairs(self, units: list[Unit[None]]) -> list[tuple[int, list[float]]]:
        known: list[tuple[int, list[float]]] = []
        for indices, batch in self.runner.packed_without_gradients(units):
            keys = [_key(units[index]) for index in indices]
            log_probs = self._summed(batch.in_rows(self._reference_log_probs(batch)), batch.mask)
            known += zip(keys, log_probs.view(-1, 2).tolist(), strict=True)
        return known

    def _reference_log_probs(self, batch: PackedBatch) -> Tensor:
        """On the policy's own batch, so that it is packed once, and its images are encoded once."""
        with self.context.clock.phase("reference"), torch.no_grad(), self.reference.model() as model:
            return self.runner.forward(model, batch, LogProbHead()).values["log_probs"]

    def _summed(self, log_probs: Tensor, mask: Tensor) -> Tensor:
        """Each sequence's log-prob. --ld_alpha weights the tokens beyond the length of the pair's shorter response."""
        if self.options.ld_alpha is None:
            return log_probs.sum(dim=1)
        in_both = torch.logical_and(*sides(mask)).repeat_interleave(2, dim=0)
        return torch.where(in_both, log_probs, self.options.ld_alpha * log_probs).sum(dim=1)

    def _metrics(self, outputs: Outputs, pairs: Pairs) -> dict[str, Mean]:
        chosen, rejected, beta = pairs.chosen, pairs.rejected, self.options.beta
        chosen_logits, rejected_logits = sides(outputs.rows("mean_logits"))
        of_chosen = {"logits/chosen": chosen_logits, "token_acc": sides(outputs.rows("is_top1"))[0]}
        if any(name == "sft" for name, _ in self.terms):
            of_chosen["nll_loss"] = -chosen.token_log_probs
        return (
            reward_metrics(beta * chosen.log_ratio, beta * rejected.log_ratio)
            | means({"logps/chosen": chosen.log_probs, "logps/rejected": rejected.log_probs})
            | means({"entropy": outputs.values["entropy"]})
            | means(of_chosen, chosen.mask)
            | means({"logits/rejected": rejected_logits}, rejected.mask)
        )


def _key(unit: Unit[None]) -> int:
    """The same on all ranks, since only integers are hashed."""
    return hash(tuple((*s.ids, *s.output_positions, s.media.key if s.media else 0) for s in unit.sequences))
