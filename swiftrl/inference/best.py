"""Best of n: from scored completions to rows that SFT or DPO trains on."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from swiftrl.inference.metrics import NAMES, is_score
from swiftrl.inference.results import Record
from swiftrl.options.options import Options

# What infer added to the row, and KTO's label, which was about the data's own response.
NOT_COPIED = {"response", "labels", "finish_reason", "val_dataset", "label"}


class NoChoice(Exception):
    """A row that gives nothing to train on. Such rows are counted by this message."""


def best_rows(records: Iterable[Record], options: Options, left_out: Counter[str]) -> Iterator[Record]:
    lines = iter(records)
    while group := list(islice(lines, options.num_generations)):
        try:
            yield from _best(group, options)
        except NoChoice as reason:
            left_out[str(reason)] += 1


def _best(group: list[Record], options: Options) -> list[Record]:
    # Training on a truncated completion would teach the model to stop in the middle.
    whole = [each for each in group if each["finish_reason"] == "stop" and each["response"].strip()]
    if not whole:
        raise NoChoice("every completion is empty or ran out of --max_new_tokens")
    if not options.scores_completions:
        return list(map(_row, _distinct(whole)))

    def score(record: Record) -> float:
        value = record.get("reward" if options.reward_weights else NAMES[str(options.metric)][0])
        return math.nan if value is None else value

    threshold = -math.inf if options.reward_threshold is None else options.reward_threshold
    share = sum(score(each) > threshold for each in group) / len(group)
    if options.easy_query_threshold and share >= options.easy_query_threshold:
        raise NoChoice("it is too easy for --easy_query_threshold")
    best = _distinct(sorted((each for each in whole if score(each) > threshold), key=score, reverse=True))
    if not best:
        raise NoChoice(f"no finished completion scores above --reward_threshold {threshold:g}")
    if options.output_format == "sft":
        return [_row(each) | {"reward": score(each)} for each in best[: options.n_best_to_keep]]
    worst = min((each for each in group if each["response"].strip() and not math.isnan(score(each))), key=score)
    better = [each for each in best if score(each) > score(worst) and each["response"] != worst["response"]]
    if not better:
        raise NoChoice("its completions score alike, and so make no pair; --output_format sft keeps such rows")
    rejected = {"rejected_response": worst["response"], "rejected_reward": score(worst)}
    if worst["messages"][-2]["role"] != "user":  # `rejected_response` would replace the tool calls before it too
        rejected = {"rejected_messages": worst["messages"], "rejected_reward": score(worst)}
    return [_row(each) | {"reward": score(each)} | rejected for each in better[: options.n_best_to_keep]]


def _distinct(records: list[Record]) -> list[Record]:
    first: dict[str, Record] = {}
    for record in records:
        first.setdefault(record["response"], record)
    return list(first.values())


def _row(record: Record) -> Record:
    return {
        name: value
        for name, value in record.items()
        if name not in NOT_COPIED and not is_score(name.removeprefix("data_"))
    }
