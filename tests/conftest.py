import functools
import gc
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}

# DeepSpeed compiles an extension, which suits one release of torch, with the environment's own ninja.
os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(Path(sys.prefix, "torch_extensions")))
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

ROOT = Path(__file__).parent.parent
PLUGINS = ("rewards_plugin.py", "agents/plugin.py", "agents/trl_plugin.py")
PLUGIN_FOLDERS = (
    str(ROOT / "plugins"),
    str(ROOT / "examples" / "agents"),
    *(str(ROOT / "tests" / name) for name in PLUGINS),
)


def pytest_itemcollected(item):
    launches = "on_ranks" in item.function.__code__.co_names
    if (launches or item.path.parent.name == "distributed") and not item.get_closest_marker("vllm"):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish(session):
    gc.freeze()  # what was imported, which each of the trainers' many full collections would visit


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """So are the modules that the last file's tests imported as they ran."""
    yield
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not find_spec("vllm"):
        pytest.skip("vLLM is not installed; `make test-vllm` runs this")
    if item.get_closest_marker("extras") and not (find_spec("llmcompressor") and shutil.which("evalscope")):
        pytest.skip("EvalScope or llm-compressor is not installed; `make test-extras` runs this")
    is_simulated = item.config.pluginmanager.has_plugin("tests.simulated_cuda.plugin")
    if item.get_closest_marker("simulated") and not is_simulated:
        pytest.skip("needs the simulated GPU; `make test-simulated` runs this")
    if item.get_closest_marker("real_gpu") and is_simulated:
        pytest.skip("the simulated GPU cannot run this")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no GPU; `make test-simulated` runs most such tests on a simulated one")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """The folder of a tiny model, by family."""
    from tests import tiny

    @functools.cache
    def folder(family="llama", wide=False):
        path = tmp_path_factory.mktemp(family)
        tiny.model(family, wide=wide).save_pretrained(path)
        tiny.tokenizer().save_pretrained(path)
        return str(path)

    return folder


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    """The folder of a tiny vision-language model, by family."""
    from tests import tiny_vision

    @functools.cache
    def folder(family="qwen2_5_vl"):
        tiny_vision.save(family, path := tmp_path_factory.mktemp(family))
        return str(path)

    return folder


@pytest.fixture(autouse=True)
def fresh_process_state(monkeypatch, tmp_path):
    """Commands run in the tests' process: undo what a plugin or accelerate leaves behind in it."""
    from swiftrl.data import catalog
    from swiftrl.rewards import orms
    from swiftrl.rewards.extension_points import REGISTRIES

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    registered, modules, variables = dict(orms), set(sys.modules), dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(variables)
    for registry in (catalog.registered, *REGISTRIES.values()):
        registry.clear()
    orms.clear()
    orms.update(registered)
    for name in set(sys.modules) - modules:
        file = str(vars(sys.modules[name]).get("__file__"))
        if file.startswith((str(tmp_path), *PLUGIN_FOLDERS)):
            del sys.modules[name]
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
