"""--print_config. It makes every check that needs only the flags, and none that needs files or packages."""

import json
from dataclasses import replace

from swiftrl.options.options import Options

NEED_SETTINGS = ("cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay")  # schedules


def print_config(options: Options) -> int:
    if not options.external_plugins:  # which may register any name
        _check_names(options)
    tunes_optimizer = options.given & {"optim", "optim_args", "lr_scheduler_kwargs"}
    if options.command in ("sft", "pt", "rlhf") and (tunes_optimizer or options.lr_scheduler_type in NEED_SETTINGS):
        from swiftrl.train.config import (
            check_optimizer,  # only transformers knows these, and importing it takes seconds
        )

        check_optimizer(options)
    print(json.dumps(options.as_dict(), indent=2))
    return 0


def _check_names(options: Options) -> None:
    if not (options.reward_funcs or options.reward_model_plugin or options.multi_turn_scheduler):
        return
    from swiftrl.rewards.build import check_names, check_scheduler_names
    from swiftrl.rewards.plugins import IN_FILE

    if options.calls_rewards or not options.trains:
        check_names(replace(options, reward_funcs=[key for key in options.reward_funcs if not IN_FILE.fullmatch(key)]))
    if options.multi_turn_scheduler and options.command != "rollout":
        check_scheduler_names(options)
