"""Starting one process a device, when NPROC_PER_NODE or NNODES asks for several."""

import logging
import os
import socket
import sys
import tempfile

from swiftrl.errors import require
from swiftrl.options import environment


def relaunch(words: list[str]) -> int:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    settings = {name: os.environ.get(name.upper()) for name in ("node_rank", "master_addr", "master_port")}
    if environment.count("NNODES") == 1:
        settings["master_port"] = settings["master_port"] or _free_port()
    else:
        require(
            settings["master_addr"] and settings["node_rank"], "NNODES above 1 needs MASTER_ADDR and NODE_RANK too."
        )
    settings |= {name: str(environment.count(name.upper())) for name in ("nproc_per_node", "nnodes")}
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # torchrun would set it too, with a warning
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    arguments = [f"--{name}={value}" for name, value in settings.items() if value]
    with tempfile.TemporaryDirectory(prefix="swiftrl-") as folder:
        os.environ[environment.RELAUNCHED] = folder
        try:
            run.main([*arguments, "-m", "--", "swiftrl", *words])
        except ChildFailedError as failure:
            if any(child.exitcode == 2 for child in failure.failures.values()):
                return 2  # the rank has said what went wrong
            rank, child = failure.get_first_failure()
            ending = child.signal_name() if child.exitcode < 0 else f"exit code {child.exitcode}"
            print(f"swiftrl: rank {rank} ended with {ending}.", file=sys.stderr)
            return 1
    return 0


def _free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])
