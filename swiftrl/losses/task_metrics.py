"""The metrics of classifiers, embeddings and rerankers, over a whole set of rows."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from swiftrl.losses.tasks import labels_of, split_queries
from swiftrl.options.groups.tasks import MULTI, SINGLE
from swiftrl.options.options import Options
from swiftrl.packing.texts import Target

QUERIES_AT_ONCE = 512


def task_metrics(outputs: Tensor, targets: list[Target], options: Options) -> dict[str, float]:
    """`outputs` are on the host. Every row must have its label or its positives."""
    if options.task_type == "seq_cls":
        metrics = _classification(outputs, labels_of(targets, options), str(options.problem_type))
    elif options.task_type != "embedding":
        metrics = _ranking(outputs[:, 0], targets)
    elif len({each.label for each in targets}) > 1 and all(each.label and each.texts == 2 for each in targets):
        cosines, labels = (outputs[0::2] * outputs[1::2]).sum(dim=1), labels_of(targets, options)
        metrics = {
            "pearson_cosine": _pearson(cosines, labels),
            "spearman_cosine": _pearson(_ranks(cosines), _ranks(labels)),
        }
    else:
        metrics = _retrieval(outputs, targets)
    return {name: float(value) for name, value in metrics.items() if value.isfinite()}


def _classification(logits: Tensor, labels: Tensor, kind: str) -> dict[str, Tensor]:
    if kind not in (SINGLE, MULTI):
        return {"mse": (logits - labels).square().mean(), "mae": (logits - labels).abs().mean()}
    if kind == SINGLE:
        predicted, true = (one_hot(each, logits.size(1)).bool() for each in (logits.argmax(dim=1), labels))
    else:
        predicted, true = logits >= 0, labels.bool()
    # A class that is never true and never predicted has no F1, and is left out of the mean.
    by_class = 2 * (predicted & true).sum(dim=0) / (predicted.sum(dim=0) + true.sum(dim=0))
    return {"acc": (predicted == true).all(dim=1).float().mean(), "f1": by_class.nanmean()}


def _ranking(scores: Tensor, targets: list[Target]) -> dict[str, Tensor]:
    """A positive that ties with a negative comes after it."""
    reciprocal_ranks, gains = [], []
    for own, target in zip(scores.split([each.texts for each in targets]), targets, strict=True):
        if target.texts > target.positives > 0:
            positives = own[: target.positives].sort(descending=True).values
            best = torch.arange(1, target.positives + 1)
            ranks = best + (own[target.positives :] >= positives[:, None]).sum(dim=1)
            reciprocal_ranks.append(1 / ranks[0])
            gains.append((1 / (ranks + 1).log2()).sum() / (1 / (best + 1).log2()).sum())
    return {"mrr": torch.tensor(reciprocal_ranks).mean(), "ndcg": torch.tensor(gains).mean()}


def _retrieval(embeddings: Tensor, targets: list[Target]) -> dict[str, Tensor]:
    """Each query looks for its first positive among the distinct documents of all rows, beside its other positives."""
    queries, documents, firsts, owners = split_queries(embeddings, targets)
    keys = [key for each in targets for key in each.keys[1:]]
    columns = {key: column for column, key in enumerate(dict.fromkeys(keys))}
    distinct = documents[list({key: index for index, key in enumerate(keys)}.values())]
    right: dict[int, set[int]] = {}  # by query, since a query may have several rows
    for each in targets:
        right.setdefault(each.keys[0], set()).update(columns[key] for key in each.keys[1 : 1 + each.positives])
    own = (queries[owners] * documents).sum(dim=1)
    ranks = []
    for start in range(0, len(targets), QUERIES_AT_ONCE):
        cosines = queries[start : start + QUERIES_AT_ONCE] @ distinct.T
        for row, each in zip(cosines, targets[start:], strict=False):
            wanted = row[columns[each.keys[1]]].item()
            row[list(right[each.keys[0]])] = -torch.inf
            ranks.append(1 + int((row >= wanted).sum()))
    is_negative = torch.tensor([index > each.positives for each in targets for index in range(1, each.texts)])
    hardest = own.new_full((len(targets),), torch.nan)
    hardest.scatter_reduce_(0, owners[is_negative], own[is_negative], "amax", include_self=False)
    return {
        "acc": (torch.tensor(ranks) == 1).float().mean(),
        "mrr": (1 / torch.tensor(ranks)).mean(),
        "mean_pos": own[firsts].mean(),
        "mean_neg": own[is_negative].mean(),
        "margin": (own[firsts] - hardest).nanmean(),
    }


def _pearson(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second]).double().corrcoef()[0, 1]


def _ranks(values: Tensor) -> Tensor:
    """Equal values share their mean rank."""
    _, groups, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(dim=0) - (counts - 1) / 2)[groups]
