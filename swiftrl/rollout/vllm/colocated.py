"""vLLM inside each rank, sharing its GPU with the trainer."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count, islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from swiftrl.distributed import collectives
from swiftrl.errors import UserError, first_line
from swiftrl.model.families import vllm_overrides
from swiftrl.model.source import ModelSource
from swiftrl.options.options import Options
from swiftrl.rollout.engine import Engine, Output, Request, Sampling, Session
from swiftrl.rollout.vllm import jobs
from swiftrl.rollout.vllm.isolation import EngineStream, keeping_trainer_settings
from swiftrl.rollout.vllm.model_folder import model_folder
from swiftrl.rollout.vllm.settings import BATCHED_TOKENS, engine_arguments, prepare_environment
from swiftrl.rollout.vllm.weight_version import WeightVersion
from swiftrl.rollout.weights import Weights
from swiftrl.runs.clock import PhaseClock

Offloader = Callable[[str], AbstractContextManager[None]]  # offloads the "optimizer" or the "model" while it is open
Value = TypeVar("Value")


class Colocated(Engine):
    def __init__(
        self,
        options: Options,
        source: ModelSource,
        weights: Weights,
        weight_version: WeightVersion,
        offload: Offloader,
        clock: PhaseClock,
    ) -> None:
        self.weights, self.weight_version, self.offload, self.clock = weights, weight_version, offload, clock
        self.sleep_level = options.sleep_level
        self.width = options.vllm_tensor_parallel_size if options.runs_on_ranks else 1
        # These ranks exchange their new requests at every step. Over NCCL, each exchange would wait for the GPU.
        self.group = dist.new_subgroups(self.width, backend="gloo")[0] if self.width > 1 else None
        self.device = "cpu" if options.use_cpu else "cuda"
        self.engine_stream = EngineStream(on_gpu=not options.use_cpu)
        folder = model_folder(source, weights)
        with offload("optimizer"), offload("model"), self.engine_stream():
            self.llm = _start(options, str(folder), weights)
            self._sleep(2)  # discard the dummy weights

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[Session]:
        # vLLM was profiled and compiled without the trainer's autocast.
        with torch.autocast(self.device, enabled=False), self.offload("optimizer"), self.engine_stream():
            self._wake("weights")
            if not self.weight_version.current:
                with self.clock.phase("sync"):
                    self._sync()
            with self.offload("model"):
                self._wake("kv_cache")
                self.llm.collective_rpc("swiftrl_set_temperature", args=(sampling.temperature,))
                session = ColocatedSession(self, sampling)
                yield session
                self.llm.llm_engine.abort_request(list(session.running))  # the caller may have left early
                self._sleep(self.sleep_level)

    def close(self) -> None:
        """Shut vLLM down. That destroys the process group too, and fails at exit if the group is already gone."""
        collectives.barrier()
        self.llm.llm_engine.engine_core.shutdown()

    def _sync(self) -> None:
        whole = self.weight_version.needs_full_sync
        self.llm.collective_rpc("swiftrl_begin")
        for bucket in self.weights.buckets(whole):
            try:
                self.llm.collective_rpc("swiftrl_load", args=(bucket,))
            except (ValueError, KeyError) as error:
                raise UserError(
                    f"vLLM's version of this model refuses its weights. Do without vLLM.\n  {first_line(error)}"
                ) from None
        missing, *_ = self.llm.collective_rpc("swiftrl_finish", args=(whole,))
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept prompts that the earlier weights had computed")
        self.llm.reset_mm_cache()
        self.llm.llm_engine.reset_encoder_cache()
        self.weight_version.received(missing)

    def _sleep(self, level: int) -> None:
        if self.sleep_level:
            with self.clock.phase("sleep"):
                self.llm.sleep(level)
            if level == 2:
                self.weight_version.discard()

    def _wake(self, what: str) -> None:
        if self.sleep_level:
            with self.clock.phase("sleep"):
                torch.cuda.empty_cache()  # vLLM's allocator cannot use what torch's has cached
                self.llm.wake_up([what])


class ColocatedSession(Session):
    """The ranks of a tensor-parallel engine all add the same work and step together. Each reports its own requests."""

    def __init__(self, colocated: Colocated, sampling: Sampling) -> None:
        super().__init__()
        self.llm, self.weights, self.group = colocated.llm, colocated.weights, colocated.group
        self.sampling = sampling
        # For each of vLLM's requests, the request id of each of its completions. None marks another rank's.
        self.running: dict[str, list[int | None]] = {}
        self._names = map(str, count())

    def step(self) -> list[Output]:
        self._start_requests(self.take_waiting())
        outputs = []
        for output in self.llm.llm_engine.step():
            owners = self.running.pop(output.request_id) if output.finished else self.running[output.request_id]
            completions = jobs.completions(output)
            for request_id in sorted({owner for owner in owners if owner is not None}):
                own = [each for each, owner in zip(completions, owners, strict=True) if owner == request_id]
                outputs.append(Output(request_id, own, output.finished))
        return outputs

    def has_unfinished(self) -> bool:
        return bool(self.running) or self.on_any_rank(bool(self.waiting))

    def on_any_rank(self, true_here: bool) -> bool:
        return any(self._gather(true_here))

    def _start_requests(self, requests: dict[int, Request]) -> None:
        own = [(request_id, jobs.VllmJob.of(request, self.weights.model)) for request_id, request in requests.items()]
        shares = self._gather(own)
        rank = dist.get_rank(self.group) if self.group else 0
        all_owners = (
            request_id if source == rank else None
            for source, share in enumerate(shares)
            for request_id, job in share
            for _ in range(job.count)
        )
        for job in jobs.joined([job for share in shares for _, job in share]):
            name, owners = next(self._names), list(islice(all_owners, job.count))
            streams = job.count == 1 and owners[0] is not None and requests[owners[0]].stream
            prompt, settings = jobs.engine_input(job, self.llm.renderer), jobs.parameters(job, self.sampling, streams)
            adapter = jobs.adapter_request() if self.weights.adapter_rank else None
            self.llm.llm_engine.add_request(name, prompt, settings, lora_request=adapter)
            self.running[name] = owners

    def _gather(self, value: Value) -> list[Value]:
        """The value from each rank of this engine."""
        if not self.group:
            return [value]
        values = [value] * self.group.size()
        dist.all_gather_object(values, value, group=self.group)
        return values


def _start(options: Options, folder: str, weights: Weights) -> Any:
    prepare_environment(options)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    rows = max(options.generation_batch_size // options.world_size, options.per_device_eval_batch_size)
    own_workers = "mp" if options.vllm_tensor_parallel_size > 1 else "uni"  # `infer` may have no ranks to run it in
    defaults: dict[str, Any] = {
        "model": folder,
        "load_format": "dummy",
        "dtype": "bfloat16" if options.bf16 else "float16" if options.fp16 else options.torch_dtype,
        "distributed_executor_backend": "external_launcher" if options.runs_on_ranks else own_workers,
        "max_num_seqs": rows * options.vllm_tensor_parallel_size,
        "enable_sleep_mode": bool(options.sleep_level) and not options.use_cpu,
        "seed": options.seed,
        "override_generation_config": vllm_overrides(weights.model.config),
    }
    if options.trains:
        # The memory plan assumes these. vLLM would otherwise reserve room for the largest possible video.
        defaults["max_num_batched_tokens"] = max(BATCHED_TOKENS, options.vllm_max_num_seqs or defaults["max_num_seqs"])
        defaults["skip_mm_profiling"] = True
    if not options.use_cpu:
        free, total = torch.cuda.mem_get_info()  # another program may hold some
        defaults["gpu_memory_utilization"] = min(options.planned_share, 0.95 * free / total)
    try:
        with keeping_trainer_settings():
            return LLM(**engine_arguments(options, defaults, weights.adapter_rank))
    except (ValueError, TypeError, NotImplementedError, AssertionError) as error:
        details = " ".join(str(error).split())[:600] or first_line(error)
        raise UserError(
            "vLLM did not start. Fix what it names, with the --vllm_* flags, or do without vLLM. "
            f"LOG_LEVEL=DEBUG shows its log.\n  {details}"
        ) from None
