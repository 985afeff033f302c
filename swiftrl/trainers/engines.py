"""The engine that a trainer's flags ask for."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from swiftrl.console import notice
from swiftrl.model.load import causal_lm
from swiftrl.rollout.engine import Engine
from swiftrl.rollout.offload import model_tensors, offloaded, optimizer_tensors
from swiftrl.rollout.sampler import Sampler
from swiftrl.rollout.sharded import GatheredSampler, LockstepSampler
from swiftrl.rollout.vllm.colocated import Colocated
from swiftrl.rollout.vllm.remote import Remote, Servers
from swiftrl.rollout.vllm.weight_version import WeightVersion
from swiftrl.rollout.weights import Weights


def build_engine(trainer: Any, servers: Servers) -> Engine:
    options = trainer.options
    if not options.engine:
        return _built_in(trainer)
    weights = Weights(causal_lm(trainer.model), options.move_model_batches, options.vllm_enable_lora)
    if options.vllm_enable_lora and not weights.adapter_rank:
        notice("--vllm_enable_lora: no effect, since vLLM can apply none of these adapters itself. They are merged.")
    weight_version = WeightVersion(lambda: trainer.state.global_step)
    if options.engine == "server":
        return Remote(options, servers, weights, weight_version, Path(trainer.args.output_dir), trainer.clock)
    return Colocated(options, trainer.source, weights, weight_version, partial(_lend, trainer), trainer.clock)


def _built_in(trainer: Any) -> Engine:
    options, zero = trainer.options, trainer.zero
    sampler = Sampler(
        causal_lm(trainer.model), trainer.source.tokenizer, trainer.packing, options.sampler_merge_weights
    )
    engine: Engine = sampler
    weights = nullcontext()
    if zero and zero.shards_weights and options.ds3_gather_for_generation:
        engine, weights = GatheredSampler(sampler, zero.whole), zero.whole()
    elif zero and zero.shards_weights:
        engine = LockstepSampler(sampler, zero.engine)
    with weights, trainer.accelerator.autocast():
        if reason := sampler.self_check(trainer.vision.image if trainer.vision else None):
            notice(f"the sampler cannot share this model's prompts: {reason}. Falling back to the model's own cache.")
    return engine


def _lend(trainer: Any, what: str) -> AbstractContextManager[None]:
    if not getattr(trainer.options, f"offload_{what}") or trainer.options.use_cpu:
        return nullcontext()
    models = trainer.scored_models
    tensors = model_tensors(models) if what == "model" else optimizer_tensors(trainer.optimizer, models)
    return offloaded(tensors, trainer.args.device, trainer.clock, trainer.options.gc_collect_after_offload)
