"""Settling what a task takes from its model and its data: the classes, the pooling and the encoder."""

from collections.abc import Iterator
from dataclasses import replace

from swiftrl.data.labels import Classes, settle_labels
from swiftrl.data.rows import Row
from swiftrl.data.splits import Splits
from swiftrl.data.task_encode import PAIR_LOSSES, Task, TaskEncoder
from swiftrl.data.task_rows import NEGATIVES
from swiftrl.errors import require
from swiftrl.model.score_head import stored_head
from swiftrl.model.source import ModelSource, open_model, settle_length, settle_thinking
from swiftrl.model.task_head import TaskHead
from swiftrl.model.task_model import find_pooling, is_classifier, set_classes
from swiftrl.options.groups.tasks import REGRESSION, SINGLE
from swiftrl.options.options import Options
from swiftrl.options.stored import checkpoint_of, stored_args


def open_task(options: Options, splits: Splits | None) -> tuple[Options, ModelSource, TaskEncoder]:
    """Open the model without its weights. Training takes the classes from `splits`."""
    source = open_model(options, needs_template=True)
    options = settle_thinking(options, source.template)
    if source.is_encoder:
        _check_encoder(options)
    TaskHead.of(options, source.tokenizer)  # which checks a generative reranker's tokens
    if options.task_type == "embedding":
        pooling = find_pooling(options, source.path, source.config)
        options = replace(options, pooling=pooling, use_chat_template=bool(source.template))
        width = source.config.get_text_config().hidden_size
        for size in map(int, options.mrl_dims):
            require(size <= width, f"--mrl_dims has {size}, and the embedding only {width} dimensions. Leave it out.")
    elif options.task_type == "seq_cls":
        options = _with_classes(options, source, splits)
    else:
        options = replace(options, num_labels=None, class_names=[], problem_type=None)
        rows = _training_rows(splits) if splits and options.trains else None
        require(
            rows is None or any(NEGATIVES in row.fields or row.fields.get("label") == 0 for row in rows),
            "no row has a negative, so the reranker would learn to accept everything. Add a column `negative`.",
        )
    if options.spec.has_score_head:
        set_classes(source.config, options)
    options, limit = settle_length(options, source)
    encoder = TaskEncoder(
        source.tokenizer, source.template, "last_round", limit, options.truncation_strategy, options.enable_thinking,
        None, source.multimodal, options.preserve_thinking, options.add_non_thinking_prefix,
        limit == source.context_size, _task(options, source),
    )  # fmt: skip
    return options, source, encoder


def _check_encoder(options: Options) -> None:
    name = f"{options.model} is a BERT-like model"
    require(options.task_type != "generative_reranker", f"{name}, which writes no yes or no. Use --task_type reranker.")
    require(
        not (options.fsdp or options.sequence_parallel_size > 1 or options.quant_method),
        f"{name}, for which --fsdp, --sequence_parallel_size and --quant_bits are not built. Leave them out.",
    )


def _with_classes(options: Options, source: ModelSource, splits: Splits | None) -> Options:
    config, args = source.config, stored_args(checkpoint_of(options))
    has_head = is_classifier(config) or stored_head(source.path, options.model_revision) is not None
    names = [str(config.id2label[number]) for number in range(config.num_labels)] if has_head else []
    kind = config.problem_type if has_head else None
    if options.adapters and args.get("task_type") == "seq_cls" and isinstance(count := args.get("num_labels"), int):
        names, kind = args.get("class_names") or list(map(str, range(count))), args.get("problem_type")
    names = [str(number) if name == f"LABEL_{number}" else name for number, name in enumerate(names)]
    if splits and options.trains:
        options = settle_labels(options, _training_rows(splits), names, kind)
        require(
            not (options.adapters and names) or len(names) == options.num_labels,
            f"--adapters has {len(names)} classes, and the data {options.num_labels}. Merge it with `swiftrl export`, "
            "and give that as --model: it then gets a new head.",
        )
        return options
    require(names, f"{options.model} has no trained classifier. Give a checkpoint of --task_type seq_cls.")
    kind = options.problem_type or kind or (REGRESSION if len(names) == 1 else SINGLE)
    require(
        len(options.class_names) in (0, len(names)) and options.num_labels in (None, len(names)),
        f"the classifier has {len(names)} outputs. Leave out --num_labels and --class_names.",
    )
    named = [] if kind == REGRESSION else options.class_names or names
    return replace(options, problem_type=kind, num_labels=len(names), class_names=named)


def _training_rows(splits: Splits) -> Iterator[Row]:
    return (row for selection in splits.train for _, row in selection.distinct_rows())


def _task(options: Options, source: ModelSource) -> Task:
    loss = options.loss_type[0] if options.trains else None
    least = 1
    if loss == "listwise_reranker":
        least = options.listwise_reranker_min_group_size
    elif loss == "infonce" and not options.infonce_use_batch:
        least = 2
    most = 0 if loss in PAIR_LOSSES else options.infonce_hard_negatives if loss == "infonce" else None
    classes = Classes.of(options) if options.task_type == "seq_cls" else None
    return Task(options.task_type, source.is_encoder, classes, loss, least, most)
