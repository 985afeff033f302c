"""Running plugin files. What they register is a side effect."""

import sys
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from swiftrl.errors import UserError, located, require
from swiftrl.plugins.aliases import install_aliases


def load_plugins(files: list[str]) -> None:
    for file in files:
        load_plugin(file, "--external_plugins")


def load_plugin(file: str, flag: str) -> ModuleType:
    """A file runs once, however often it is named."""
    path = Path(file).expanduser().resolve()
    require(path.is_file(), f"{flag} {file} is not a file. Give the path of a Python file.")
    install_aliases()
    try:
        return _run(path)
    except SyntaxError as error:
        raise UserError(
            f"the plugin {file} is not valid Python: {error.msg}\n  at {error.filename}:{error.lineno}"
        ) from None
    except Exception as error:
        cure = "Mend the plugin."
        if isinstance(error, ImportError):
            from_swift = (error.name or "").partition(".")[0] == "swift"
            cure = (
                "docs/plugins.md lists the names of ms-swift that exist here."
                if from_swift
                else "Install what it imports."
            )
        raise UserError(f"the plugin {file} raised {located(error)}\n{cure}") from None


def _run(path: Path) -> ModuleType:
    # Under its own name, its neighbours can import it; but `random.py` must not replace the real one.
    name = path.stem.replace(".", "_")
    while name in sys.modules or ((found := find_spec(name)) and found.origin != str(path)):
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_plugin"
    sys.path.insert(0, str(path.parent))
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    loader.exec_module(module)
    return module
