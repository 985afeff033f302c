"""Running plugin files. What they register is a side effect."""

import ast
import inspect
import re
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from swiftrl.errors import UserError, did_you_mean, located, require
from swiftrl.rewards.aliases import install_aliases

IN_FILE = re.compile(r".+\.py:\w+")


def load_plugins(files: list[str]) -> None:
    for file in files:
        load_plugin(file, "--external_plugins")


def load_from_file(key: str, flag: str) -> Any:
    """What FILE.py:name stands for."""
    file, _, name = key.rpartition(":")
    module = load_plugin(file, flag)
    if not hasattr(module, name):
        known = [key for key, value in vars(module).items() if inspect.isfunction(value) or inspect.isclass(value)]
        raise UserError(f"{file} has no function {name}.{did_you_mean(name, known)} It has: {', '.join(known)}.")
    return getattr(module, name)


def load_plugin(file: str, flag: str) -> ModuleType:
    """Run a plugin file and return its module. A file runs once, however often it is named."""
    path = Path(file).expanduser().resolve()
    require(path.is_file(), f"{flag} {file} is not a file. Give the path of a Python file.")
    install_aliases()
    try:
        return _run(path)
    except SyntaxError as error:
        location = f"{error.filename}:{error.lineno}"
        raise UserError(f"the plugin {file} is not valid Python: {error.msg}\n  at {location}") from None
    except (Exception, SystemExit) as error:
        if not isinstance(error, ImportError):
            suggestion = "Fix the plugin."
        elif (error.name or "").partition(".")[0] == "swift":
            suggestion = "docs/plugins.md lists the names of ms-swift that exist here."
        else:
            suggestion = "Install what it imports."
        raise UserError(f"the plugin {file} raised {located(error)}\n{suggestion}") from None


def _run(path: Path) -> ModuleType:
    root = path.parent  # becomes the outermost package that the file is in
    while (root.parent / "__init__.py").is_file():
        root = root.parent
    if (root / "__init__.py").is_file():
        sys.path.append(str(root.parent))  # so that it can import its package by name
    if not _needs_package(ast.parse(path.read_bytes(), str(path))):
        return _load(path)
    sys.path.insert(0, str(path.parent))
    inner = path.relative_to(root).with_suffix("").parts
    return import_module(".".join([_package(root), *inner]).removesuffix(".__init__"))


def _needs_package(node: ast.AST) -> bool:
    """Whether the code has a relative import. One inside a `try` has a fallback, and does not count."""
    if isinstance(node, ast.ImportFrom):
        return bool(node.level)
    return not isinstance(node, ast.Try) and any(map(_needs_package, ast.iter_child_nodes(node)))


def _package(folder: Path) -> str:
    """Import a folder as a package, and return its name: the folder's own, with a suffix if that is taken."""
    name = folder.name.replace(".", "_")
    while name in sys.modules or ((found := find_spec(name)) and not _is_in(found, folder)):
        if name in sys.modules and _is_in(sys.modules[name].__spec__, folder):
            return name
        name += "_plugin"
    if (init := folder / "__init__.py").is_file():
        _execute(spec_from_file_location(name, init))
    else:
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        sys.modules[name].__path__.append(str(folder))
    return name


def _is_in(spec: ModuleSpec | None, folder: Path) -> bool:
    return str(folder) in ((spec and spec.submodule_search_locations) or ())


def _load(path: Path) -> ModuleType:
    # Use the file's own name, so that its neighbours can import it; but `random.py` must not replace the real one.
    name = path.stem.replace(".", "_")
    while name in sys.modules or ((found := find_spec(name)) and found.origin != str(path)):
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_plugin"
    sys.path.insert(0, str(path.parent))
    return _execute(spec_from_loader(name, SourceFileLoader(name, str(path))))


def _execute(spec: ModuleSpec | None) -> ModuleType:
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
