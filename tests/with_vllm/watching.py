"""Training with real vLLM, and noting what the engine was sent."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch

from swiftrl.distributed import shards
from swiftrl.train import engines
from tests.agents.playing import PLUGIN as EPISODE_PLUGIN
from tests.running import PLUGIN, argv, build

# Four rollouts, the last three each after a large step.
ROOMS = f"--external_plugins {PLUGIN} {EPISODE_PLUGIN} --gym_env rooms --max_turns 3"
STEPS = "--max_steps 4 --learning_rate 0.3 --use_vllm true --per_device_train_batch_size 4 --temperature 0.8"


@dataclass
class Watched:
    folder: Path = None
    logs: list = field(default_factory=list)
    syncs: list = field(default_factory=list)  # the names that each sent
    gathered: list = field(default_factory=list)  # the names of the weights that were whole as each bucket went
    peak_gathered: int = 0  # bytes
    calls: list = field(default_factory=list)  # to the engine, in order
    requests: Counter = field(default_factory=Counter)  # by their number of completions
    under_autocast: bool = False
    engine_folder: str = ""
    batched_tokens: int = 0
    matmul_precision: str = ""  # as training ended

    def logged(self, name):
        return [row[name] for row in self.logs if name in row]


def words(model, data, flags=""):
    return argv("grpo", model, data, f"{STEPS} {flags}")


def watched(words):
    seen, build_engine = Watched(), engines.build_engine

    def build_and_watch(trainer, *others):
        engine = build_engine(trainer, *others)
        _watch_weights(engine.weights, seen)
        if hasattr(engine, "llm"):
            _watch_engine(engine.llm, seen)
        return engine

    with mock.patch("swiftrl.train.engines.build_engine", build_and_watch):
        trainer = build(words)
        trainer.train(resume_from_checkpoint=trainer.options.resume_from_checkpoint)
    seen.folder, seen.logs = Path(trainer.args.output_dir), trainer.state.log_history
    trainer.accelerator.wait_for_everyone()
    seen.matmul_precision = torch.backends.cuda.matmul.fp32_precision
    if hasattr(trainer.method.generation.engine, "llm"):
        from vllm.distributed import destroy_model_parallel

        trainer.method.generation.engine.llm.llm_engine.engine_core.engine_core.scheduler.shutdown()
        destroy_model_parallel()
    return seen


def _watch_weights(weights, seen):
    buckets = weights.buckets

    def watch(*args, **kwargs):
        seen.syncs.append([])
        seen.calls.append("sync")
        for bucket in buckets(*args, **kwargs):
            whole = {
                n: p.data.nbytes for n, p in weights.model.named_parameters() if shards.under_zero3(p) and p.numel()
            }
            seen.gathered.append(set(whole))
            seen.peak_gathered = max(seen.peak_gathered, sum(whole.values()))
            seen.syncs[-1] += bucket
            yield bucket

    weights.buckets = watch


def _watch_engine(llm, seen):
    config = llm.llm_engine.vllm_config
    seen.engine_folder, seen.batched_tokens = config.model_config.model, config.scheduler_config.max_num_batched_tokens
    sleep, wake_up, add_request = llm.sleep, llm.wake_up, llm.llm_engine.add_request

    def discarding_sleep(level):
        """The CPU's worker keeps what a GPU's would discard."""
        seen.calls.append(f"sleep {level}")
        sleep(level)
        if level == 2 and not torch.cuda.is_available():
            llm.apply_model(_discard)

    def add(name, prompt, parameters, **others):
        seen.under_autocast |= torch.is_autocast_enabled("cuda" if torch.cuda.is_available() else "cpu")
        seen.requests[parameters.n] += 1
        return add_request(name, prompt, parameters, **others)

    llm.sleep, llm.llm_engine.add_request = discarding_sleep, add
    llm.wake_up = lambda tags: (seen.calls.append(f"wake {tags[0]}"), wake_up(tags))


def _discard(model):
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    for module in model.modules():  # under tensor parallelism, LoRA's LM head orders the logits by this
        if (order := getattr(module, "sharded_to_full_mapping_gpu", None)) is not None:
            order.zero_()


def assert_engine_follows(seen, name="", first_step=0, tolerance=1e-4):
    """`kl` measures the policy against step 0's on the same tokens, so the engine has left that too."""
    gaps, kls = (seen.logged(metric)[first_step:] for metric in ("sampler/log_prob_gap", "kl"))
    assert len(gaps) == 4 - first_step, name
    assert max(gaps) < tolerance, (name, gaps)
    assert min(kls[-3:]) > 1e-3, (name, kls)
