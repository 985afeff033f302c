"""Words that are not our flags: ms-swift's that we lack, and misspellings. None passes in silence."""

from collections.abc import Collection
from fnmatch import fnmatch

from swiftrl.console import notice
from swiftrl.errors import UserError, did_you_mean
from swiftrl.options.flag import flags_of
from swiftrl.options.options import METHOD_TOPICS

NOT_APPLIED = {
    "template": "the tokenizer's own chat template is used; --chat_template gives another",
    "model_type": "the model's config.json says what it is",
    "dataset_num_proc": "rows are tokenised in one process",
    "load_from_cache_file": "rows are tokenised afresh in each run",
}

# What to do instead, and the patterns of the flags that it answers.
UNSUPPORTED = {
    "Leave it out: GRPO samples with the built-in sampler.": (
        "use_vllm vllm_* sleep_level offload_* move_model_batches async_generate tensor_parallel_size "
        "num_infer_workers gc_collect_after_offload"
    ),
    "Leave it out: under torchrun each GPU holds a whole model.": "deepspeed fsdp* ds3_* sequence_parallel_size",
    "Leave it out: only text is trained on.": "freeze_vit freeze_aligner freeze_llm vit_* aligner_lr max_pixels",
    "Leave it out: packed rows get variable-length attention or SDPA by themselves.": "attn_impl",
    "Leave it out: padding is not computed in any case.": "packing packing_length",
    "Leave it out: the output head already works in chunks.": "use_liger_kernel",
    "Use plain LoRA, or --tuner_type full.": "quant_* bnb_* use_dora use_rslora modules_to_save target_regex",
    "Leave it out: the reference is the policy as it starts.": "ref_model ref_adapters sync_ref_model",
    "Wrap the model in a reward plugin, and use --reward_funcs.": "reward_model* reward_adapters",
    "Write the rows as `messages` JSONL.": "columns streaming custom_dataset_info cached_*",
    "Leave it out: the loss is plain DPO or GRPO.": (
        "rpo_alpha label_smoothing ld_alpha loss_weights importance_sampling_level dynamic_sample overlong_filter "
        "top_entropy_quantile advantage_estimator scale_rewards kl_in_reward delta"
    ),
    "Leave it out: models come from Hugging Face or a folder.": "use_hf",
}


def handle(words: list[str], command: str, known: Collection[str]) -> None:
    """Give a notice for flags that cannot change the result, and stop on everything else."""
    problems = []
    for previous, word in zip(["", *words], words, strict=False):
        name = word.removeprefix("--").partition("=")[0]
        if not word.startswith("--"):
            if not previous:
                problems.append(f"{word!r} follows no flag that takes it. Quote a value that holds spaces.")
        elif name in NOT_APPLIED:
            notice(f"--{name} is not applied: {NOT_APPLIED[name]}.")
        else:
            problems.append(_complaint(name, command, known))
    if problems:
        raise UserError("\n".join(problems))


def _complaint(name: str, command: str, known: Collection[str]) -> str:
    for cure, patterns in UNSUPPORTED.items():
        if any(fnmatch(name, pattern) for pattern in patterns.split()):
            return f"--{name} is not supported. {cure}"
    if any(flag.name == name for topic in METHOD_TOPICS["grpo"] for flag in flags_of(topic)):
        return f"--{name} is a flag of `swiftrl rlhf`, not of `swiftrl {command}`."
    nearest = did_you_mean(name, known).replace("mean ", "mean --")
    return f"there is no flag --{name}.{nearest or f' See `swiftrl {command} --help`.'}"
