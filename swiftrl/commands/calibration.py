"""The rows on which a quantised export is calibrated, and those on which it is then checked."""

from dataclasses import replace

from swiftrl.commands.encoding import open_encoder
from swiftrl.console import notice, say
from swiftrl.data.rows import MEDIA
from swiftrl.data.splits import read_splits, stats_of
from swiftrl.data.tokenised import tokenise
from swiftrl.errors import require
from swiftrl.export.drift import TEXT
from swiftrl.model.source import ModelSource
from swiftrl.options.options import Options
from swiftrl.rewards.plugins import load_plugins

PROBE_ROWS, PROBE_TOKENS = 4, 256
MAX_LENGTH = 2048  # as in ms-swift


def calibration_rows(options: Options, source: ModelSource) -> tuple[list[list[int]], list[list[int]]]:
    """Return the token ids of both. The check never uses rows of the calibration."""
    built_in = [source.tokenizer(TEXT)["input_ids"][: min(PROBE_TOKENS, source.context_size)]]
    if not options.dataset:
        return [], built_in
    load_plugins(options.external_plugins)
    splits = read_splits(options)
    location = stats_of(splits.train).first_with(*MEDIA)
    require(not location, f"{location} has media, and only the language model is quantised. Calibrate on text.")
    count = options.quant_n_samples if options.target.quant_method in ("gptq", "awq") else 0
    chosen = [replace(each, indices=each.indices[: count + PROBE_ROWS]) for each in splits.train]
    reading = replace(options, max_length=options.max_length or min(MAX_LENGTH, source.context_size))
    encoder = replace(open_encoder(reading, splits)[2], truncation="proportional")
    rows = list(tokenise(chosen, encoder, reading, splits.skipped, shuffle=True).dataset["input_ids"])
    if splits.skipped:
        notice(f"{len(splits.skipped):,} rows of --dataset are skipped:\n{splits.skipped.reasons()}")
    if count:
        say(f"Data     {len(rows[:count]):,} rows for calibration")
    return rows[:count], [ids[:PROBE_TOKENS] for ids in rows[count : count + PROBE_ROWS]] or built_in
