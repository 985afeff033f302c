import math
import random
from statistics import correlation, fmean

import pytest
import torch

from swiftrl.losses.task_metrics import task_metrics
from swiftrl.options.options import Options
from swiftrl.packing.texts import Target


def test_accuracy_and_macro_f1():
    logits = torch.eye(4)[[0, 0, 1, 1, 2]]
    targets = [Target((0,), label=(label,)) for label in (0, 1, 1, 1, 0)]
    options = Options(task_type="seq_cls", problem_type="single_label_classification")
    assert task_metrics(logits, targets, options) == pytest.approx({"acc": 0.6, "f1": fmean([0.5, 0.8, 0.0])})


@pytest.mark.parametrize("seed", range(5))
def test_mrr_and_ndcg_are_those_of_a_sorted_list(seed):
    rng, rows = random.Random(seed), []
    for _ in range(20):
        positives = rng.randint(1, 3)
        rows.append([(float(rng.randint(0, 5)), n < positives) for n in range(positives + rng.randint(1, 6))])
    ranked = [[relevant for _, relevant in sorted(row, key=lambda each: (-each[0], each[1]))] for row in rows]

    def gain(order):
        return sum(relevant / math.log2(rank + 2) for rank, relevant in enumerate(order))

    expected = {
        "mrr": fmean(1 / (1 + order.index(True)) for order in ranked),
        "ndcg": fmean(gain(order) / gain(sorted(order, reverse=True)) for order in ranked),
    }
    targets = [Target(tuple(range(len(row))), sum(relevant for _, relevant in row)) for row in rows]
    scores = torch.tensor([[score] for row in rows for score, _ in row])
    assert task_metrics(scores, targets, Options(task_type="reranker")) == pytest.approx(expected)


def at(*degrees):
    angles = torch.tensor(degrees).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def test_a_query_searches_all_rows_documents_and_a_repeated_one_counts_once():
    targets = [Target((1, 10), 1), Target((2, 10), 1), Target((3, 11, 12), 1)]
    metrics = task_metrics(at(0.0, 10, 80, 10, 55, 90, 60), targets, Options(task_type="embedding"))
    assert (metrics["acc"], metrics["mrr"]) == pytest.approx((1 / 3, fmean([1, 1 / 3, 1 / 2])))
    assert metrics["margin"] == pytest.approx(math.cos(math.radians(35)) - math.cos(math.radians(5)), rel=1e-5)


def test_pairs_are_scored_by_correlation():
    angles, labels = [10.0, 50, 30, 80], [1.0, 0.5, 0.5, 0.0]
    targets = [Target((0, 1), 1, (label,)) for label in labels]
    metrics = task_metrics(at(*(x for angle in angles for x in (0.0, angle))), targets, Options(task_type="embedding"))
    assert metrics["pearson_cosine"] == pytest.approx(correlation([math.cos(math.radians(a)) for a in angles], labels))
    assert metrics["spearman_cosine"] == pytest.approx(correlation([4, 2, 3, 1], [4, 2.5, 2.5, 1]))
