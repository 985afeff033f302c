"""A pytest plugin that runs each test on the simulated GPU."""

import pytest

from tests.simulated_cuda.modes import Calls, Operators
from tests.simulated_cuda.patches import install

install()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with Calls(), Operators():
        return (yield)
