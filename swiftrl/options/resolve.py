"""Defaults that follow from other flags."""

import math
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from swiftrl.errors import UserError, first_line, require
from swiftrl.hubs import HUB_ID, download
from swiftrl.options import environment
from swiftrl.options.agents import resolve_agent
from swiftrl.options.extensions import resolve_extensions
from swiftrl.options.flag import BOOLEANS, DERIVED
from swiftrl.options.fsdp import resolve_fsdp
from swiftrl.options.options import Options, Quantisation
from swiftrl.options.stored import adapter_config, inherit, own_checkpoint, recorded_base, restore, restore_data
from swiftrl.options.tasks import resolve_task
from swiftrl.options.zero import with_sizes_of_config

GLOBAL_BATCH = 16
MAX_NEW_TOKENS = 2048


def resolve(options: Options) -> Options:
    """Replace every DERIVED value."""
    environment.export({name.upper(): value for name, value in options.model_kwargs.items()}, "--model_kwargs", True)
    options = replace(options, system=_system_prompt(options))
    options = _default(options, use_hf=BOOLEANS.get(os.environ.get("USE_HF", "").lower(), True))
    _export_token(options)
    if options.command == "deploy":
        options = _split_served_name(options)
    options = _find_adapters(options)
    if not options.trains:
        options = _resolve_use(options)
    options = _fold_synonyms(resolve_extensions(resolve_task(options)))
    options = _resolve_model(options)
    options = resolve_agent(_resolve_method(options))
    if options.trains:
        options = with_sizes_of_config(resolve_fsdp(inherit(options)))
    options = _resolve_batches(options)
    return _resolve_evaluation(options)


def _default(options: Options, **values: Any) -> Options:
    return replace(options, **{name: value for name, value in values.items() if getattr(options, name) is DERIVED})


def _export_token(options: Options) -> None:
    if options.hub_token:
        variable = "HF_TOKEN" if options.use_hf else "MODELSCOPE_API_TOKEN"
        environment.export({variable: options.hub_token}, "--hub_token", overwrite=True)


def _find_adapters(options: Options) -> Options:
    """Download each adapter that is given as a hub id, and replace the id with its folder."""
    downloaded = {}

    def folder(name: str) -> str:
        site, _, bare = name.rpartition("::")
        is_path = os.path.exists(name) or not HUB_ID.fullmatch(bare) or os.path.isdir(name.partition("/")[0])
        if is_path or options.print_config:
            return os.path.expanduser(name)
        path = download(bare, site == "hf" or (options.use_hf and site != "ms"))
        downloaded[path] = bare
        return path

    flags = ("adapters", "ref_adapters", "reward_adapters", "teacher_adapters")
    folders: dict[str, Any] = {flag: list(map(folder, getattr(options, flag))) for flag in flags}
    return replace(options, downloaded=downloaded, **folders)


def _split_served_name(options: Options) -> Options:
    if not any("=" in name and not os.path.exists(name) for name in options.adapters):
        return options
    named = {name: folder for name, _, folder in (each.partition("=") for each in options.adapters) if name and folder}
    require(len(named) == len(options.adapters), "write each of --adapters as NAME=FOLDER, with a name of its own.")
    options = replace(options, adapters=list(named.values()))
    if len(named) > 1:
        return replace(options, served_adapters=named)
    return replace(options, served_model_name=options.served_model_name or next(iter(named)))


def _resolve_use(options: Options) -> Options:
    """Resolve the defaults of infer, export and deploy."""
    can_read_adapter = options.adapters and (os.path.exists(options.adapters[0]) or not options.print_config)
    if options.model is DERIVED and can_read_adapter:
        options = replace(options, model=recorded_base(options.adapters[0]) or DERIVED)
    if options.served_adapters:  # the server's own model is their base, and each has its own settings
        named = dict(zip(options.served_adapters, options.adapters, strict=True))
        options = replace(options, adapters=[], served_adapters=named)
    if options.command == "export":
        options = _split_target(options)
    options = restore_data(restore(options))
    if options.method == "infer":
        options = replace(options, max_new_tokens=options.max_new_tokens or MAX_NEW_TOKENS)
    if options.command == "sample":
        options = _resolve_sample(options)
    if options.command == "eval":
        options = replace(options, temperature=options.temperature or 0.0)
    if options.command == "export":
        last = str((options.adapters or [options.model])[-1])
        trained = own_checkpoint(options) or f"output/{Path(options.downloaded.get(last, last)).name}"
        method, bits = options.target.quant_method, options.target.quant_bits
        suffix = f"{method}-int{bits}" if method and method != "fp8" else method
        options = _default(options, output_dir=f"{trained}-{suffix or ('ollama' if options.to_ollama else 'merged')}")
    backend = "vllm" if options.command == "deploy" and find_spec("vllm") and not options.has_task else "transformers"
    options = _default(options, infer_backend=backend)
    return replace(options, use_vllm=options.infer_backend == "vllm" and not options.has_task)


