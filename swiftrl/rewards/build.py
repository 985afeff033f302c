"""From the names in --reward_funcs to callables that suit the data."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from swiftrl.errors import UserError, did_you_mean, located
from swiftrl.options.options import Options
from swiftrl.rewards import signature
from swiftrl.rewards.registry import orms


@dataclass(frozen=True)
class Reward:
    key: str  # as in --reward_funcs
    label: str  # as in metrics: ms-swift uses the class's name
    function: Callable[..., Any]


def check_names(keys: list[str]) -> None:
    for key in keys:
        if key not in orms:
            raise UserError(
                f"there is no reward {key!r}.{did_you_mean(key, orms)}\nKnown rewards: {', '.join(sorted(orms))}. "
                "Your own must be registered by a file in --external_plugins."
            )
        if keys.count(key) > 1:
            raise UserError(f"--reward_funcs has {key} twice. Name it once, and weight it with --reward_weights.")


def build_rewards(options: Options, tokenizer: Any) -> list[Reward]:
    functions = {key: _instantiate(key, options, tokenizer) for key in options.reward_funcs}
    labels = [getattr(function, "__name__", type(function).__name__) for function in functions.values()]
    return [
        Reward(key, label if labels.count(label) == 1 and label.isidentifier() else key, function)
        for (key, function), label in zip(functions.items(), labels, strict=True)
    ]


def _instantiate(key: str, options: Options, tokenizer: Any) -> Callable[..., Any]:
    """ms-swift 4 passes `args`; ms-swift 3 fills parameters by name from the flags. Both kinds work."""
    entry = orms[key]
    if not callable(entry):
        raise UserError(f"orms[{key!r}] is a {type(entry).__name__}. Register a class, or a function with @reward.")
    parameters = inspect.signature(entry).parameters
    function = entry
    if isinstance(entry, type) or (inspect.isfunction(entry) and "completions" not in parameters):
        offered = vars(options) | {"args": options, "tokenizer": tokenizer}
        arguments = {n: offered[n] for n, p in parameters.items() if n in offered and p.kind in signature.NAMED}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments["args"] = options
        try:
            function = entry(**arguments)
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"the reward {key} could not be created: {located(error)}\n"
                "Its constructor may take `args`, `tokenizer` and the names of flags."
            ) from None
    first = next(iter(inspect.signature(function).parameters.values()), None) if callable(function) else None
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        raise UserError(f"the reward {key} takes no completions. Give it `__call__(self, completions, **kwargs)`.")
    return function


def check_columns(rewards: list[Reward], columns: Collection[str], supplied: Collection[str], data: str) -> None:
    for reward in rewards:
        for name in signature.required(reward.function):
            if name not in columns and name not in supplied:
                raise UserError(
                    f"the reward {reward.key} needs the column `{name}`, and {data} has "
                    f"{'only: ' + ', '.join(sorted(columns)) if columns else 'none but `messages`'}."
                    f"{did_you_mean(name, columns)}\nAdd or rename the column, or give the parameter a default."
                )
