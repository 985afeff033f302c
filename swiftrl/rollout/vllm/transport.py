"""Two ways for a bucket of weights to reach the servers. `tell(server, route, body)` calls one of their routes."""

import socket
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from safetensors.torch import save_file
from torch import Tensor

from swiftrl.rollout.vllm.client import Client, in_background
from swiftrl.rollout.vllm.isolation import EngineStream

Tell = Callable[[Client, str, dict[str, Any]], Any]


class ThroughFolder:
    def __init__(self, servers: Sequence[Client], tell: Tell, folder: Path) -> None:
        self.servers, self.tell, self.folder = servers, tell, folder

    def send(self, bucket: dict[str, Tensor]) -> None:
        # Each file has a new name, since a network disk may serve an old one from its cache.
        with tempfile.NamedTemporaryFile(dir=self.folder, prefix=".weights-") as file:
            save_file({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in bucket.items()}, file.name)
            Path(file.name).chmod(self.folder.stat().st_mode & 0o666)
            for told in [in_background(self.tell, server, "read", {"path": file.name}) for server in self.servers]:
                told.result()


class OverNccl:
    """Broadcasts weights in one NCCL group per server: the trainer's first rank, then that server's workers."""

    def __init__(self, servers: Sequence[Client], tell: Tell, workers: Sequence[int], ports: Sequence[int]) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        self.tell, self.groups = tell, {}
        engine_stream = EngineStream(on_gpu=True)
        for server, count, port in zip(servers, workers, ports or [0] * len(servers), strict=True):
            address, port = _own_address(server.url, port)
            joined = in_background(tell, server, "join", {"address": address, "port": port, "size": count + 1})
            with engine_stream():
                rendezvous = {"master_address": address, "master_port": port, "world_size": count + 1}
                self.groups[server] = trainer_init(rendezvous)
            joined.result()

    def send(self, bucket: dict[str, Tensor]) -> None:
        listed = [(name, str(t.dtype).removeprefix("torch."), list(t.shape)) for name, t in bucket.items()]
        for server, group in self.groups.items():
            told = in_background(self.tell, server, "receive", {"listed": listed})
            tensors = [tensor.cuda().contiguous() for tensor in bucket.values()]
            for tensor in tensors:
                group.broadcast(tensor, src=0, stream=torch.cuda.current_stream())
            told.result()  # before synchronising, which would hang if the server had died
            torch.cuda.current_stream().synchronize()


def _own_address(url: str, port: int) -> tuple[str, int]:
    """This machine's address as the server sees it, and `port` or else a free one."""
    parts = urlsplit(url)
    with socket.create_connection((parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))) as route:
        address, family = route.getsockname()[0], route.family
    with socket.socket(family) as probe:
        probe.bind((address, 0))
        return address, port or probe.getsockname()[1]
