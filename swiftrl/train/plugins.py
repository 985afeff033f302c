"""Building the plugins that the flags name. As in ms-swift, each gets the training arguments and the trainer."""

from typing import Any

from transformers import Trainer

from swiftrl.errors import UserError, located
from swiftrl.options.extensions import plugin_names
from swiftrl.options.options import Options
from swiftrl.rewards.extension_points import REGISTRIES


def build_plugins(flag: str, options: Options, trainer: Trainer) -> list[Any]:
    built = []
    for name in plugin_names(options)[flag]:
        try:
            built.append(REGISTRIES[flag][name](trainer.args, trainer))
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"--{flag} {name} cannot be built from (args, trainer): {located(error)}") from None
    return built
