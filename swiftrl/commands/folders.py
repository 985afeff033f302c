"""The folder that a run writes to: a new one, or the one that it continues. All ranks must agree on the run first."""

import json
import os
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object

from swiftrl import outcome
from swiftrl.checkpoints import read_record
from swiftrl.console import is_first_rank, notice
from swiftrl.data.media.sources import with_found_paths, with_local_copies
from swiftrl.data.splits import Splits
from swiftrl.distributed import collectives
from swiftrl.errors import Stopped, UserError
from swiftrl.options.options import Options
from swiftrl.runs.differences import HARMLESS_AMONG_RANKS, differences
from swiftrl.runs.folder import RunFolder, claim_run_path
from swiftrl.runs.resume import has_finished

LEFT_TO_TEMPLATE = (("enable_thinking", None), ("system", ""))


def run_folder(options: Options, splits: Splits) -> RunFolder:
    record = json.loads(RunFolder(Path()).args_text(options))
    _check_ranks(options, record)
    _check_resumed(options, record)
    if collectives.on_any_rank(has_finished(options)):  # only the first node marks it
        outcome.tell(folder=options.continued_run)
        raise Stopped(0, f"{options.continued_run} has finished. There is nothing to resume.")
    path = claim_run_path(options) if is_first_rank() else None
    folder = RunFolder(broadcast_object_list([path])[0])
    start = options.resume_from_checkpoint
    outcome.tell(folder=folder.path)
    if start and Path(start).resolve().parent == folder.path:
        folder.cut_logs(read_record(Path(start, "trainer_state.json")).get("global_step", 0))
    if splits.skipped:
        folder.append("skipped_rows.jsonl", splits.skipped.records(), "w")
    if splits.validation and not options.val_dataset:
        rows = (row for selection in splits.validation for row in selection.rows())
        rows = (with_local_copies(with_found_paths(row), folder.path / "val_media") for row in rows)
        folder.append("val_dataset.jsonl", (row.as_record() for row in rows), "w")
    return folder


def _check_ranks(options: Options, record: dict[str, Any]) -> None:
    def without_folders(value: object) -> object:
        """Reduce paths to their last component, since each node may keep its files in another folder."""
        if isinstance(value, list):
            return list(map(without_folders, value))
        return os.path.basename(value.rstrip("/")) if isinstance(value, str) else value

    start = options.resume_from_checkpoint
    origin = start and [read_record(Path(start, "args.json")).get("output_dir"), start]
    first, *others = gather_object([record | {"checkpoint": origin}])
    for rank, other in enumerate(others, 1):
        if found := differences(first, other, HARMLESS_AMONG_RANKS, without_folders):
            raise UserError(
                f"ranks 0 and {rank} would not train the same run:\n{_listed(found)}\nGive every node the same command "
                "and data. To resume, name a checkpoint that all of them have."
            )


def _check_resumed(options: Options, record: dict[str, Any]) -> None:
    start = options.resume_from_checkpoint or options.continued_run
    stored = read_record(Path(start, "args.json")) if start else {}
    if options.template_decides_thinking:  # the run now records what the template decided
        stored = {name: value for name, value in stored.items() if (name, value) not in LEFT_TO_TEMPLATE}
    if "swiftrl_version" not in stored or not (found := differences(stored, record)):
        return
    text = f"{start} was made in another way than this command would go on:\n{_listed(found)}"
    if not options.continued_run:
        return notice(text)
    raise UserError(
        f"{text}\nTo go on all the same, in a new folder, name the checkpoint in place of `auto`. To start afresh, "
        "give another --output_dir."
    )


def _listed(lines: list[str]) -> str:
    return "\n".join(f"  {line}" for line in lines)
