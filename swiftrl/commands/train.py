"""`sft`, `pt` and `rlhf`. Files are checked before the heavy imports, and everything before the weights load."""

import io
import os
import re
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path

from swiftrl.checkpoints import read_record
from swiftrl.commands.launch import relaunch
from swiftrl.console import is_first_rank
from swiftrl.data.splits import Splits, read_splits
from swiftrl.imports import import_and_freeze_gc
from swiftrl.inference.evalscope import evalscope_program
from swiftrl.options import environment
from swiftrl.options.extensions import require_known
from swiftrl.options.options import Options
from swiftrl.options.parser import parse
from swiftrl.options.preflight import check_ready
from swiftrl.options.stored import restore_resumed
from swiftrl.planning.layout import KNOBS
from swiftrl.rewards.build import check_names
from swiftrl.rewards.extension_points import REGISTRIES
from swiftrl.rewards.plugins import load_plugins
from swiftrl.runs.folder import check_folder
from swiftrl.runs.resume import check_resumable, find_resumption


def run(options: Options) -> int:
    if options.auto_parallel:
        options = _with_layout(options)
    # DeepSpeed and a colocated vLLM need a process group even for one rank.
    if (options.world_size > 1 or options.deepspeed or options.engine == "colocate") and not environment.is_launched():
        _checked(options)
        os.environ[environment.STARTED] = environment.start_time()
        return relaunch(list(options.words))
    options, splits = prepare(options)

    import_and_freeze_gc("swiftrl.commands.assemble")
    from swiftrl.commands.assemble import assemble

    assemble(options, splits).train()
    return 0


def prepare(options: Options) -> tuple[Options, Splits]:
    """Run the checks, load the plugins and read the data: all that can be done without torch."""
    options = _checked(options)
    load_plugins(options.external_plugins)
    if options.calls_rewards:
        check_names(options)
    require_known(options, REGISTRIES)
    return options, read_splits(options)


def _checked(options: Options) -> Options:
    """Check that the run can start, and add what it resumes from and that checkpoint's template settings."""
    check_ready(options)
    if options.eval_use_evalscope:
        evalscope_program()
    environment.check_slurm()
    options = find_resumption(replace(options, template_time=environment.start_time()))
    if is_first_rank():
        check_folder(options)
    check_resumable(options)
    return restore_resumed(options)


def _with_layout(options: Options) -> Options:
    """Apply --auto_parallel. A resumed run keeps its earlier layout, since the optimizer state is sharded for it."""
    if environment.RELAUNCHED in os.environ:
        return replace(options, chosen=os.environ.get(environment.CHOSEN, ""))
    check_ready(options)
    with redirect_stderr(io.StringIO()):
        resumed = find_resumption(options)
    stored = read_record(Path(resumed.resume_from_checkpoint, "args.json")) if resumed.resume_from_checkpoint else {}
    pairs = re.findall(r"--(\w+) ([\w.]+)", str(stored.get("auto_parallel_flags")))
    if pairs and stored.get("world_size") == options.world_size and not options.resume_only_model:
        chosen = " ".join(f"--{name} {value}" for name, value in pairs if name in set(KNOBS) - options.given)
    else:
        from swiftrl.commands.plan import auto_parallel

        chosen = auto_parallel(options)
    os.environ[environment.CHOSEN] = chosen
    with redirect_stderr(io.StringIO()):  # the notices about flags have been given
        return replace(parse([*options.words, *chosen.split()]), chosen=chosen)
