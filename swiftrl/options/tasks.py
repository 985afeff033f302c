"""Defaults and checks of --task_type."""

import os
from dataclasses import replace
from functools import partial
from math import isfinite

from swiftrl.errors import UserError, require
from swiftrl.options.flag import DERIVED
from swiftrl.options.groups.tasks import MULTI, REGRESSION, TaskFlags, TaskLossFlags
from swiftrl.options.no_effect import notice_no_effect
from swiftrl.options.options import FLAG_GROUPS, Options, flags_in
from swiftrl.options.stored import take_task_type

ALL = flags_in(TaskFlags, TaskLossFlags)
# ms-swift reads these from environment variables, which have the flags' names in upper case.
FROM_ENVIRONMENT = [name for name in ALL if name.startswith(("infonce_", "max_", "listwise_", "generative_"))]
FOR_TEXT_GENERATION = """
    predict_with_generate eval_use_evalscope enable_dft_loss label_smoothing_factor neftune_noise_alpha
    router_aux_loss_coef new_special_tokens
"""
# What `infer` and `deploy` read only of a model that writes text.
SAMPLING = """
    temperature top_p top_k min_p repetition_penalty max_new_tokens stop_words response_prefix logprobs stream
    num_generations pass_threshold write_batch_size
"""


def resolve_task(options: Options) -> Options:
    known = flags_in(*FLAG_GROUPS[options.command]).keys() - options.given
    for name in known & {name for name in FROM_ENVIRONMENT if name.upper() in os.environ}:
        try:
            options = replace(options, **{name: ALL[name].read(os.environ[name.upper()])})
        except UserError as problem:
            raise UserError(f"{name.upper()}: {problem}") from None
    if options.command == "rlhf":
        says_reward_model = options.task_type in (DERIVED, "seq_cls") and options.num_labels in (None, 1)
        require(
            (options.task_type in (DERIVED, "causal_lm") and not options.num_labels)
            or (options.rlhf_type == "rm" and says_reward_model),
            "--task_type and --num_labels are for `swiftrl sft`. Leave them out.",
        )
        return replace(options, task_type="causal_lm", num_labels=None)
    if options.task_type is DERIVED and options.command == "sft":
        options = take_task_type(options)
    if options.task_type is DERIVED:
        options = replace(options, task_type="seq_cls" if options.num_labels else "causal_lm")
    if options.task_type == "embedding" and options.use_chat_template is DERIVED:
        options = replace(options, use_chat_template=False, template_for_media=True)
    return options


def check_task(options: Options) -> None:
    no_effect, task, loss = partial(notice_no_effect, options), options.task_type, "".join(options.loss_type)
    for prefixes, condition, reason in (
        (("num_labels", "problem_type", "class_names"), task != "seq_cls", "without --task_type seq_cls"),
        (("pooling", "mrl_dims"), task != "embedding", "without --task_type embedding"),
        ("infonce_", loss != "infonce", "without --loss_type infonce"),
        ("max_", "reranker" not in task, "except for rerankers"),
        ("listwise_", loss != "listwise_reranker", "without --loss_type listwise_reranker"),
        ("generative_", task != "generative_reranker", "without --task_type generative_reranker"),
    ):
        is_implied = options.method == "rm" or (task == "reranker" and options.num_labels == 1)
        names = [name for name in ALL if name.startswith(prefixes) and not (is_implied and name == "num_labels")]
        no_effect(condition, " ".join(names), reason)
    if not options.has_task:
        return
    _check_labels(options)
    if not options.trains:
        return _check_use(options)
    require(options.command != "pt", f"pt learns plain text. Train --task_type {task} with `swiftrl sft`.")
    for name in FOR_TEXT_GENERATION.split():
        require(not getattr(options, name), f"--{name} is for a model that writes text. Leave it out.")
    no_effect(True, "loss_scale", f"with --task_type {task}")
    no_effect(not options.infonce_use_batch, "infonce_include_qq infonce_include_dd", "without in-batch negatives")
    require(
        loss != "infonce" or options.infonce_use_batch or options.infonce_hard_negatives != 0,
        "with neither in-batch nor hard negatives, InfoNCE learns nothing. Keep one kind.",
    )
    for size, weight in options.mrl_dims.items():
        is_weight = type(weight) in (int, float) and isfinite(weight) and weight > 0
        require(
            size.isdecimal() and int(size) and is_weight,
            """--mrl_dims maps sizes to weights above 0, as in '{"64": 1, "384": 1}'.""",
        )


def _check_labels(options: Options) -> None:
    names, count, kind = options.class_names, options.num_labels, options.problem_type
    require(len(set(names)) == len(names), "--class_names has a name twice. Give each class its own.")
    require(
        not names or count in (None, len(names)),
        f"--class_names has {len(names)} names, and --num_labels is {count}. Leave out --num_labels.",
    )
    require(
        count != 1 or kind in (None, MULTI, REGRESSION),
        "one class cannot be told from another. Use --num_labels 2, or --problem_type regression.",
    )


def _check_use(options: Options) -> None:
    task = options.task_type
    require(
        options.command in ("infer", "export", "deploy"),
        f"{options.command} is for a model that writes text, and this one's task is {task}. Score it with "
        "`swiftrl infer --val_dataset`.",
    )
    require(
        not options.scores_completions, f"a model for {task} has its own metrics. Leave out --metric and the rewards."
    )
    require(not options.served_adapters, f"a server for {task} has one model. Start one for each adapter.")
    require(
        not (options.target.quant_method or options.to_ollama),
        f"a model for {task} is exported only as it is. Leave out --quant_method and --to_ollama.",
    )
    require(options.world_size == 1 or options.command != "infer", f"{task} runs in one process. Unset NPROC_PER_NODE.")
    notice_no_effect(options, True, SAMPLING, f"for {task}, which samples nothing")
    notice_no_effect(
        options, options.infer_backend == "vllm", "infer_backend", f"for {task}, which runs on transformers"
    )
