"""`swiftrl infer` for a classifier, an embedding or a reranker: on a data set, or on lines that are typed."""

import json
import sys
from collections.abc import Iterator

import torch
from torch import Tensor
from tqdm import tqdm

from swiftrl.commands.task_encoding import open_task
from swiftrl.console import notice, printable, say
from swiftrl.data.encode import Encoder, Example
from swiftrl.data.media import downloads
from swiftrl.data.media.sources import without_url_secrets
from swiftrl.data.rows import MEDIA, BadRow, Row
from swiftrl.data.skipped import Skip
from swiftrl.data.splits import Splits, stats_of
from swiftrl.data.task_rows import typed_row
from swiftrl.inference.predictor import Predictor, answer
from swiftrl.inference.results import Results
from swiftrl.losses.task_metrics import task_metrics
from swiftrl.model.device import choose_device, device_name
from swiftrl.options.options import Options
from swiftrl.packing.texts import Target
from swiftrl.train.data_order import chunks


def predict(options: Options, splits: Splits, results: Results | None) -> dict[str, float]:
    options, source, encoder = open_task(options, None)
    options = choose_device(options, source.config.dtype)
    say(f"Model    {' + '.join([options.model, *options.adapters])}, for {options.task_type}")
    say(f"Device   {device_name(options)}, {options.torch_dtype}")
    predictor = Predictor(options, source, stats_of(splits.validation).traits.keys() & MEDIA)
    if not splits.validation:
        _answer_lines(predictor, encoder, results)
        return {}
    assert results
    scored: list[tuple[Target, Tensor]] = []
    rows = tqdm(_encoded(splits, encoder, options), unit="row", disable=None, leave=False)
    with downloads.keeping():
        for batch in chunks(rows, options.max_batch_size):
            outputs = predictor([example for _, example in batch])
            records = [
                without_url_secrets(row).as_record() | answer(values, options)
                for (row, _), (_, values) in zip(batch, outputs, strict=True)
            ]
            results.add(records)
            scored += [(target, values) for target, values in outputs if _can_be_scored(target, options)]
    if splits.skipped:
        notice(f"{len(splits.skipped):,} rows were skipped:\n{splits.skipped.reasons()}")
    if not scored:
        return {}
    metrics = task_metrics(torch.cat([values for _, values in scored]), [target for target, _ in scored], options)
    say(f"Scores   on {len(scored):,} rows: {'  '.join(f'{name} {value:.4g}' for name, value in metrics.items())}")
    return metrics


def _can_be_scored(target: Target, options: Options) -> bool:
    return target.label is not None if options.task_type == "seq_cls" else target.positives > 0


def _encoded(splits: Splits, encoder: Encoder, options: Options) -> Iterator[tuple[Row, Example]]:
    for row in (row for selection in splits.validation for row in selection.rows()):
        try:
            yield row, encoder.encode(row, options.task_type)[0]
        except BadRow as problem:
            splits.skipped.add([Skip.of(row.file, row.line, problem)])


def _answer_lines(predictor: Predictor, encoder: Encoder, results: Results | None) -> None:
    options = predictor.options
    is_reranker = "reranker" in options.task_type
    say(f"Type {'a query and its documents, with tabs between them' if is_reranker else 'a text'}. Ctrl-D ends.")
    for line in filter(str.strip, sys.stdin):
        query, *documents = line.strip().split("\t") if is_reranker else [line.strip()]
        try:
            row = typed_row({"query": query, "positive": documents}, options.task_type, options.system)
            ((_, outputs),) = predictor(encoder.encode(row, options.task_type))
        except BadRow as problem:
            notice(f"{problem}.")
            continue
        found = answer(outputs, options)
        say(printable(json.dumps(found, ensure_ascii=False)))
        if results:
            results.add([row.as_record() | found])
