"""Starts one process per device under torchrun, and reports which rank failed first, and why."""

import logging
import os
import signal
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import Any

from swiftrl.commands.failures import Failure, first_failure, last_activities
from swiftrl.errors import UserError, first_line, require
from swiftrl.options import environment
from swiftrl.runs.signals import acknowledge, handling, stopping_signals
from swiftrl.scratch import Scratch

FAILED = "swiftrl/failed"  # the TCPStore key that holds the first failure on any node
END_NODE = signal.SIGUSR2  # makes torchrun end this node's ranks at once
GRACE = 10  # seconds for this node to end by itself, once the first node is gone


def relaunch(words: list[str]) -> int:
    from torch.distributed import DistError, run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    settings = _settings() | {"signals_to_handle": f"SIGQUIT,{END_NODE.name}"}
    forwarder = _SignalForwarder()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, environment.cores() // environment.count("NPROC_PER_NODE"))))
    for name in ("multiprocessing.api", "agent.server.api", "rendezvous"):
        logging.getLogger(f"torch.distributed.elastic.{name}").setLevel(logging.CRITICAL)
    nodes = _Nodes(settings["master_addr"], int(settings["master_port"])) if settings["nnodes"] != "1" else None
    with Scratch() as folder:
        settings["log_dir"] = folder  # or torchrun leaves a folder of its own in TMPDIR
        os.environ[environment.RELAUNCHED] = folder
        try:
            with handling(forwarder, stopping_signals()):
                run.main([*(f"--{name}={value}" for name, value in settings.items()), "-m", "--", "swiftrl", *words])
            return 0
        except ChildFailedError as ended:
            failure = first_failure(Path(folder), {rank: child.exitcode for rank, child in ended.failures.items()})
            if failure.code == 1 and forwarder.number and not any(Path(folder).glob("failed-*")):
                failure = Failure(128 + forwarder.number, "swiftrl: interrupted")
            elif failure.code == 1:
                failure = Failure(1, failure.text + last_activities(Path(folder)))
        except SignalException as stopped:
            code = 128 + (forwarder.number or stopped.sigval)
            failure = (nodes and nodes.failure) or Failure(code, "swiftrl: interrupted")
        except DistError as error:
            raise UserError(
                f"the ranks cannot meet at {settings['master_addr']}:{settings['master_port']}. "
                f"Check MASTER_ADDR, and that MASTER_PORT is free.\n  {first_line(error)}"
            ) from None
        finally:
            if nodes:
                nodes.running = False
    failure = nodes.share(failure) if nodes else failure
    return failure.shown()


class _SignalForwarder:
    """Forwards signals to the ranks. torchrun's own handler would kill them after 30 s, even during a step or save."""

    def __init__(self) -> None:
        self.number = 0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        import psutil
        from torch.distributed.elastic.multiprocessing import SignalException

        earlier, self.number = self.number, number
        if (earlier and number == signal.SIGINT) or not (ranks := psutil.Process().children()):
            raise SignalException("interrupted", sigval=signal.SIGKILL)
        if not earlier:
            acknowledge()
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(number)


def _settings() -> dict[str, str]:
    from accelerate.utils.other import get_free_port

    given = {name: os.environ.get(name.upper()) or "" for name in ("node_rank", "master_addr", "master_port")}
    nodes = environment.count("NNODES")
    ranks_per_node = environment.count("NPROC_PER_NODE")
    if nodes == 1:
        given = {
            "node_rank": "0",
            "master_addr": given["master_addr"] or "127.0.0.1",
            "master_port": given["master_port"] or str(get_free_port()),
        }
    require(given["master_addr"] and given["node_rank"], "NNODES above 1 needs MASTER_ADDR and NODE_RANK too.")
    rank, port = given["node_rank"], given["master_port"] or "29500"
    require(rank.isdecimal() and int(rank) < nodes, f"NODE_RANK={rank} is no node's. Count them from 0 to {nodes - 1}.")
    require(port.isdecimal() and 0 < int(port) < 2**16, f"MASTER_PORT={port} is not a port. Give one, such as 29500.")
    return given | {"master_port": port, "nnodes": str(nodes), "nproc_per_node": str(ranks_per_node)}


class _Nodes:
    """Shares failures between nodes. torchrun ends only its own node's ranks, and the others would hang in NCCL."""

    def __init__(self, host: str, port: int) -> None:
        self.host, self.port = host, port
        self.failure: Failure | None = None  # set when another node has failed
        self.running = True
        self._store: Any = None
        threading.Thread(target=self._watch, daemon=True).start()

    def share(self, failure: Failure) -> Failure:
        """Publish this failure, unless another node has published one. Return the failure that came first."""
        if self._store and not self.failure:
            with suppress(RuntimeError):
                failure = Failure.read(self._store.compare_set(FAILED, "", failure.written()).decode())
                time.sleep(3)  # the store dies with the first node, so give the others time to read it
        return self.failure or failure

    def _watch(self) -> None:
        from torch.distributed import TCPStore

        while not self._store:
            time.sleep(1)
            with suppress(OSError, RuntimeError):
                socket.create_connection((self.host, self.port), timeout=5).close()  # torch would log each miss
                self._store = TCPStore(self.host, self.port, timeout=timedelta(seconds=30))
        try:
            while not self._store.check([FAILED]):
                time.sleep(1)
            failure = Failure.read(self._store.get(FAILED).decode())
        except RuntimeError:
            time.sleep(GRACE)
            failure = Failure(1, f"swiftrl: the first node, {self.host}, is gone.")
        self.failure = failure
        if self.running:
            os.kill(os.getpid(), END_NODE)
