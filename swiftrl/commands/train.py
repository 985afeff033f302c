"""`sft`, `pt` and `rlhf`. Cheap checks come first: heavy imports wait for the files, and weights for everything."""

from swiftrl.data.files import read_splits
from swiftrl.options.options import Options
from swiftrl.plugins.loader import load_plugins
from swiftrl.rewards.build import check_names


def run(options: Options) -> None:
    load_plugins(options.external_plugins)
    if options.method == "grpo":
        check_names(options.reward_funcs)
    splits = read_splits(options)

    from swiftrl.commands.assemble import assemble, train

    train(assemble(options, splits))
