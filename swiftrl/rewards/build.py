"""From the names in --reward_funcs to callables that suit the data."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from swiftrl.agents.swift_gym import context_managers, envs
from swiftrl.agents.swift_schedulers import multi_turns
from swiftrl.errors import UserError, did_you_mean, located, require
from swiftrl.options.options import Options
from swiftrl.rewards import signature
from swiftrl.rewards.plugins import IN_FILE, load_from_file
from swiftrl.rewards.registry import orms
from swiftrl.rewards.rm_plugin import rm_plugins
from swiftrl.rewards.styles import MS_SWIFT, Style, style_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Reward:
    key: str  # as in --reward_funcs
    label: str  # as in metrics: ms-swift uses the class's name
    function: Callable[..., Any]
    style: Style


def check_names(options: Options) -> None:
    keys = options.reward_funcs
    for key in keys:
        if key not in orms and IN_FILE.fullmatch(key):
            _from_file(key)
        elif key not in orms:
            raise UserError(
                f"there is no reward {key!r}.{did_you_mean(key, orms)}\nKnown rewards: {', '.join(sorted(orms))}. "
                "Register your own from a file in --external_plugins, or give FILE.py:function."
            )
        if keys.count(key) > 1:
            raise UserError(f"--reward_funcs has {key} twice. Name it once, and weight it with --reward_weights.")
    for name in options.reward_model_plugin:
        if name not in rm_plugins:
            raise UserError(f"--reward_model_plugin {name} is not supported. Known plugins: {', '.join(rm_plugins)}.")


def check_scheduler_names(options: Options) -> None:
    for flag, registry in (
        ("multi_turn_scheduler", multi_turns),
        ("gym_env", envs),
        ("context_manager", context_managers),
    ):
        if (name := getattr(options, flag)) and name not in registry:
            raise UserError(
                f"--{flag} {name} is not registered.{did_you_mean(name, registry)} Known: {', '.join(registry)}. "
                "Give your plugin to this command's --external_plugins, even if a rollout server has it."
            )


def build_rewards(options: Options, tokenizer: "PreTrainedTokenizerBase | None") -> list[Reward]:
    rewards = []
    for key in options.reward_funcs:
        entry = orms[key] if key in orms else _from_file(key)
        # A bare function in a file is TRL's or verl's. Every other reward follows ms-swift's calling convention.
        foreign = key not in orms and not isinstance(entry, type)
        function = entry if foreign else _instantiate(key, entry, options, tokenizer)
        first = next(iter(inspect.signature(function).parameters.values()), None) if callable(function) else None
        if not foreign and (first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD)):
            raise UserError(f"the reward {key} takes no completions. Give it `__call__(self, completions, **kwargs)`.")
        label = getattr(function, "__name__", type(function).__name__)
        rewards.append(Reward(key, label, function, style_of(function) if foreign else MS_SWIFT))
    labels = [reward.label for reward in rewards]
    return [r if labels.count(r.label) == 1 and r.label.isidentifier() else replace(r, label=r.key) for r in rewards]


def wants_tokenizer(options: Options) -> bool:
    entries = (orms[key] if key in orms else _from_file(key) for key in options.reward_funcs)
    return any(callable(entry) and "tokenizer" in inspect.signature(entry).parameters for entry in entries)


def _from_file(key: str) -> Callable[..., Any]:
    function: Callable[..., Any] = load_from_file(key, "--reward_funcs")
    require(callable(function), f"--reward_funcs {key} is not a function. Name one.")
    return function


def _instantiate(
    key: str, entry: Callable[..., Any], options: Options, tokenizer: "PreTrainedTokenizerBase | None"
) -> Callable[..., Any]:
    """Create a reward. ms-swift 4 passes `args`, and ms-swift 3 fills parameters by name from the flags. Both work."""
    if not callable(entry):
        raise UserError(f"orms[{key!r}] is a {type(entry).__name__}. Register a class, or a function with @reward.")
    parameters = inspect.signature(entry).parameters
    if isinstance(entry, type) or (inspect.isfunction(entry) and "completions" not in parameters):
        args = SimpleNamespace(**vars(options), world_size=options.world_size)  # a copy, which a plugin may change
        offered = vars(options) | {"args": args, "tokenizer": tokenizer}
        arguments = {n: offered[n] for n, p in parameters.items() if n in offered and p.kind in signature.NAMED}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments["args"] = args
        try:
            return entry(**arguments)
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            raise UserError(
                f"the reward {key} could not be created: {located(error)}\n"
                "Its constructor may take `args`, `tokenizer` and the names of flags."
            ) from None
    return entry
