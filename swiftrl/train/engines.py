"""Starting the engine that a run's flags ask for: the built-in sampler, colocated vLLM, or a rollout server."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

from swiftrl.console import notice
from swiftrl.distributed.split_layers import SplitLayersBackend
from swiftrl.distributed.zero import ZeroBackend
from swiftrl.model.load import causal_lm
from swiftrl.rollout.engine import Engine, Sampling
from swiftrl.rollout.generation import Generation
from swiftrl.rollout.offload import model_tensors, offloaded, optimizer_tensors
from swiftrl.rollout.sampler import Sampler
from swiftrl.rollout.sharded import GatheredSampler, LockstepSampler
from swiftrl.rollout.vllm.colocated import Colocated
from swiftrl.rollout.vllm.remote import Remote
from swiftrl.rollout.vllm.weight_version import WeightVersion
from swiftrl.rollout.weights import Weights
from swiftrl.train.method import Resources
from swiftrl.train.runner import ModelRunner


def start_generation(runner: ModelRunner, resources: Resources, sampling: Sampling) -> Generation:
    engine = build_engine(runner, resources)
    return Generation(runner.context, runner.source, runner.models.policy, engine, sampling, resources.episode_loop)


def stop_generation(generation: Generation) -> None:
    generation.engine.close()


def build_engine(runner: ModelRunner, resources: Resources) -> Engine:
    options, context = runner.options, runner.context
    if not options.engine:
        return _built_in(runner)
    with runner.backend.plain_layers():
        weights = Weights(causal_lm(runner.models.policy), options.move_model_batches, options.vllm_enable_lora)
    if options.vllm_enable_lora and not weights.adapter_rank:
        notice("--vllm_enable_lora: no effect, since vLLM can apply none of these adapters itself. They are merged.")
    version = WeightVersion(lambda: context.global_step)
    if options.engine == "server":
        return Remote(options, resources.servers, weights, version, resources.folder, context.clock)
    return Colocated(options, runner.source, weights, version, partial(_offload, runner), context.clock)


def _built_in(runner: ModelRunner) -> Engine:
    options, backend = runner.options, runner.backend
    model, tokenizer = causal_lm(runner.models.policy), runner.source.tokenizer
    # The memory plan has room for a merged copy only in a method that samples.
    merge = options.sampler_merge_weights and (options.has_sampler or options.use_cpu)
    sampler = Sampler(model, tokenizer, runner.mode, merge, runner.sampler_max_num_seqs, options.sampler_cuda_graphs)
    engine: Engine = sampler
    full_weights: AbstractContextManager[None] = nullcontext()
    if backend.shards_weights:
        if options.ds3_gather_for_generation or isinstance(backend, SplitLayersBackend):
            engine = GatheredSampler(sampler, backend.gather_full_params)
            full_weights = backend.gather_full_params()
        else:
            engine = LockstepSampler(sampler, backend.engine if isinstance(backend, ZeroBackend) else model)
    with full_weights, runner.context.autocast():
        if reason := sampler.self_check(runner.vision.image if runner.vision else None):
            notice(f"the sampler cannot share this model's prompts: {reason}. Falling back to the model's own cache.")
    return engine


def _offload(runner: ModelRunner, what: str) -> AbstractContextManager[None]:
    """Keep the `model` or the `optimizer` on the CPU while vLLM needs the GPU, if its --offload_* flag is on."""
    options, models = runner.options, runner.models.all
    if not getattr(options, f"offload_{what}") or options.use_cpu:
        return nullcontext()
    tensors = model_tensors(models) if what == "model" else optimizer_tensors(runner.optimizer(), models)
    return offloaded(tensors, runner.context.device, runner.context.clock, options.gc_collect_after_offload)
