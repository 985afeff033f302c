"""vLLM in servers of its own. The first rank sends the weights, and each rank its own prompts."""

import json
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from transformers import PretrainedConfig

from swiftrl.console import is_first_rank, notice
from swiftrl.distributed import collectives
from swiftrl.options.engines import server_urls
from swiftrl.options.options import Options
from swiftrl.rollout.engine import Completion, Engine, Output, OutputCallback, Request, Sampling, Session
from swiftrl.rollout.vllm import jobs
from swiftrl.rollout.vllm.client import Client, identity, in_background
from swiftrl.rollout.vllm.transport import OverNccl, ThroughFolder
from swiftrl.rollout.vllm.weight_version import WeightVersion
from swiftrl.rollout.weights import Weights
from swiftrl.runs.clock import PhaseClock

Servers = dict[Client, dict[str, Any]]  # each server, with its `info`
POLL_SECONDS = 0.005  # a step waits no longer, so that the caller can add requests


def connect(options: Options) -> Servers:
    """Connect to the servers before any weights load."""
    clients = [Client(url, options.vllm_server_timeout) for url in server_urls(options)]
    return {client: client.connect() for client in clients}


def check_servers(servers: Servers, config: PretrainedConfig, tied: bool | None = None, adapter_rank: int = 0) -> None:
    for server, info in servers.items():
        for name, value in identity(config).items():
            if info["model"].get(name) != value:
                raise server.problem(
                    f"its model's {name} is {info['model'].get(name)}, and the policy's is {value}. "
                    "Give `swiftrl rollout` the same --model and --rope_scaling"
                )
        if tied not in (None, info["tied"]):
            suggestion = json.dumps({"load_format": "dummy", "hf_overrides": {"tie_word_embeddings": tied}})
            raise server.problem(
                f"its LM head is {'not tied' if tied else 'tied'} to the embeddings, unlike the policy's. "
                f"Start it with --vllm_engine_kwargs '{suggestion}'"
            )
        if adapter_rank > info["max_lora_rank"]:
            raise server.problem(
                f"it takes no adapter of rank {adapter_rank}. "
                f"Start it with `--vllm_enable_lora true --vllm_max_lora_rank {adapter_rank}`"
            )


class Remote(Engine):
    def __init__(
        self,
        options: Options,
        servers: Servers,
        weights: Weights,
        weight_version: WeightVersion,
        folder: Path,
        clock: PhaseClock,
    ) -> None:
        check_servers(servers, weights.model.config, weights.tied, weights.adapter_rank)
        self.options, self.servers, self.folder = options, servers, folder
        self.weights, self.weight_version, self.clock = weights, weight_version, clock
        self.trainer = broadcast_object_list([uuid.uuid4().hex])[0]
        self._transport: OverNccl | ThroughFolder | None = None
        self._pending: list[Future[list[Completion]]] = []

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[Session]:
        self._update_weights(sampling.temperature)
        yield RemoteSession(self, sampling)

    def generate(self, requests: Sequence[Request], sampling: Sampling, *callbacks: OutputCallback) -> list[Completion]:
        if callbacks:
            return super().generate(requests, sampling, *callbacks)
        return self.submit(requests, sampling).result()  # nobody needs a request early, so each server gets one call

    def submit(self, requests: Sequence[Request], sampling: Sampling, offset: int = 0) -> Future[list[Completion]]:
        """Start sampling from the policy as it is now. Outside a session, all ranks must call it together."""
        self._update_weights(sampling.temperature)
        work = [jobs.VllmJob.of(request, self.weights.model) for request in requests]
        self._pending.append(in_background(self._sample, work, sampling, offset))
        return self._pending[-1]

    def _update_weights(self, temperature: float) -> None:
        if self.weight_version.current:
            return
        wait(self._pending)  # a completion is sampled by one policy from start to end
        with self.clock.phase("wait"):
            collectives.barrier()
        with self.clock.phase("sync"):
            self._sync(temperature)
            collectives.barrier()
        self._pending = []

    def _sync(self, temperature: float) -> None:
        whole = self.weight_version.needs_full_sync
        servers = list(self.servers) if is_first_rank() else []  # the other ranks only help to gather the weights
        for server in servers:
            self._tell(server, "begin", {"whole": whole})
        for bucket in self.weights.buckets(whole, wanted=is_first_rank()):
            self._transport = self._transport or self._open_transport()
            self._transport.send(bucket)
        facts = {"whole": whole, "temperature": temperature, "adapter": bool(self.weights.adapter_rank)}
        missing = [name for server in servers for name in self._tell(server, "finish", facts)]
        self.weight_version.received(missing)

    def _open_transport(self) -> OverNccl | ThroughFolder:
        on_gpus = not self.options.use_cpu and all(info["device"] == "cuda" for info in self.servers.values())
        if on_gpus and find_spec("vllm"):
            workers = [info["workers"] for info in self.servers.values()]
            return OverNccl(list(self.servers), self._tell, workers, self.options.vllm_server_group_port)
        if on_gpus or self.options.vllm_server_group_port:
            notice("weights go through the run folder, since NCCL needs GPUs and the package vllm on both sides.")
        return ThroughFolder(list(self.servers), self._tell, self.folder)

    def _tell(self, server: Client, route: str, body: object) -> Any:
        return server.call(route, {"trainer": self.trainer, "version": self.weight_version.policy_version()}, body)

    def _sample(self, work: list[jobs.VllmJob], sampling: Sampling, offset: int) -> list[Completion]:
        """Deal the groups to the servers round-robin. Each rank starts `offset` after where the previous rank ended."""
        servers = list(self.servers)
        asked = {"trainer": self.trainer, "version": self.weight_version.version}
        first = PartialState().process_index * len(work) + offset
        homes = [servers[(first + i) % len(servers)] for i in range(len(work))]
        shares = {home: [job for job, its in zip(work, homes, strict=True) if its is home] for home in homes}
        calls = {
            s: in_background(s.call, "generate", asked, jobs.to_bytes(share, sampling)) for s, share in shares.items()
        }
        answers = {server: iter(call.result()) for server, call in calls.items()}
        return [Completion(**fields) for home in homes for fields in next(answers[home])]


class RemoteSession(Session):
    """A server answers a call only when all of it has finished, so each request is a call of its own. None streams."""

    def __init__(self, remote: Remote, sampling: Sampling) -> None:
        super().__init__()
        self.remote, self.sampling = remote, sampling
        self.running: dict[Future[list[Completion]], int] = {}  # each call's request id

    def step(self) -> list[Output]:
        for request_id, request in self.take_waiting().items():
            # All turns of an episode go to one server, which has the earlier ones in its prefix cache.
            offset = request_id if request.episode is None else request.episode
            self.running[self.remote.submit([request], self.sampling, offset)] = request_id
        done, _ = wait(self.running, POLL_SECONDS, FIRST_COMPLETED)
        return [Output(self.running.pop(call), call.result(), finished=True) for call in done]

    def has_unfinished(self) -> bool:
        return bool(self.waiting or self.running)
