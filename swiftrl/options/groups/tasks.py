"""Flags for classifiers, embeddings and rerankers."""

from typing import Any

from swiftrl.options.flag import DERIVED, flag, flag_group
from swiftrl.options.method_table import TASKS

SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"


@flag_group
class TaskFlags:
    """Classifiers, embeddings and rerankers"""

    task_type: str = flag(
        DERIVED,
        "What the model does. Default: a checkpoint's own; seq_cls with --num_labels; else causal_lm.",
        choices=("causal_lm", *TASKS),
    )
    num_labels: int | None = flag(None, "seq_cls: the classes, or the values to predict. Default: the data's.", least=1)
    problem_type: str | None = flag(
        None, "seq_cls: the kind of label. Default: the data's.", choices=(SINGLE, MULTI, REGRESSION)
    )
    class_names: list[str] = flag([], "seq_cls: each class's name, from class 0 on. Default: the data's, sorted.")
    pooling: str | None = flag(
        None,
        "embedding: which hidden states are read. Default: the model's own; else mean, or last for a decoder.",
        choices=("mean", "cls", "last"),
    )
    generative_reranker_positive_token: str = flag("yes", "The token by which a generative reranker says relevant.")
    generative_reranker_negative_token: str = flag("no", "The one by which it says irrelevant.")


@flag_group
class TaskLossFlags:
    """Their losses"""

    mrl_dims: dict[str, Any] = flag(
        {}, """embedding: sum the loss over the first N dimensions, with weights, as in '{"64": 1, "384": 1}'."""
    )
    infonce_temperature: float = flag(0.1, "InfoNCE divides the cosines by this.", above=0)
    infonce_use_batch: bool = flag(True, "The documents of the step's other rows are negatives too.")
    infonce_hard_negatives: int | None = flag(
        None, "Cut each row's negatives to this many, or repeat some to reach it. Default: all, once each.", least=0
    )
    infonce_mask_fake_negative: bool = flag(
        False, "Leave out a negative that is closer than the positive, by a margin."
    )
    infonce_fake_neg_margin: float = flag(0.1, "That margin, in cosine.", least=0)
    infonce_include_qq: bool = flag(False, "The other queries are negatives of each query too.")
    infonce_include_dd: bool = flag(False, "The other documents are negatives of each positive too.")
    max_positive_samples: int = flag(1, "Rerankers: the positives that are drawn from a row each time.", least=1)
    max_negative_samples: int = flag(7, "The negatives that are drawn for each of those.", least=1)
    listwise_reranker_temperature: float = flag(1.0, "The listwise loss divides the scores by this.", above=0)
    listwise_reranker_min_group_size: int = flag(2, "It skips rows with fewer documents than this.", least=2)
