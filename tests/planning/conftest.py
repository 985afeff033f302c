import functools
import runpy
import shlex

import pytest

from swiftrl.commands.plan import job_on, options_on
from swiftrl.options.parser import split_hardware
from swiftrl.planning import build_job
from swiftrl.planning.hardware import cluster_of
from swiftrl.planning.layout import Layout
from tests.conftest import ROOT


@pytest.fixture(scope="session")
def configs(tmp_path_factory):
    """A folder of configs with published dimensions."""
    folder = tmp_path_factory.mktemp("configs")
    for name, config in runpy.run_path(ROOT / "examples/plan/make_configs.py")["CONFIGS"].items():
        config.save_pretrained(folder / name)
    return folder


@pytest.fixture
def planned(configs, monkeypatch):
    """The job, the layout and the cluster of a command line in which @ stands for that folder."""
    measure = build_job.measure

    @functools.cache
    def measured(key):
        return measure(*arguments[key][0], **arguments[key][1])

    def once(options, source, **kind):
        key = (options.model, options.tuner_type, options.torch_dtype, options.quant_bits, *kind.items())
        arguments[key] = (options, source), kind
        return measured(key)

    arguments = {}
    monkeypatch.setattr(build_job, "measure", once)

    def planned(line, **variables):
        for name in ("NPROC_PER_NODE", "NNODES"):
            monkeypatch.setenv(name, str(variables.get(name, "")))
        hardware, words = split_hardware(shlex.split(line.replace("@", f"{configs}/")))
        cluster = cluster_of(hardware)
        options = options_on(cluster, words)
        return job_on(cluster, options, 100)[0], Layout.of(options), cluster

    return planned
