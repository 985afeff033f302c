"""One line of advice from a step's seconds by phase: the largest cost that flags could cut, and those flags."""

from collections.abc import Iterator, Mapping

from swiftrl.options.options import Options
from swiftrl.options.zero import offloads, zero_stage

TITLES = {
    "data": "loading data", "sync": "sending weights to vLLM", "sleep": "vLLM's sleeping and waking",
    "offload": "offloading", "generate": "generation", "tools": "waiting for tools and environments",
    "reward": "scoring", "reference": "the reference pass",
    "train": "training", "optimizer": "the optimizer", "wait": "waiting for other ranks", "other": "other work",
}  # fmt: skip
WORTH_SAYING = 0.03  # of a step
IF_IT_FITS = " if memory allows"


def advice(seconds: Mapping[str, float], options: Options) -> str:
    total = sum(seconds.values()) or 1.0
    savings: dict[tuple[str, ...], float] = {}
    suggestions: dict[tuple[str, ...], list[str]] = {}
    for phases, share, suggestion in sorted(_suggestions(options), key=lambda found: -found[1]):
        savings[phases] = max(savings.get(phases, 0), share * sum(seconds.get(phase, 0) for phase in phases))
        suggestions.setdefault(phases, []).append(suggestion)
    phases = max(savings, key=savings.__getitem__)
    if savings[phases] < WORTH_SAYING * total:
        largest = max(seconds, key=seconds.__getitem__)
        return f"{TITLES[largest]} takes {seconds[largest] / total:.0%} of a step, and no flag would cut much."
    *others, last = [TITLES[phase] for phase in phases if seconds.get(phase, 0) >= 0.005 * total]
    names = " and ".join(filter(None, [", ".join(others), last]))
    spent = sum(seconds.get(phase, 0) for phase in phases)
    return f"{spent / total:.0%} of a step goes to {names}. To cut that: {'; '.join(suggestions[phases])}."


def _suggestions(options: Options) -> Iterator[tuple[tuple[str, ...], float, str]]:
    """Yield phases, a rough guess at the share of them saved, and the flags to use. None changes the global batch."""
    sharded, colocated, gpu = zero_stage(options) == 3, options.engine == "colocate", not options.use_cpu
    offloaded = offloads(options, "optimizer") or offloads(options, "param")
    lighter = f"--deepspeed zero2{IF_IT_FITS}"
    knobs = {"sleep_level": "0", "offload_model": "false", "offload_optimizer": "false"}
    dropped = " ".join(f"--{name} {off}" for name, off in knobs.items() if getattr(options, name))
    passes, handover = ("train", "reference", "optimizer"), ("sleep", "offload", "sync")
    merging = options.has_adapters and not options.vllm_enable_lora
    built_in, split = not options.engine, options.vllm_tensor_parallel_size > 1
    lockstep = sharded and not options.ds3_gather_for_generation
    for applies, phases, share, suggestion in (
        (not options.streaming, ("data",), 0.9, f"--dataloader_num_workers {2 * options.dataloader_num_workers or 2}"),
        (colocated and dropped, handover, 0.8, dropped + IF_IT_FITS),
        (options.engine and sharded, handover, 0.5, lighter),
        (options.engine and merging and gpu, handover, 0.6, "--vllm_enable_lora true"),
        (built_in and gpu, ("generate",), 0.6, "--use_vllm true"),
        (built_in and lockstep, ("generate",), 0.8, "--ds3_gather_for_generation true" + IF_IT_FITS),
        (built_in and not options.sampler_merge_weights, ("generate",), 0.3, "--sampler_merge_weights true"),
        (options.engine == "server" and not options.async_generate, ("generate",), 0.7, "--async_generate true"),
        (options.async_generate, ("generate",), 0.5, "more GPUs for `swiftrl rollout`"),
        (colocated and gpu and options.vllm_enforce_eager, ("generate",), 0.4, "--vllm_enforce_eager false"),
        (colocated and split, ("generate",), 0.2, "--vllm_tensor_parallel_size 1" + IF_IT_FITS),
        (colocated and not options.vllm_enable_prefix_caching, ("generate",), 0.2, "--vllm_enable_prefix_caching true"),
        (options.has_agent, ("tools",), 0.5, "faster tools, or a lower --tool_timeout if a few calls take long"),
        (True, ("reward",), 0.5, "make a reward that waits on a service `async`, and call it for all rows at once"),
        (sharded or offloaded, passes, 0.5 if offloaded else 0.3, lighter),
        (options.gradient_checkpointing, passes, 0.25, "--gradient_checkpointing false" + IF_IT_FITS),
        (not options.padding_free, passes, 0.4, "--padding_free true"),
        (options.padding_free and not options.share_prefix, passes, 0.3, "--share_prefix true"),
        (options.world_size > 1, ("wait",), 0.3, "fewer micro-batches, with a higher --max_tokens_per_micro_batch"),
    ):  # fmt: skip
        if applies:
            yield phases, share, suggestion
