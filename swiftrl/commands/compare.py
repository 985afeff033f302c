"""`swiftrl compare`: two checkpoints, a checkpoint and its base, or two files of completions."""

import json
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from datetime import datetime
from itertools import takewhile
from pathlib import Path

from swiftrl import outcome
from swiftrl.commands.infer import on_all_ranks, opened, read_rows
from swiftrl.console import is_first_rank, outlast_output, say
from swiftrl.errors import UserError, require
from swiftrl.export.lineage import check_lineage
from swiftrl.imports import import_and_freeze_gc
from swiftrl.inference.comparison import differences_of, paired, table
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.options.parser import Parser, parse
from swiftrl.options.stored import checkpoint_of, stored_args
from swiftrl.runs.folder import RunFolder, json_line

SIDES = ("before", "after")


def compare(words: list[str]) -> int:
    names = list(takewhile(lambda word: not word.startswith("--"), words))
    flags = words[len(names) :]
    require(len(names) <= 2, f"compare takes two checkpoints or files, not {len(names)}. Give the earlier one first.")
    if any(Path(name).is_file() or name.endswith(".jsonl") for name in names):
        return _compare_files(names, flags)
    sides = _sides(names, flags)
    if sides[1].print_config:
        print(json.dumps(sides[1].as_dict() | {"before": sides[0].as_dict()}, indent=2))
        return 0
    outlast_output()
    check_lineage(sides[0])
    if (code := on_all_ranks(replace(sides[1], words=("compare", *words)))) is not None:
        return code
    folder = _folder(sides[1].output_dir if "output_dir" in sides[1].given else None)
    first = read_rows(sides[0])
    splits = [first, read_rows(replace(sides[1], external_plugins=[]))]
    with ExitStack() as stack:
        files = [
            stack.enter_context(opened(folder, f"{name}.jsonl", side, rows, "--output_dir"))
            for name, side, rows in zip(SIDES, sides, splits, strict=True)
        ]
        import_and_freeze_gc("swiftrl.commands.inference")
        from swiftrl.commands.inference import Engines, answer, with_one_context

        sides = with_one_context(sides, splits) if sides[0].use_vllm else sides
        with closing(Engines.for_all(sides)) as engines:
            for name, side, rows, results in zip(SIDES, sides, splits, files, strict=True):
                say(f"== {name.title()}")
                answer(side, rows, results, engines)
                say("")
        if is_first_rank():
            titles = [" + ".join([side.model, *side.adapters]) for side in sides]
            _report([folder / f"{name}.jsonl" for name in SIDES], titles, folder, may_differ=True)
    return 0


def _sides(names: list[str], flags: list[str]) -> list[Options]:
    def parsed(name: str) -> Options:
        is_adapter = Path(name, "adapter_config.json").expanduser().is_file()
        return parse(["compare", *flags, "--adapters" if is_adapter else "--model", name])

    if len(names) == 2:
        require(
            "--adapters" not in flags, "--adapters would apply to both sides. Name each checkpoint before the flags."
        )
        before, after = map(parsed, names)
        require(
            before.val_dataset == after.val_dataset,
            "the two runs held out different files. Name the rows to compare on with --val_dataset.",
        )
        return [before, after]
    after = parsed(names[0]) if names else parse(["compare", *flags])
    if after.adapters:  # the base gets the checkpoint's system prompt and other settings
        return [replace(after, adapters=after.adapters[:-1]), after]
    args = stored_args(checkpoint_of(after))
    if not isinstance(base := args.get("model"), str):
        raise UserError(f"{after.model} does not record its base. Name both: `swiftrl compare BASE {after.model} ...`.")
    return [replace(after, model=base, model_revision=args.get("model_revision")), after]


def _compare_files(names: list[str], flags: list[str]) -> int:
    parser = Parser(prog="swiftrl compare", allow_abbrev=False)
    parser.add_argument("--output_dir", "--output-dir")
    given, others = parser.parse_known_args(flags)
    require(
        not others, f"{' '.join(others[:1])} is for models: files are compared by the scores in them. Leave it out."
    )
    files = [Path(name).expanduser() for name in names]
    for file in files:
        require(file.is_file(), f"{file} is not a file. Give two files that `swiftrl infer` wrote, or two checkpoints.")
    require(len(files) == 2, "compare needs a second file of completions. Give the earlier one first.")
    _report(files, names, _folder(given.output_dir), may_differ=False)
    return 0


def _folder(given: str | None) -> Path:
    started = datetime.fromisoformat(environment.start_time())
    return Path(given or f"result/compare/{started:%Y%m%d-%H%M%S}").expanduser().absolute()


def _report(files: list[Path], titles: list[str], folder: Path, may_differ: bool) -> None:
    from swiftrl.inference.comparison_page import comparison_page
    from swiftrl.report.page import write_page

    pairs = paired(files, may_differ)
    differences = differences_of(pairs)
    say("\n".join([f"Before  {titles[0]}", f"After   {titles[1]}", "", *table(differences), ""]))
    write_page(folder / "comparison.html", comparison_page(titles, pairs, differences), "--output_dir")
    records = [asdict(each) | {"change": each.change, "verdict": each.verdict} for each in differences]
    RunFolder(folder).replace("comparison.jsonl", map(json_line, records))
    say(f"Page: {folder / 'comparison.html'}")
    metrics = {
        f"{each.label and each.label + '_'}{each.metric}/{name}": getattr(each, name)
        for each in differences
        for name in ("before", "after", "change", "margin")
    }
    outcome.tell(folder=folder, metrics=metrics)
