"""Run a module or a script on the simulated GPU."""

import os
import runpy
import sys

from tests.simulated_cuda.modes import Calls, Operators
from tests.simulated_cuda.patches import install

install()
target, sys.argv = sys.argv[1], sys.argv[1:]
with Calls(), Operators():
    if target.endswith(".py"):
        sys.path.insert(0, os.path.dirname(os.path.abspath(target)))
        runpy.run_path(target, run_name="__main__")
    else:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
