"""The losses of classifiers, embeddings and rerankers. Each is a mean over the rows that it is given.

`outputs` has one row for each text: the logits, the embedding or the score. A row's texts are in the order query,
positives, negatives; a reranker's have no query of its own.
"""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from swiftrl.options.groups.tasks import MULTI, REGRESSION, SINGLE
from swiftrl.options.options import Options
from swiftrl.packing.texts import Target

CRITERIA: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    SINGLE: functional.cross_entropy,
    MULTI: functional.binary_cross_entropy_with_logits,
    REGRESSION: functional.mse_loss,
}
MARGIN = 0.5  # the cosine distance beyond which the contrastive losses leave a pair that is unlike alone


def task_loss(outputs: Tensor, targets: list[Target], options: Options) -> Tensor:
    name, labels = options.loss_type[0], labels_of(targets, options).to(outputs.device, non_blocking=True)
    if options.task_type == "seq_cls":
        return CRITERIA[str(options.problem_type)](outputs, labels)
    if name == "pointwise_reranker":
        return functional.binary_cross_entropy_with_logits(outputs[:, 0], labels.float())
    if name == "listwise_reranker":
        return listwise(outputs[:, 0] / options.listwise_reranker_temperature, labels.bool(), targets)
    if name == "infonce":
        return infonce(outputs, targets, options)
    cosines = (outputs[0::2] * outputs[1::2]).sum(dim=1)
    if name == "cosine_similarity":
        return functional.mse_loss(cosines, labels)
    return (contrastive if name == "contrastive" else online_contrastive)(1 - cosines, labels.bool())


def labels_of(targets: list[Target], options: Options) -> Tensor:
    """As ms-swift lays them out. For embeddings and rerankers there is one for each document."""
    if "reranker" in options.task_type:
        return torch.tensor([int(index < each.positives) for each in targets for index in range(each.texts)])
    if options.task_type == "embedding":
        return torch.tensor([x for each in targets for x in [*(each.label or [1.0]), *[0.0] * (each.texts - 2)]])
    labels = [each.label or () for each in targets]
    if options.problem_type == MULTI:
        marks = torch.zeros(len(labels), options.num_labels or 1)
        for own, classes in zip(marks, labels, strict=True):
            own[list(map(int, classes))] = 1
        return marks
    return torch.tensor(labels)[:, 0].long() if options.problem_type == SINGLE else torch.tensor(labels)


def listwise(scores: Tensor, is_positive: Tensor, targets: list[Target]) -> Tensor:
    """The cross-entropy of each positive among its row's negatives."""
    sizes = [each.texts for each in targets]
    negatives = pad_sequence(list(scores.masked_fill(is_positive, -torch.inf).split(sizes)), True, -torch.inf)
    rows = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to(scores.device, non_blocking=True)
    losses = functional.softplus(negatives.logsumexp(dim=1)[rows] - scores)
    return (losses * is_positive).sum() / is_positive.sum()


def split_queries(embeddings: Tensor, targets: list[Target]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The queries; the documents; each query's first positive among those; and each document's query."""
    starts = list(accumulate((each.texts for each in targets), initial=0))[:-1]
    documents = [start + index for start, each in zip(starts, targets, strict=True) for index in range(1, each.texts)]
    firsts = [start - row for row, start in enumerate(starts)]
    owners = [row for row, each in enumerate(targets) for _ in range(1, each.texts)]
    query_index, document_index, positive_index, owner_index = (
        torch.tensor(each).to(embeddings.device, non_blocking=True) for each in (starts, documents, firsts, owners)
    )
    return embeddings[query_index], embeddings[document_index], positive_index, owner_index


def infonce(embeddings: Tensor, targets: list[Target], options: Options) -> Tensor:
    queries, documents, positives, owners = split_queries(embeddings, targets)
    rows = torch.arange(len(queries), device=queries.device)
    cosines = queries @ documents.T
    if not options.infonce_use_batch:
        cosines = cosines.masked_fill(owners != rows[:, None], -torch.inf)
    elif options.infonce_include_qq:
        cosines = torch.cat([cosines, (queries @ queries.T).masked_fill(rows == rows[:, None], -torch.inf)], dim=1)
    if options.infonce_mask_fake_negative:
        limits = cosines.detach()[rows, positives] + options.infonce_fake_neg_margin
        cosines = cosines.masked_fill(cosines > limits[:, None], -torch.inf)
    if options.infonce_include_dd and options.infonce_use_batch:
        between = (documents[positives] @ documents.T).scatter(1, positives[:, None], -torch.inf)
        cosines = torch.cat([cosines, between], dim=1)
    return functional.cross_entropy(cosines / options.infonce_temperature, positives)


def contrastive(distances: Tensor, is_alike: Tensor) -> Tensor:
    """Hadsell et al., 2006."""
    return torch.where(is_alike, distances, (MARGIN - distances).relu()).square().mean() / 2


def online_contrastive(distances: Tensor, is_alike: Tensor) -> Tensor:
    """The sum over the hard pairs: those that lie beyond the nearest pair of the other kind."""
    alike, unlike = distances[is_alike], distances[~is_alike]
    hard_alike = alike[alike > (unlike.min() if len(unlike) > 1 else alike.mean())]
    hard_unlike = unlike[unlike < (alike.max() if len(alike) > 1 else unlike.mean())]
    return hard_alike.square().sum() + (MARGIN - hard_unlike).relu().square().sum()
