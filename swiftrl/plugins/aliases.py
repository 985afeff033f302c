"""ms-swift's import names, as modules that exist in this process alone.

They hide an installed ms-swift on purpose: a plugin that registered its reward there would not be found here.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from swiftrl import rewards

REWARD_MODULES = ("swift.rewards", "swift.rewards.orm", "swift.plugin", "swift.plugin.orm")


def install_aliases() -> None:
    for name in ("swift", *REWARD_MODULES):
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, loader=None, is_package=True))
        parent, _, child = name.rpartition(".")
        if parent:
            vars(module).update({public: getattr(rewards, public) for public in rewards.__all__})
            setattr(sys.modules[parent], child, module)
