"""Training a classifier, an embedding or a reranker.

In-batch negatives make a row's loss depend on every other row of the step. Then the step's outputs are gathered from
all ranks, the loss is differentiated with respect to them, and each micro-batch passes its part of that gradient back
through the model (GradCache; Gao et al., 2021). So the update is that of one large batch.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import EvalPrediction
from transformers.utils import ModelOutput

from swiftrl.data.loaded import LoadedRow
from swiftrl.losses.output import LossOutput, means
from swiftrl.losses.task_metrics import task_metrics
from swiftrl.losses.tasks import labels_of, task_loss
from swiftrl.model.task_head import TaskHead
from swiftrl.options.groups.tasks import SINGLE
from swiftrl.packing.batch import PackedBatch
from swiftrl.packing.forward import ModelCall, Outputs
from swiftrl.packing.sequence import TokenSequence, Unit
from swiftrl.packing.texts import Target, sharing_start, target_of, texts_of
from swiftrl.seeds import seeded
from swiftrl.train.data_order import Step, chunks
from swiftrl.train.method import Method, Resources
from swiftrl.train.runner import ModelRunner

Scored = tuple[Target, Tensor]  # a row, and its texts' outputs


class TaskMethod(Method[Target]):
    evaluates_whole_set = True

    def __init__(self, runner: ModelRunner, resources: Resources) -> None:
        super().__init__(runner, resources)
        options, source = self.options, runner.source
        self.head: TaskHead = TaskHead.of(options, source.tokenizer)
        self.loss_name = options.loss_type[0]
        has_in_batch_negatives = self.loss_name == "infonce" and options.infonce_use_batch
        self.loss_spans_step = (
            has_in_batch_negatives or self.loss_name == "online_contrastive" or options.has_plugin_loss
        )
        if options.has_adapters and options.spec.has_score_head:
            runner.models.policy.peft_config["default"].task_type = "SEQ_CLS"  # PEFT then loads it as a classifier
        self._gradients: dict[int, Tensor] | None = None  # of the step's summed loss, by the `id` of each unit
        self._step_loss = torch.zeros(())
        self._held_out: list[list[tuple[str | None, Scored]]] = []  # for each batch, with the data set's label

    def prepare(self, step: Step[LoadedRow]) -> list[list[Unit[Target]]]:
        self._gradients = None
        return [[unit for row in rows for unit in self._units(row)] for rows in step.micro_batches]

    def _units(self, row: LoadedRow) -> list[Unit[Target]]:
        """The draws follow from the step and the row, whichever rank has it."""
        options, texts = self.options, texts_of(row, self.head.pad_id)
        rng, groups = seeded((options.seed, self.context.global_step, row["input_ids"])), [texts]
        if "reranker" in options.task_type:
            positives, negatives = texts[: row["positives"]], texts[row["positives"] :]
            drawn = [[each] for each in rng.sample(positives, min(len(positives), options.max_positive_samples))]
            most = min(len(negatives), options.max_negative_samples)
            groups = [[*positive, *rng.sample(negatives, most)] for positive in drawn or [[]]]
        elif options.task_type == "embedding":
            positives, negatives = texts[1 : 1 + row["positives"]], texts[1 + row["positives"] :]
            missing = (options.infonce_hard_negatives or 0) - len(negatives) if negatives else 0
            groups = [[texts[0], rng.choice(positives), *negatives, *rng.choices(negatives, k=missing)]]
        targets = [replace(target_of(row, group), positives=min(1, row["positives"])) for group in groups]
        return [
            Unit(sharing_start(group), target, self._count(target), row["place"])
            for group, target in zip(groups, targets, strict=True)
        ]

    def _count(self, target: Target) -> int:
        return {"pointwise_reranker": target.texts, "listwise_reranker": target.positives}.get(self.loss_name, 1)

    def forward(self, model: ModelCall, batch: PackedBatch, units: list[Unit[Target]]) -> Outputs:
        if self.loss_spans_step:  # both passes over a micro-batch must drop out the same activations
            context = self.context
            key = self.options.seed, context.global_step, context.mesh.rank, [unit.inputs.keys for unit in units]
            torch.manual_seed(seeded(key).getrandbits(63))
        return self.runner.forward(model, batch, self.head)

    def see_step(self, outputs: list[Outputs], units: list[Unit[Target]]) -> None:
        own = torch.cat([each.values["outputs"].detach() for each in outputs])
        mesh, sizes = self.context.meshes.data, [unit.inputs.texts for unit in units]
        targets, mine = mesh.concatenate([unit.inputs for unit in units])
        first = sum(each.texts for each in targets[: mine.start])
        after = sum(each.texts for each in targets) - first - len(own)
        everything = mesh.sum(torch.nn.functional.pad(own, (0, 0, first, after))).requires_grad_()
        with torch.enable_grad():
            loss = self._mean_loss(everything, targets)
            (gradient,) = torch.autograd.grad(loss * len(targets), everything)
        self._step_loss = loss.detach()
        self._gradients = dict(zip(map(id, units), gradient[first : first + len(own)].split(sizes), strict=True))

    def loss(self, outputs: Outputs, units: list[Unit[Target]]) -> LossOutput:
        values, targets = outputs.values["outputs"], [unit.inputs for unit in units]
        if self.loss_spans_step and self._gradients is None:  # the step is this one micro-batch
            self.see_step([outputs], units)
        if not units:
            return LossOutput(values.sum())
        if self._gradients is not None:
            surrogate = (values * torch.cat([self._gradients[id(unit)] for unit in units])).sum()
            return LossOutput(surrogate - surrogate.detach() + self._step_loss * len(units))
        total = self._mean_loss(values, targets) * sum(unit.count for unit in units)
        if self.options.problem_type != SINGLE:
            return LossOutput(total)
        labels = outputs.batch.to_device(labels_of(targets, self.options))
        return LossOutput(total, means({"acc": values.argmax(dim=1) == labels}))

    def _mean_loss(self, outputs: Tensor, targets: list[Target]) -> Tensor:
        def of(values: Tensor) -> Tensor:
            if not self.plugin_loss:
                return task_loss(values, targets, self.options)
            name = "last_hidden_state" if self.options.task_type == "embedding" else "logits"
            return self.plugin_loss(ModelOutput({name: values}), labels_of(targets, self.options).to(values.device))

        sizes = self.options.mrl_dims if self.options.task_type == "embedding" else {}
        parts = [weight * of(normalize(outputs[:, : int(size)], dim=1)) for size, weight in sizes.items()]
        return torch.stack(parts).sum() if parts else of(outputs)

    def run_held_out(self, step: Step[LoadedRow]) -> None:
        """Score all of a held-out row's texts, in groups no larger than training's."""
        rows = self.runner.for_model_ranks(step.rows)
        texts = [texts_of(row, self.head.pad_id) for row in rows]
        groups: list[list[TokenSequence]] = [
            group for own in texts for group in chunks(own, 1 + self.options.max_negative_samples)
        ]
        units = [Unit(sharing_start(group), None) for group in groups]
        values = iter(self.runner.run_without_gradients(self.runner.models.trained, list(units), self.head, "outputs"))
        scored = [
            (target_of(row, own), torch.cat([next(values) for _ in own]).cpu())
            for row, own in zip(rows, texts, strict=True)
        ]
        self._held_out.append([(self.context.meter.label, each) for each in scored])

    def end_evaluation(self) -> dict[str, float]:
        per_rank, self._held_out = self.context.meshes.data.gather(self._held_out), []
        by_set: defaultdict[str, list[Scored]] = defaultdict(list)
        for label, scored in chain.from_iterable(chain.from_iterable(zip(*per_rank, strict=True))):
            for prefix in {"", f"{label}_" if label else ""}:
                by_set[prefix].append(scored)
        return {prefix + name: value for prefix, rows in by_set.items() for name, value in self._measure(rows).items()}

    def _as_in_training(self, row: Scored) -> Scored:
        """An embedding's loss takes one positive, which here is the first."""
        target, outputs = row
        if self.options.task_type != "embedding":
            return row
        kept = [0, 1, *range(1 + target.positives, target.texts)]
        return replace(target, keys=tuple(target.keys[index] for index in kept), positives=1), outputs[kept]

    def _measure(self, rows: list[Scored]) -> dict[str, float]:
        """The loss is taken over batches of a step's size, so that it has as many negatives as in training."""
        total = count = 0.0
        for batch in chunks(rows, self.options.global_batch):
            targets, outputs = _joined(list(map(self._as_in_training, batch)))
            weight = sum(map(self._count, targets))
            total, count = total + weight * float(self._mean_loss(outputs, targets)), count + weight
        targets, outputs = _joined(rows)
        metrics = {"loss": total / count} | task_metrics(outputs, targets, self.options)
        if plugin := self.plugin_metrics:
            labels = labels_of(targets, self.options)
            predictions = plugin.preprocess_logits_for_metrics(outputs, labels)
            metrics |= plugin.compute_metrics(EvalPrediction(predictions.numpy(), labels.numpy()))
        return metrics


def _joined(rows: list[Scored]) -> tuple[list[Target], Tensor]:
    return [target for target, _ in rows], torch.cat([outputs for _, outputs in rows])
