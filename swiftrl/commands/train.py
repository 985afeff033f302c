"""`sft`, `pt` and `rlhf`. Cheap checks come first: heavy imports wait for the files, and weights for everything."""

import os

from swiftrl.commands.launch import relaunch
from swiftrl.data.encode import check_media
from swiftrl.data.splits import Splits, read_splits, tally_of
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.options.readiness import check_ready
from swiftrl.plugins.loader import load_plugins
from swiftrl.rewards.build import check_names


def run(options: Options, words: list[str]) -> int:
    if options.auto_parallel and environment.RELAUNCHED in os.environ:
        options.chosen = os.environ.get(environment.CHOSEN, "")
    elif options.auto_parallel:
        check_ready(options)
        from swiftrl.commands.plan import auto_parallel

        options, words = auto_parallel(options, words)
        os.environ[environment.CHOSEN] = options.chosen
    # DeepSpeed and a colocated vLLM need a process group even for one rank.
    if (options.world_size > 1 or options.deepspeed or options.engine == "colocate") and not environment.is_launched():
        check_ready(options)
        return relaunch(words)
    splits = prepare(options)

    from swiftrl.commands.assemble import assemble

    assemble(options, splits).train()
    return 0


def prepare(options: Options) -> Splits:
    """All that can be done without torch."""
    check_ready(options)
    load_plugins(options.external_plugins)
    if options.has_rewards:
        check_names(options)
    splits = read_splits(options)
    check_media(tally_of(splits.train + splits.validation).first_with("audios"), None, True)
    return splits
