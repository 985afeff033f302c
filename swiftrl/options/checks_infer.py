"""Checks across the flags of infer, export and deploy."""

import re
from functools import partial

from swiftrl.errors import UserError, require
from swiftrl.options.groups.rlhf import PoolFlags
from swiftrl.options.methods import check_reward_flags
from swiftrl.options.no_effect import notice_model_flags, notice_no_effect
from swiftrl.options.options import SERVING, Options, flags_in

NEED_DATASET = {"metric", "num_generations", "pass_threshold", "reward_funcs", "reward_model"}


def check_use(options: Options) -> None:
    notice_model_flags(options, template_owner="checkpoint")
    vllm_flags = " ".join([*flags_in(SERVING), "vllm_data_parallel_size"])
    notice_no_effect(options, not options.use_vllm, vllm_flags, "without --infer_backend vllm")
    if options.command == "infer":
        _check_infer(options)
    if options.command == "export":
        _check_export(options)


def _check_infer(options: Options) -> None:
    no_effect = partial(notice_no_effect, options)
    require(
        options.has_validation or not options.load_data_args or options.print_config,
        "--load_data_args true finds no rows that this checkpoint's run held out. Give --val_dataset.",
    )
    require(
        options.has_validation or not options.dataset,
        "infer answers held-out rows. Give them as --val_dataset, or add --split_dataset_ratio.",
    )
    require(options.val_dataset or options.dataset or not options.has_validation, "--dataset is missing. Give a file.")
    if not options.has_validation and (given := options.given & NEED_DATASET):
        raise UserError(f"--{min(given)} is for a data set, and without one infer is a chat. Add --val_dataset.")
    require(
        options.num_generations == 1 or options.temperature != 0,
        "at --temperature 0 all of a row's completions are the same. Raise it, or leave out --num_generations.",
    )
    check_reward_flags(options)
    no_effect(options.val_dataset, "dataset split_dataset_ratio val_size", "with --val_dataset")
    no_effect(options.use_vllm or not options.has_validation, "max_batch_size", "in a chat, or with vLLM")
    no_effect(not options.use_vllm or not options.has_validation, "write_batch_size", "unless vLLM runs a data set")
    pool_flags = " ".join(flags_in(PoolFlags).keys() - {"reward_on_error"})
    no_effect(not options.reward_funcs, pool_flags, "without --reward_funcs")
    scored = options.has_agent or options.reward_funcs or options.reward_model or options.metric
    no_effect(options.num_generations == 1 or not scored, "pass_threshold", "without scored groups")


def _check_export(options: Options) -> None:
    require(
        options.merge_lora or options.push_to_hub or not options.adapters,
        "an adapter is exported by merging it. Add --merge_lora true, or --push_to_hub true to upload it as it is.",
    )
    require(options.merge_lora or len(options.adapters) <= 1, "several --adapters need --merge_lora true.")
    require(
        re.fullmatch(r"[1-9]\d*(KB|MB|GB|TB)", options.max_shard_size.upper()),
        f"--max_shard_size {options.max_shard_size} is not a size. Write it like 5GB or 500MB.",
    )
    require(options.hub_model_id or not options.push_to_hub, "--push_to_hub needs --hub_model_id, as owner/name.")
    require(
        options.use_hf or not options.push_to_hub or "use_hf" not in options.given,
        "--push_to_hub uploads to Hugging Face only. Leave it out, and use `modelscope upload` on the folder.",
    )
    no_effect = partial(notice_no_effect, options)
    no_effect(not options.push_to_hub, "hub_model_id hub_private_repo commit_message", "without --push_to_hub")
    merging_flags = "output_dir max_shard_size torch_dtype chat_template processor_kwargs"
    no_effect(options.adapters and not options.merge_lora, merging_flags, "without --merge_lora")
