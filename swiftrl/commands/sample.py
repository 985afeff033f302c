"""`swiftrl sample`: infer with many completions a row, of which the best become training rows."""

from collections import Counter
from contextlib import closing
from pathlib import Path

from swiftrl import outcome
from swiftrl.commands.infer import on_all_ranks, opened, read_rows
from swiftrl.console import say
from swiftrl.errors import require
from swiftrl.imports import import_and_freeze_gc
from swiftrl.inference.best import best_rows
from swiftrl.inference.results import Results
from swiftrl.options.options import Options
from swiftrl.runs.folder import RunFolder, json_line

COMPLETIONS = ".completions"  # hidden, so that a run which trains on the whole folder leaves it out


def sample(options: Options) -> int:
    folder, name = Path(options.output_dir).expanduser().absolute(), options.output_file
    require(
        not (name and (folder / name).exists()) or options.override_exist_file,
        f"{folder / str(name)} exists. Give another --output_file, or add --override_exist_file true.",
    )
    if (code := on_all_ranks(options)) is not None:
        return code
    splits = read_rows(options)
    if name:
        Results.set_aside_finished(folder / COMPLETIONS / name)
    with opened(folder / COMPLETIONS, name, options, splits, "--output_file") as results:
        import_and_freeze_gc("swiftrl.commands.inference")
        from swiftrl.commands.inference import Engines, answer

        with closing(Engines()) as engines:
            metrics = answer(options, splits, results, engines)
        if results:
            outcome.tell(folder=folder, metrics=metrics | {"kept": _write_best(options, results, folder)})
    return 0


def _write_best(options: Options, results: Results, folder: Path) -> int:
    left_out = Counter[str]()
    lines = list(map(json_line, best_rows(results.records(), options, left_out)))
    reasons = "".join(f"\n  {count:,} x {reason}" for reason, count in left_out.most_common())
    require(lines, f"no row gives anything to train on:{reasons}\nThe completions are in {results.path}.")
    RunFolder(folder).replace(results.path.name, lines)
    rows = len(results.metrics) // options.num_generations
    kind = "DPO pairs" if options.output_format == "dpo" else "SFT rows"
    say(f"Kept {len(lines):,} {kind}, from {rows - left_out.total():,} of {rows:,} rows.")
    if reasons:
        say(f"Rows left out:{reasons}")
    say(f"Completions: {results.path}\nData: {folder / results.path.name}")
    return len(lines)