def _split_target(options: Options) -> Options:
    """The quantisation flags of export describe its result. How the base is loaded comes from the checkpoint."""
    target = Quantisation(**{name: getattr(options, name) for name in vars(Quantisation())})
    merges = options.merge_lora or options.to_ollama or bool(target.quant_method)
    given = options.given - vars(target).keys()
    return replace(options, target=target, given=given, merge_lora=merges, **vars(Quantisation()))


def _resolve_sample(options: Options) -> Options:
    functions, models = list(options.reward_funcs), list(options.reward_model)
    if name := options.orm_model:
        is_model = os.path.isdir(name) or HUB_ID.fullmatch(name)
        (models if is_model else functions).append(name)
    models += filter(None, [options.prm_model])
    options = replace(
        options,
        reward_funcs=functions,
        reward_model=models,
        temperature=1.0 if options.temperature is None else options.temperature,
    )
    return _default(options, output_dir="sample_output", output_format="dpo" if options.scores_completions else "sft")


def _fold_synonyms(options: Options) -> Options:
    if (options.save_total_limit or 0) <= 0:
        options = replace(options, save_total_limit=None)
    if options.gradient_checkpointing_kwargs and options.gradient_checkpointing is None:
        options = replace(options, gradient_checkpointing=True)
    if options.quant_bits and not options.quant_method:
        options = replace(options, quant_method="bnb")
    return replace(
        options,
        dataset=options.dataset + options.cached_dataset,
        val_dataset=options.val_dataset + options.cached_val_dataset,
        external_plugins=options.external_plugins + options.custom_register_path,
        max_completion_length=options.response_length or options.max_new_tokens or options.max_completion_length,
        response_prefix=options.response_prefix and options.response_prefix.replace("\\n", "\n"),
    )


def _resolve_model(options: Options) -> Options:
    if options.model is DERIVED and options.adapters and not options.print_config:
        options = replace(options, model=adapter_config(options.adapters[0]).get("base_model_name_or_path") or DERIVED)
    needs_no_model = options.command == "data" or options.eval_url or (options.adapters and options.print_config)
    if options.model is DERIVED and not needs_no_model:
        raise UserError("--model is missing. Give a Hugging Face id or a folder.")
    options = _default(options, model=None)
    _export_token(options)  # again, since a checkpoint may have named the other hub
    options = _default(
        options,
        output_dir=f"output/{Path(options.model or '').name}",
        learning_rate=1e-5 if options.tuner_type == "full" else 1e-4,
        share_prefix=options.padding_free,
        infer_backend="transformers",
        output_format="sft",
    )
    if options.torch_dtype and options.trains:  # otherwise the checkpoint and the device decide
        options = resolve_mixed_precision(options)
    return options


def resolve_mixed_precision(options: Options) -> Options:
    if options.fp16 is None:
        options = replace(options, fp16=options.torch_dtype == "float16" and not options.bf16)
    if options.bf16 is None:
        options = replace(options, bf16=options.torch_dtype == "bfloat16" and not options.fp16)
    return options


def _resolve_method(options: Options) -> Options:
    spec = options.spec
    if spec.has_critic:
        options = _fold_ppo_names(options)
    options = _default(
        options,
        lora_dropout=spec.lora_dropout,
        truncation_strategy=spec.truncation_strategy,
        use_chat_template=options.command != "pt",
        loss_scale="all" if options.command == "pt" else spec.loss_scale,
        beta=spec.beta,
        loss_type=list(spec.losses[:1]),
        num_generations=spec.num_generations,
        scale_rewards={"grpo": "group", "rloo": "none", "reinforce_plus_plus": "batch"}[options.advantage_estimator],
        kl_in_reward=options.advantage_estimator != "grpo",
        cosine_max_len=options.max_completion_length,
        soft_max_length=options.max_completion_length,
    )
    if not options.reward_weights:
        options = replace(options, reward_weights=[1.0] * len(options.reward_funcs + options.reward_model))
    options = _default(options, epsilon_high=5.0 if "cispo" in options.loss_type else options.epsilon)
    if "exo_pair" in options.loss_type and not options.label_smoothing:
        options = replace(options, label_smoothing=1e-3)  # the loss takes its logarithm
    if "vllm_mode" not in options.given and (options.vllm_server_host or options.vllm_server_base_url):
        options = replace(options, vllm_mode="server")
    return _default(options, rollout_importance_sampling_mode="token_truncate" if options.async_generate else None)


