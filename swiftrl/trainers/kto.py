"""KTO: single replies, labelled good or bad. Each prompt is also scored with another row's reply, for the KL."""

from typing import Any

import torch
from accelerate.utils import gather_object, reduce
from torch import Tensor

from swiftrl.data.encode import IGNORED, Example
from swiftrl.losses import preference
from swiftrl.options.options import Options
from swiftrl.trainers.batches import Batch, reply_start, row_batch, sides
from swiftrl.trainers.dpo import DpoTrainer
from swiftrl.trainers.measures import add_means

Reply = tuple[list[int], list[int]]  # ids and labels


class KtoTrainer(DpoTrainer):
    """A row and its mismatched row are a pair, so they share their prompt in the reference's pass."""

    def __init__(self, options: Options, **arguments: Any) -> None:
        super().__init__(options, **arguments)
        self._latest: dict[str, Reply] = {}  # in training and in evaluation

    def carried(self) -> dict[str, Any]:
        return {"latest": self._latest}

    def carry_on(self, state: dict[str, Any]) -> None:
        self._latest = state.get("latest", {})

    def step_examples(self, batches: list[list[Example]]) -> list[Example]:
        """A row gets the reply before it in its micro-batch, over all ranks; a row that is alone, that in its step."""
        if not self.model.training:
            return self._held_out_pairs(*batches)
        hands = gather_object([[list(map(_reply, batch)) for batch in batches]])
        before = hands[-1][-1][-1] if len(batches) > 1 else self._latest.get(self.mode, hands[-1][-1][-1])
        paired: list[Example] = []
        for batch, parts in zip(batches, zip(*hands, strict=True), strict=True):
            replies, first = [reply for part in parts for reply in part], self.accelerator.process_index * len(batch)
            others = [replies[place - 1] for place in range(first, first + len(batch))] if replies[1:] else [before]
            paired += map(self._mismatched, batch, others)
            self._latest[self.mode] = before = replies[-1]
        return paired

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._latest.pop("eval", None)
        return super().evaluate(*args, **kwargs)

    def _held_out_pairs(self, rows: list[Example]) -> list[Example]:
        """Each gets the reply before it in the data, whatever the batch size. The first keeps its own."""
        own = list(map(_reply, rows))
        replies = own if self.is_replicated else gather_object(own)
        first = 0 if self.is_replicated else self.accelerator.process_index * len(rows)
        before, self._latest["eval"] = [self._latest.get("eval", replies[0]), *replies], replies[-1]
        return list(map(self._mismatched, rows, before[first:]))

    def _mismatched(self, example: Example, reply: Reply) -> Example:
        start, limit = reply_start(example), self.options.max_length
        return example | {
            "rejected_ids": (example["input_ids"][:start] + reply[0])[:limit],
            "rejected_labels": ([IGNORED] * start + reply[1])[:limit],
            "rejected_media": example.get("media"),
        }

    def collate(self, examples: list[Example]) -> Batch:
        return row_batch(sides(examples), self.pad_id) | {"desirable": torch.tensor([e["label"] for e in examples])}

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        options, desirable = self.options, inputs.pop("desirable")
        real, mismatched = (
            {name: rows[half] for name, rows in inputs.items()}
            for half in (slice(len(desirable)), slice(len(desirable), None))
        )
        with self.clock.phase("reference"), torch.no_grad(), self.accelerator.autocast():
            with self.reference() as reference:
                anchor, mismatched_anchor = reference(**inputs, fused_lm_head=True).log_probs.sum(dim=1).chunk(2)
            drift = self.policy(**mismatched, fused_lm_head=True).log_probs.sum(dim=1) - mismatched_anchor
            kl = (reduce(drift.mean(), "mean") if self.model.training else drift.mean()).clamp(min=0)
        output, balancing = self.forward(model, real)
        log_probs = output.log_probs.sum(dim=1)
        for side, rows in (("chosen", desirable), ("rejected", ~desirable)):
            measures = {f"rewards/{side}": options.beta * (log_probs - anchor), f"logps/{side}": log_probs}
            add_means(self.meter, measures, rows)
        add_means(self.meter, {"kl": kl.expand(len(desirable))})
        weights = options.desirable_weight, options.undesirable_weight
        return preference.kto(log_probs - anchor, desirable, kl, options.beta, weights).mean() + balancing

    def review(self, logs: dict[str, float]) -> None:
        for prefix in ("rewards/", "eval_rewards/"):
            if {f"{prefix}chosen", f"{prefix}rejected"} <= logs.keys():
                logs[f"{prefix}margins"] = logs[f"{prefix}chosen"] - logs[f"{prefix}rejected"]


def _reply(example: Example) -> Reply:
    start = reply_start(example)
    return example["input_ids"][start:], example["labels"][start:]
