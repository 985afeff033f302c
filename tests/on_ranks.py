"""Run under torchrun: call a function on each case in cases.pt, and save what it returned on this rank."""

import faulthandler
import gc
import importlib
import os
import time
import traceback
from pathlib import Path

import torch

from swiftrl.console import quieten_libraries
from swiftrl.imports import import_and_freeze_gc

if __name__ == "__main__":
    quieten_libraries()
    import_and_freeze_gc("tests.running", "deepspeed")
    module, name, cases = torch.load("cases.pt", weights_only=False)
    function, results = getattr(importlib.import_module(module), name), []
    for case in cases:
        faulthandler.dump_traceback_later(int(os.environ.get("CASE_SECONDS", 300)), exit=True)  # a hang shows where
        try:
            results.append(function(case))
        except Exception:
            Path(f"error{time.time_ns()}.txt").write_text(f"{case}\n{traceback.format_exc()}")
            os._exit(1)
        gc.collect()
    torch.save(results, f"rank{os.environ['RANK']}.pt")
    torch.distributed.barrier()
    print(end="", flush=True)
    os._exit(0)
