"""Which rows of which sources are trained on, and which are held out."""

import math
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path

from swiftrl.console import notice, quoted
from swiftrl.data.hooks import with_table_hooks
from swiftrl.data.mixing import interleaved
from swiftrl.data.reading import PLACEHOLDERS, SEVERAL_ANSWERS, RowFile, RowStats, read_source, stream_source
from swiftrl.data.rows import Row
from swiftrl.data.skipped import SEE_FORMATS, Skipped
from swiftrl.data.sources import Source, distinct_labels, find_source
from swiftrl.errors import UserError, require
from swiftrl.options.options import Options

MAX_LISTED = 30  # files
STREAM_HEAD = 1000  # rows of a streamed source that are read first, to be checked


@dataclass(frozen=True)
class Selection:
    file: RowFile
    indices: list[int]  # in order of use; a row may be there twice

    def distinct_rows(self) -> Iterator[tuple[int, Row]]:
        """Yield each selected row once, with its index, in the file's order."""
        wanted = set(self.indices)
        return ((index, row) for index, row in enumerate(self.file) if index in wanted)

    def rows(self) -> Iterator[Row]:
        """Yield each selected row as often as it is used, in the file's order."""
        uses = Counter(self.indices)
        return (row for index, row in enumerate(self.file) for _ in range(uses[index]))


@dataclass(frozen=True)
class Splits:
    train: list[Selection]
    validation: list[Selection]
    skipped: Skipped

    def stream(self, options: Options) -> Iterator[Row]:
        """Yield the training rows for --streaming, skipping each source's first rows, which are held out."""

        def rows(selection: Selection) -> Iterator[Row]:
            source = selection.file.source
            return islice(stream_source(source, options, self.skipped), selection.indices[0], source.count)

        if not options.interleave_prob:
            return chain.from_iterable(map(rows, self.train))
        return (row for _, row in interleaved([partial(rows, selection) for selection in self.train], options))


def stats_of(selections: list[Selection]) -> RowStats:
    total = RowStats()
    for selection in selections:
        total.add(replace(selection.file.stats, skips=[]))
    return total


def labels_of(selections: list[Selection]) -> list[str]:
    return distinct_labels([selection.file.source for selection in selections])


def read_splits(options: Options) -> Splits:
    skipped = Skipped(options.strict)
    rng = random.Random(options.data_seed)
    # Every name is looked up before any long read.
    trained = [find_source(spec, options, for_training=True) for spec in options.dataset]
    held_out = [find_source(spec, options, for_training=False) for spec in options.val_dataset]
    held_out_files = {file for source in held_out for file in _files(source)} - {None}
    for source in held_out:
        require(
            not (source.left_out and any(_files(source) == _files(other) for other in trained)),
            f"--val_dataset {source.spec} gives the same files as --dataset. Name its held-out file, or its split, as "
            f"in {source.name}:test.",
        )
    sources = [*(_without(source, held_out_files) for source in trained), *held_out]
    train: list[Selection] = []
    validation: list[Selection] = []
    for index, source in enumerate(sources):
        training = index < len(options.dataset)
        limit = options.max_samples
        if options.streaming and (training or source.count):
            ratio = options.split_dataset_ratio if training else 1.2
            head = STREAM_HEAD + options.val_size + int((source.count or 0) * ratio)
            limit = min(limit or head, head)
        _notice_files(source)
        file = read_source(with_table_hooks(source, options), options, skipped, limit)
        skipped.check()
        if not file.stats.kept:
            lines = [f"{source.name} has no usable rows.", skipped.reasons(), SEE_FORMATS]
            raise UserError("\n".join(filter(None, lines)))
        indices = list(range(file.stats.kept))
        if (options.dataset_shuffle if training else options.val_dataset_shuffle) and not options.streaming:
            rng.shuffle(indices)
        if not training and (source.count or 0) > len(indices):
            raise UserError(f"--val_dataset {source.spec}: it has only {len(indices)} rows. Ask for no more than that.")
        (train if training else validation).append(Selection(file, indices[: source.count]))
    _notice_placeholders(options, stats_of(train or validation))
    if location := stats_of(train + validation).first_with(SEVERAL_ANSWERS):
        notice(f"{location} has a list of several answers. In such rows the first one is taken.")
    for file in (selection.file for selection in train):
        if "context" in file.stats.unused and not options.has_rewards:
            notice(f"the `context` of {file.source.name} is no part of its prompts. To have it there, put it in them.")
        if options.use_chat_template and "chat" not in file.stats.traits and (unused := sorted(file.stats.unused)):
            notice(
                f"{file.source.name} is trained on as plain text, without {quoted(', '.join(unused))}. "
                "If those are prompts or responses, name the query and the response with --columns."
            )

    kept = []
    for selection, count in zip(train, _held_out_counts(train, options), strict=True):
        indices, source = selection.indices, selection.file.source
        if count >= len(indices):
            raise UserError(f"{source.spec} has {len(indices)} rows, too few to hold out {count}. Hold out fewer.")
        held, rest = indices[:count], indices[count:]
        if held and not options.dataset_shuffle and not options.streaming:
            held, rest = indices[-count:], indices[:-count]
        if held:
            validation.append(Selection(selection.file, held))
        # Repeats are made after the split, so that no held-out row is also trained on.
        size = len(rest) if options.streaming or not source.count else source.count - count
        kept.append(Selection(selection.file, (rest * math.ceil(size / len(rest)))[:size]))
    return Splits(kept, validation, skipped)


def _files(source: Source) -> set[Path | None]:
    return {part.file for part in source.parts}


def _without(source: Source, held_out: set[Path | None]) -> Source:
    """Remove the held-out files from a source, since a folder of training data may hold the validation file too."""
    kept = [part for part in source.parts if part.file not in held_out]
    if not kept or len(kept) == len(source.parts):
        return source
    left_out = [f"{part.label} (held out by --val_dataset)" for part in source.parts if part.file in held_out]
    return replace(source, parts=kept, left_out=[*left_out, *(source.left_out or ())])


def _notice_files(source: Source) -> None:
    def listed(labels: list[str]) -> str:
        names = [label.removeprefix(f"{Path(source.name).expanduser()}/") for label in labels]
        more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
        return ", ".join(names[:MAX_LISTED]) + more

    if source.left_out is not None:
        left_out = f"; left out {listed(source.left_out)}" if source.left_out else ""
        notice(f"in {source.name}, read {listed([part.label for part in source.parts])}{left_out}.")


def _held_out_counts(train: list[Selection], options: Options) -> list[int]:
    sizes = [(options.streaming and s.file.source.count) or len(s.indices) for s in train]
    if options.val_size:
        edges = [round(options.val_size * sum(sizes[:end]) / sum(sizes)) for end in range(len(sizes) + 1)]
        return [high - low for low, high in pairwise(edges)]
    ratio = options.split_dataset_ratio
    return [max(1, int(size * ratio)) if ratio else 0 for size in sizes]


def _notice_placeholders(options: Options, stats: RowStats) -> None:
    for flag in dict.fromkeys(PLACEHOLDERS.values()):
        marks = [mark for mark in PLACEHOLDERS if PLACEHOLDERS[mark] == flag]
        found = next((mark for mark in marks if mark in stats.traits), None)
        if found and not getattr(options, flag):
            notice(f"{stats.traits[found]} has {found}, and would be trained on as it stands. --{flag} fills it.")
        elif not found and getattr(options, flag):
            notice(f"--{flag}: no effect, since no row has {marks[0]}. The model to train is --model.")