def _fold_ppo_names(options: Options) -> Options:
    for ppo, grpo in (("num_ppo_epochs", "num_iterations"), ("cliprange", "epsilon")):
        values = {getattr(options, name) for name in options.given & {ppo, grpo}} or {getattr(options, ppo)}
        require(len(values) == 1, f"--{ppo} and --{grpo} are one setting in PPO, and differ. Keep --{ppo}.")
        options = replace(options, **dict.fromkeys((ppo, grpo), values.pop()))
    return options


def _resolve_batches(options: Options) -> Options:
    if "real" in options.loss_type and "per_device_train_batch_size" not in options.given:
        options = replace(options, per_device_train_batch_size=options.num_generations)  # the loss needs whole groups
    compares_groups = options.has_rewards and not options.spec.has_critic
    micro_batch = options.per_device_train_batch_size * options.world_size
    sizes_rollout = options.generation_batch_size is not DERIVED or options.steps_per_generation is not DERIVED
    for_whole_groups = 1 if sizes_rollout else math.lcm(micro_batch, options.num_generations) // micro_batch
    options = _default(
        options,
        dataloader_drop_last=options.has_rewards,
        gradient_accumulation_steps=for_whole_groups if compares_groups else math.ceil(GLOBAL_BATCH / micro_batch),
        num_generations_eval=options.num_generations,
    )
    if options.generation_batch_size is not DERIVED:
        options = _default(options, steps_per_generation=max(1, options.generation_batch_size // micro_batch))
    updates = options.num_mini_batches if options.spec.has_critic else 1
    options = _default(options, steps_per_generation=updates * options.gradient_accumulation_steps)
    return _default(
        options,
        generation_batch_size=micro_batch * options.steps_per_generation,
        per_device_eval_batch_size=options.num_generations_eval if options.has_rewards else 1,
    )


def _resolve_evaluation(options: Options) -> Options:
    if options.val_dataset or options.eval_strategy == "no":
        options = replace(options, split_dataset_ratio=0.0, val_size=0)
    if not options.evaluates:
        options = replace(options, eval_strategy="no")
    if options.trains and not options.has_rewards:
        options = _resolve_prediction(options)
    elif options.trains:  # their evaluations generate in any case
        options = replace(options, predict_with_generate=False, do_predict=False)
    if "eval_steps" in options.given or options.save_strategy == "no":
        options = _default(options, eval_strategy="steps")  # evaluate even if no checkpoints are saved
    options = _default(
        options,
        eval_strategy=options.save_strategy,
        eval_steps=options.save_steps,
        metric_for_best_model=_main_metric(options),
    )
    best = options.metric_for_best_model or ""
    # transformers takes a metric to be better when higher, unless its name ends in `loss`.
    if options.greater_is_better is None and ("loss_" in best or best.endswith(("teacher_kl", "mse", "mae"))):
        options = replace(options, greater_is_better=False)
    return options


def _resolve_prediction(options: Options) -> Options:
    predicts = options.predict_with_generate or options.do_predict
    metric = options.metric or ("rouge" if predicts and not options.scores_completions else None)
    return replace(options, predict_with_generate=predicts, metric=metric)


def _main_metric(options: Options) -> str | None:
    if options.spec.has_critic and not (options.load_best_model_at_end or options.early_stop_interval):
        return None
    if options.eval_dataset and options.eval_use_evalscope and not options.has_validation:
        return f"benchmark/{options.eval_dataset[0]}"
    if options.has_rewards:
        return "teacher_kl" if options.has_teacher and not options.scores_completions else "reward"
    if options.predict_with_generate:
        return "reward" if options.reward_weights else {"acc": "acc", "rouge": "rouge-l"}[str(options.metric)]
    return "loss"


def _system_prompt(options: Options) -> str | None:
    value = options.system
    if value is None or not value.endswith(".txt"):
        return value and value.replace("\\n", "\n")
    if options.print_config and not os.path.exists(value):
        return value  # --print_config may run on a machine without the file
    try:
        return Path(value).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"--system {value} cannot be read ({first_line(error)}). Give a UTF-8 file.") from None
