"""`swiftrl data`: what training would see. Without a model it needs no torch."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, groupby, islice, pairwise
from pathlib import Path

from swiftrl.console import printable, quoted, say
from swiftrl.data.encode import IGNORED, Example
from swiftrl.data.media.sources import with_found_paths
from swiftrl.data.rows import MEDIA, Row
from swiftrl.data.splits import Selection, Splits, read_splits
from swiftrl.errors import UserError, require
from swiftrl.options.options import Options
from swiftrl.rewards.plugins import load_plugins
from swiftrl.runs.folder import json_line

BAR = 40  # characters
MAX_SHOWN = 600  # characters of one span or message


def preview(options: Options) -> int:
    require(
        not options.output or not os.path.lexists(options.output), f"--output {options.output} exists. Give a new file."
    )
    options = replace(options, needs_weights=False)
    load_plugins(options.external_plugins)
    splits = read_splits(options)
    for selection in splits.train + splits.validation if options.val_dataset else splits.train:
        _describe(selection, options)
    if options.model:
        _show_tokens(options, splits)
    else:
        _show_counts(splits, sum(len(selection.indices) for selection in splits.train))
        for row in islice(_rows(splits, options), options.samples):
            _show_row(row)
    if options.output:
        _write(Path(options.output), _rows(splits, options))
    return 0


def _describe(selection: Selection, options: Options) -> None:
    stats = selection.file.stats
    formats = [
        name if len(stats.formats) == 1 else f"{name} ({count:,})" for name, count in stats.formats.most_common()
    ]
    say(f"{selection.file.source.spec}\n  format   {', '.join(formats)}")
    files = f" from {len(stats.read)} files" if len(stats.read) > 1 else ""
    say(f"  rows     {stats.read.total():,} read{files}, {stats.kept:,} usable")
    if stats.unused:
        fate = "for the rewards" if options.row_kind == "prompts" else "not trained on"
        say(f"  columns  {printable(', '.join(sorted(stats.unused)[:20]))}: {fate}")
    if kinds := [name for name in MEDIA if name in stats.traits]:
        say(f"  media    {', '.join(kinds)}{'' if options.model else '; add --model to open and measure them'}")


def _show_counts(splits: Splits, kept: int, truncated: int = 0) -> None:
    held_out = sum(len(selection.indices) for selection in splits.validation)
    counts = [f"{kept:,} kept for training"]
    if held_out:
        counts.append(f"{held_out:,} held out")
    if truncated:
        counts.append(f"{truncated:,} truncated")
    say(f"\n{', '.join(counts)}, {len(splits.skipped):,} skipped")
    if splits.skipped:
        say(printable(splits.skipped.reasons(most=20)))


def _rows(splits: Splits, options: Options) -> Iterator[Row]:
    """The training rows in file order, without those that tokenisation skipped."""
    skipped = {(record["file"], record["line"]) for record in splits.skipped.records()}
    rows = splits.stream(options) if options.streaming else (row for s in splits.train for row in s.rows())
    return (row for row in rows if (row.file, row.line) not in skipped)


def _show_row(row: Row) -> None:
    record = row.as_record()
    say(f"\n{row.file}:{row.line}")
    for message in record.pop("messages"):
        say(f"  {message['role']:<9} {quoted(message['content'], MAX_SHOWN)}")
    for name, value in record.items():
        say(printable(f"  {name}: {_shortened(json.dumps(value, ensure_ascii=False, default=repr))}"))


def _show_tokens(options: Options, splits: Splits) -> None:
    import numpy

    from swiftrl.commands.encoding import open_encoder
    from swiftrl.commands.summary import notice_overlap
    from swiftrl.data.tokenised import tokenise

    options, source, encoder = open_encoder(options, splits)
    train = tokenise(splits.train, encoder, options, splits.skipped, shuffle=False, mix=True)
    if splits.validation:
        notice_overlap(options, train, tokenise(splits.validation, encoder, options, splits.skipped, shuffle=False))
    _show_counts(splits, len(train.dataset), train.truncated)
    sizes = train.sizes
    unit = "row" if options.row_kind != "pairs" else "pair"
    if options.row_kind == "prompts":
        unit = "prompt"
    spread = f"least {sizes.min()}, median {numpy.median(sizes):.0f}, most {sizes.max()}"
    say(f"\nTokens a {unit}: {spread}; {sizes.sum():,} in all")
    width = -(-(sizes.max() - sizes.min() + 1) // 10)
    counts = numpy.bincount((sizes - sizes.min()) // width)
    for index, count in enumerate(counts):
        low = sizes.min() + index * width
        say(f"  {low:>6}-{low + width - 1:<6} {'#' * -(-count * BAR // counts.max()):<{BAR}} {count:,}")
    for row in islice(_rows(splits, options), options.samples):
        _show_example(row, encoder.encode(row, options.data_method)[0], source.readable)


def _show_example(row: Row, example: Example, decode: Callable[[list[int]], str]) -> None:
    if "prompt" in example:
        say(f"\n{row.file}:{row.line}, the prompt:\n{printable(_shortened(decode(example['prompt'])))}")
        return
    if "lengths" in example:
        target = (
            "" if example["target"] is None else f", with the label {' '.join(f'{x:g}' for x in example['target'])}"
        )
        say(f"\n{row.file}:{row.line}{target}:")
        for start, end in pairwise(accumulate(example["lengths"], initial=0)):
            say(f"- {printable(_shortened(decode(example['input_ids'][start:end])))}")
        return
    in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    before, after = ("\x1b[30;42m", "\x1b[0m") if in_colour else ("[[", "]]")
    for side, ids, labels in (("", "input_ids", "labels"), (", rejected", "rejected_ids", "rejected_labels")):
        if ids in example:
            say(f"\n{row.file}:{row.line}{side}, with the tokens that are {before}learnt{after} marked:")
            runs = groupby(zip(example[ids], example[labels], strict=True), key=lambda pair: pair[1] != IGNORED)
            texts = [(learnt, printable(_shortened(decode([token for token, _ in run])))) for learnt, run in runs]
            say("".join(before + text + after if learnt else text for learnt, text in texts), in_colour=in_colour)


def _shortened(text: str) -> str:
    half = MAX_SHOWN // 2
    return text if len(text) <= MAX_SHOWN else f"{text[:half]} ... {text[-half:]}"


def _write(path: Path, rows: Iterator[Row]) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    count = 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("w", encoding="utf-8") as stream:
            for count, row in enumerate(rows, 1):  # noqa: B007
                stream.write(json_line(with_found_paths(row).as_record()))
        draft.replace(path)
    except OSError as error:
        raise UserError(f"--output {path} cannot be written: {error.strerror}. Give another file.") from None
    finally:
        if os.path.exists(draft):
            draft.unlink()
    say(f"\nWrote {count:,} rows to {path}")
