"""Running plugin files. What they register is a side effect."""

import sys
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_loader
from pathlib import Path

from swiftrl.errors import UserError, located
from swiftrl.plugins.aliases import install_aliases


def load_plugins(files: list[str]) -> None:
    if files:
        install_aliases()
    for file in files:
        path = Path(file).expanduser().resolve()
        if not path.is_file():
            raise UserError(f"--external_plugins {file} is not a file. Give the path of a Python file.")
        try:
            _run(path)
        except SyntaxError as error:
            raise UserError(
                f"the plugin {file} is not valid Python: {error.msg}\n  at {error.filename}:{error.lineno}"
            ) from None
        except Exception as error:
            cure = "Mend the plugin."
            if isinstance(error, ImportError):
                from_swift = (error.name or "").partition(".")[0] == "swift"
                cure = (
                    "Of ms-swift, only its reward names can be imported." if from_swift else "Install what it imports."
                )
            raise UserError(f"the plugin {file} raised {located(error)}\n{cure}") from None


def _run(path: Path) -> None:
    # Under its own name, its neighbours can import it; but `random.py` must not replace the real one.
    name = path.stem.replace(".", "_")
    while name in sys.modules or find_spec(name):
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return
        name += "_plugin"
    sys.path.insert(0, str(path.parent))
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module_from_spec(spec)
    loader.exec_module(sys.modules[name])
