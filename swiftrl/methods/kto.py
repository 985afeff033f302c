"""KTO (Ethayarajh et al., 2024): single responses, each labelled desirable or not.

Its KL term is estimated on mismatched sequences, in which a prompt is followed by the response of the row before it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from swiftrl.data.encode import IGNORED
from swiftrl.data.loaded import LoadedRow
from swiftrl.losses import preference
from swiftrl.losses.output import LossOutput, means
from swiftrl.methods.pairs import sides
from swiftrl.model.head import LogProbHead
from swiftrl.packing.batch import PackedBatch
from swiftrl.packing.forward import ModelCall, Outputs
from swiftrl.packing.sequence import TokenSequence, Unit
from swiftrl.train.data_order import Step
from swiftrl.train.method import Method, Resources
from swiftrl.train.reference import Reference
from swiftrl.train.rows import conversation, response_start
from swiftrl.train.runner import ModelRunner

Response = tuple[list[int], list[int]]  # token ids and labels


@dataclass(frozen=True)
class KtoInputs:
    is_desirable: bool
    mismatched: TokenSequence


class Kto(Method[KtoInputs]):
    head = LogProbHead()

    def __init__(self, runner: ModelRunner, resources: Resources) -> None:
        super().__init__(runner, resources)
        self.reference = Reference(runner)
        self.callbacks.append(self.reference)
        self._previous: dict[str, Response | None] = {"train": None, "eval": None}  # the last step's last response

    def prepare(self, step: Step[LoadedRow]) -> list[list[Unit[KtoInputs]]]:
        if not self.context.training:
            return [[unit] for unit in self._held_out_units(step.rows)]
        # A micro-batch spans all ranks. Its first row gets the response of its last, unless that is the row itself.
        gathered = [self.context.loading_mesh.concatenate(list(map(_response, rows))) for rows in step.micro_batches]
        last = gathered[-1][0][-1]
        before = last if len(gathered) > 1 else self._previous["train"] or last
        prepared = []
        for rows, (responses, own) in zip(step.micro_batches, gathered, strict=True):
            shifted = [responses[-1] if len(responses) > 1 else before, *responses]
            prepared.append(list(map(self._unit, rows, shifted[own])))
            before = responses[-1]
        self._previous["train"] = last
        return prepared

    def _held_out_units(self, rows: list[LoadedRow]) -> list[Unit[KtoInputs]]:
        """Each gets the response before it in the data, whatever the batch size. The first keeps its own."""
        responses, own = self.context.loading_mesh.concatenate(list(map(_response, rows)))
        shifted = [self._previous["eval"] or responses[0], *responses]
        self._previous["eval"] = responses[-1]
        return list(map(self._unit, rows, shifted[own]))

    def _unit(self, row: LoadedRow, response: Response) -> Unit[KtoInputs]:
        start, limit = response_start(row), self.options.max_length
        ids, labels = row["input_ids"][:start] + response[0], [IGNORED] * start + response[1]
        mismatched = TokenSequence.from_labels(ids[:limit], labels[:limit], row.get("media"))
        return Unit([conversation(row)], KtoInputs(row["label"], mismatched), location=row["place"])

    def forward(self, model: ModelCall, batch: PackedBatch, units: list[Unit[KtoInputs]]) -> Outputs:
        """The passes without gradients go first, so that they need no memory beside the activations."""
        both = [sequence for unit in units for sequence in (*unit.sequences, unit.inputs.mismatched)]
        with self.context.clock.phase("reference"), torch.no_grad():
            with self.reference.model() as reference:
                ref_log_probs, ref_mismatched = sides(self._log_probs(reference, both))
            mismatched = self._log_probs(self.runner.models.trained, both[1::2])
        outputs = super().forward(model, batch, units)
        return Outputs(batch, outputs.values | {"ref_log_probs": ref_log_probs, "kl": mismatched - ref_mismatched})

    def loss(self, outputs: Outputs, units: list[Unit[KtoInputs]]) -> LossOutput:
        options = self.options
        kl = torch.stack([outputs.values["kl"].sum(), outputs.values["kl"].new_full((), len(units))])
        total, count = self.context.loading_mesh.sum(kl) if self.context.training else kl
        kl = (total / count.clamp(min=1)).clamp(min=0)

        log_probs = outputs.rows("log_probs").sum(dim=1)
        log_ratio = log_probs - outputs.values["ref_log_probs"]
        desirable = outputs.batch.to_device(
            torch.tensor([unit.inputs.is_desirable for unit in units], dtype=torch.bool)
        )
        metrics = means({"kl": kl.expand(len(units))})
        for side, mask in (("chosen", desirable), ("rejected", ~desirable)):
            metrics |= means({f"rewards/{side}": options.beta * log_ratio, f"logps/{side}": log_probs}, mask)
        weights = options.desirable_weight, options.undesirable_weight
        return LossOutput(preference.kto(log_ratio, desirable, kl, options.beta, weights).sum(), metrics)

    def _log_probs(self, model: ModelCall, sequences: list[TokenSequence]) -> Tensor:
        return self.runner.forward(model, self.runner.pack(sequences), self.head).rows("log_probs").sum(dim=1)

    def start_evaluation(self) -> None:
        self._previous["eval"] = None

    def postprocess_logs(self, logs: dict[str, float]) -> None:
        for prefix in ("rewards/", "eval_rewards/"):
            if {f"{prefix}chosen", f"{prefix}rejected"} <= logs.keys():
                logs[f"{prefix}margins"] = logs[f"{prefix}chosen"] - logs[f"{prefix}rejected"]

    def state_dict(self) -> dict[str, object]:
        return {"previous_response": self._previous["train"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._previous["train"] = state.get("previous_response")


def _response(row: LoadedRow) -> Response:
    start = response_start(row)
    return row["input_ids"][start:], row["labels"][start:]
