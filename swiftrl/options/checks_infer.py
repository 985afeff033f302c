"""Checks across the flags of the commands that use a trained model."""

import re
from functools import partial

from swiftrl.errors import UserError, require
from swiftrl.options.engines import check_engine
from swiftrl.options.groups.inference import DecodingFlags
from swiftrl.options.groups.rlhf import PoolFlags
from swiftrl.options.methods import check_reward_flags
from swiftrl.options.no_effect import notice_model_flags, notice_no_effect
from swiftrl.options.options import CALIBRATION, SERVING, Options, flags_in

NEED_DATASET = {"do_predict", "metric", "num_generations", "pass_threshold", "reward_funcs", "reward_model"}


def check_use(options: Options) -> None:
    notice_model_flags(options, template_owner="checkpoint")
    vllm_flags = " ".join([*flags_in(SERVING), "vllm_data_parallel_size", "max_logprobs"])
    notice_no_effect(options, not options.use_vllm, vllm_flags, "without --infer_backend vllm")
    if options.command in ("infer", "compare"):
        _check_infer(options)
    if options.command == "sample":
        _check_sample(options)
    if options.command == "eval":
        _check_eval(options)
    if options.method == "infer" and options.use_vllm and options.world_size > 1:
        check_engine(options)
    has_no_limit = options.command == "export" or (options.command == "deploy" and not options.use_vllm)
    notice_no_effect(options, has_no_limit and not options.rope_scaling, "max_model_len", "here without --rope_scaling")
    require(
        options.use_vllm or not options.served_adapters,
        "only vLLM serves several adapters. Add --infer_backend vllm, or start a server for each.",
    )
    if options.command == "export":
        _check_quantisation(options)
        _check_export(options)


def _check_infer(options: Options) -> None:
    require(
        options.command != "compare" or (options.has_validation and options.scores_completions),
        "compare needs rows and a score. Give --val_dataset, and --reward_funcs, --reward_model or --metric.",
    )
    require(not (options.logprobs and options.has_agent), "--logprobs is for single completions. Leave it out.")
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
    notice_no_effect(options, options.val_dataset, "dataset split_dataset_ratio val_size", "with --val_dataset")
    notice_no_effect(options, not (options.has_validation or options.result_path), "logprobs", "without --result_path")
    _check_rows(options, options.has_validation)


def _check_sample(options: Options) -> None:
    require(options.dataset, "--dataset is missing. Give the prompts to sample from.")
    require(not options.has_validation, "sample answers every row of --dataset. Leave out the validation flags.")
    require("/" not in (options.output_file or ""), "--output_file is a file's name. Give its folder as --output_dir.")
    require(
        not options.data_range or (len(options.data_range) == 2 and options.data_range[0] < options.data_range[1]),
        "--data_range takes a part and the number of parts, as in `0 4` to `3 4`.",
    )
    require(
        options.output_format == "sft" or (options.scores_completions and options.num_generations > 1),
        "a DPO pair needs a reward and two completions. Add --reward_funcs, or --output_format sft.",
    )
    choosing = "n_best_to_keep reward_threshold easy_query_threshold"
    notice_no_effect(options, not options.scores_completions, choosing, "without a reward")
    _check_rows(options, True)


def _check_eval(options: Options) -> None:
    require(options.eval_dataset, "--eval_dataset is missing. Name EvalScope's benchmarks, such as gsm8k.")
    require(
        not (options.eval_url and options.adapters), "--eval_url asks a server. Give --adapters to `swiftrl deploy`."
    )
    local = "system enable_thinking response_prefix chat_template top_k min_p repetition_penalty stop_words"
    notice_no_effect(options, options.eval_url, f"{local} infer_backend torch_dtype", "with --eval_url")
    notice_no_effect(options, not options.eval_url, "api_key", "without --eval_url")


def _check_rows(options: Options, has_rows: bool) -> None:
    no_effect = partial(notice_no_effect, options)
    require(
        options.num_generations == 1 or options.temperature != 0,
        "at --temperature 0 all of a row's completions are the same. Raise it, or leave out --num_generations.",
    )
    check_reward_flags(options)
    no_effect(options.use_vllm or not has_rows, "max_batch_size", "in a chat, or with vLLM")
    no_effect(not options.use_vllm or not has_rows, "write_batch_size", "unless vLLM runs a data set")
    pool_flags = " ".join(flags_in(PoolFlags).keys() - {"reward_on_error"})
    no_effect(not options.reward_funcs, pool_flags, "without --reward_funcs")
    no_effect(options.num_generations == 1 or not options.scores_completions, "pass_threshold", "without scored groups")


def _check_quantisation(options: Options) -> None:
    method, bits = options.target.quant_method, options.target.quant_bits
    calibrates = method in ("gptq", "awq")
    require(method or not bits, "--quant_bits needs a format. Add --quant_method bnb, gptq or awq.")
    require(method != "fp8" or bits in (None, 8), "FP8 has 8 bits. Leave out --quant_bits.")
    require(method in (None, "fp8") or bits in (4, 8), f"--quant_method {method} needs --quant_bits 4 or 8.")
    require(options.dataset or not calibrates, f"{method} calibrates on data. Add --dataset, such as the training set.")
    require(
        not (method and options.to_ollama),
        "Ollama imports unquantised weights. Leave out --quant_method, and use `ollama create --quantize q4_K_M`.",
    )
    no_effect = partial(notice_no_effect, options)
    no_effect(not calibrates, "group_size quant_n_samples", "without --quant_method gptq or awq")
    no_effect(not method, " ".join(flags_in(CALIBRATION)), "without --quant_method")
    no_effect(not options.to_ollama, " ".join(flags_in(DecodingFlags)), "without --to_ollama")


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
