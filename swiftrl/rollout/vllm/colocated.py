"""vLLM inside each rank, sharing its GPU with the trainer."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from swiftrl.errors import UserError, first_line
from swiftrl.model.source import ModelSource
from swiftrl.options.options import Options
from swiftrl.rollout.engine import Completion, Request, Sampling
from swiftrl.rollout.vllm import jobs
from swiftrl.rollout.vllm.isolation import EngineStream, keeping_trainer_settings
from swiftrl.rollout.vllm.model_folder import model_folder
from swiftrl.rollout.vllm.settings import BATCHED_TOKENS, engine_arguments, prepare_environment
from swiftrl.rollout.vllm.weight_version import WeightVersion
from swiftrl.rollout.weights import Weights
from swiftrl.runs.clock import PhaseClock

Offloader = Callable[[str], AbstractContextManager[None]]  # offloads the "optimizer" or the "model" while it is open


class Colocated:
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
        self.width = options.vllm_tensor_parallel_size if options.trains else 1
        self.group = dist.new_subgroups(self.width)[0] if self.width > 1 else None
        self.device = "cpu" if options.use_cpu else "cuda"
        self.engine_stream = EngineStream(on_gpu=not options.use_cpu)
        folder = model_folder(source, weights)
        with offload("optimizer"), offload("model"), self.engine_stream():
            self.llm = _start(options, str(folder), weights)
            self._sleep(2)  # discard the dummy weights

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        # vLLM was profiled and compiled without the trainer's autocast.
        with torch.autocast(self.device, enabled=False), self.offload("optimizer"), self.engine_stream():
            self._wake("weights")
            if not self.weight_version.current:
                with self.clock.phase("sync"):
                    self._sync()
            with self.offload("model"):
                self._wake("kv_cache")
                completions = self._sample(requests, sampling)
                self._sleep(self.sleep_level)
        return completions

    def close(self) -> None:
        """Shut vLLM down. That destroys the process group too, and fails at exit if the group is already gone."""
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

    def _sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Sample this rank's requests. The ranks of a tensor-parallel engine must all submit the same work."""
        shares = [[jobs.VllmJob.of(request, self.weights.model) for request in requests]] * self.width
        if self.group:
            dist.all_gather_object(shares, shares[0], group=self.group)
        self.llm.collective_rpc("swiftrl_set_temperature", args=(sampling.temperature,))
        engine = self.llm.llm_engine
        adapter = jobs.adapter_request() if self.weights.adapter_rank else None
        work = jobs.joined([job for share in shares for job in share])
        own = dict(enumerate(requests)) if not self.group and len(work) == len(requests) else {}
        for index, job in enumerate(work):
            settings = jobs.parameters(job, sampling, streams=index in own and bool(own[index].growing))
            engine.add_request(str(index), jobs.engine_input(job, self.llm.renderer), settings, lora_request=adapter)
        outputs: dict[str, Any] = {}
        while engine.has_unfinished_requests():
            for output in engine.step():
                outputs[output.request_id] = output
                request = own.get(int(output.request_id))
                if request and request.growing:
                    request.growing(list(output.outputs[0].token_ids))
                if request and request.finished and output.finished:
                    request.finished(jobs.completions(output))
        completions = [each for index in range(len(work)) for each in jobs.completions(outputs[str(index)])]
        first = sum(job.count for share in shares[: dist.get_rank(self.group) if self.group else 0] for job in share)
        return completions[first : first + sum(request.count for request in requests)]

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


def _start(options: Options, folder: str, weights: Weights) -> Any:
    prepare_environment(options)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    rows = max(options.generation_batch_size // options.world_size, options.per_device_eval_batch_size)
    own_workers = "mp" if options.vllm_tensor_parallel_size > 1 else "uni"  # `infer` has no ranks to run it in
    defaults: dict[str, Any] = {
        "model": folder,
        "load_format": "dummy",
        "dtype": "bfloat16" if options.bf16 else "float16" if options.fp16 else options.torch_dtype,
        "distributed_executor_backend": "external_launcher" if options.trains else own_workers,
        "max_num_seqs": rows * options.vllm_tensor_parallel_size,
        "enable_sleep_mode": bool(options.sleep_level) and not options.use_cpu,
        "seed": options.seed,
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
