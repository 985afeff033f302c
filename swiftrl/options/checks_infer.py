"""Checks across the flags of infer, export and deploy."""

import re
from functools import partial

from swiftrl.errors import require
from swiftrl.options.groups.rlhf import PoolFlags
from swiftrl.options.methods import check_reward_flags
from swiftrl.options.no_effect import notice_no_effect
from swiftrl.options.options import SERVING, Options, flags_in

FOR_BATCHES = "metric num_generations pass_threshold reward_funcs reward_model"


def check_use(options: Options) -> None:
    idle = partial(notice_no_effect, options)
    idle(True, "template", "here: the checkpoint's own chat template is used, and --chat_template gives another")
    idle(True, "model_type", "here: the model's config.json says what it is")
    idle(
        not options.use_vllm, " ".join([*flags_in(SERVING), "vllm_data_parallel_size"]), "without --infer_backend vllm"
    )
    if options.command == "infer":
        _check_infer(options)
    if options.command == "export":
        _check_export(options)


def _check_infer(options: Options) -> None:
    idle, scored = partial(notice_no_effect, options), options.reward_funcs or options.reward_model
    require(
        options.has_validation or not options.load_data_args or options.print_config,
        "--load_data_args true finds no rows that this checkpoint's run held out. Give --val_dataset.",
    )
    require(
        options.has_validation or not options.dataset,
        "infer answers held-out rows. Give them as --val_dataset, or add --split_dataset_ratio.",
    )
    require(options.val_dataset or options.dataset or not options.has_validation, "--dataset is missing. Give a file.")
    for name in sorted(options.given & {*FOR_BATCHES.split()}):
        require(
            options.has_validation, f"--{name} is for a data set, and without one infer is a chat. Add --val_dataset."
        )
    require(all(options.stop_words), "--stop_words holds an empty word, which would end every reply. Remove it.")
    require(not options.quant_method or options.quant_bits in (4, 8), "--quant_method bnb needs --quant_bits 4 or 8.")
    require(
        options.num_generations == 1 or options.temperature != 0,
        "at --temperature 0 all of a row's replies are the same. Raise it, or leave out --num_generations.",
    )
    check_reward_flags(options)
    idle(options.val_dataset, "dataset split_dataset_ratio val_size", "with --val_dataset")
    idle(options.use_vllm or not options.has_validation, "max_batch_size", "in a chat, or with vLLM")
    idle(not options.use_vllm or not options.has_validation, "write_batch_size", "unless vLLM answers a data set")
    idle(not options.reward_funcs, " ".join(flags_in(PoolFlags).keys() - {"reward_on_error"}), "without --reward_funcs")
    idle(options.num_generations == 1 or not (scored or options.metric), "pass_threshold", "without scored groups")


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
    notice_no_effect(
        options, not options.push_to_hub, "hub_model_id hub_private_repo commit_message", "without --push_to_hub"
    )
    unmerged = options.adapters and not options.merge_lora
    notice_no_effect(
        options,
        unmerged,
        "output_dir max_shard_size torch_dtype chat_template processor_kwargs",
        "without --merge_lora",
    )
