"""Notices for flags that were given but have no effect, because of other flags or the model."""

from functools import partial

from swiftrl.console import notice
from swiftrl.options import environment
from swiftrl.options.groups.evaluation import BenchmarkFlags
from swiftrl.options.groups.methods import ChordFlags
from swiftrl.options.groups.rlhf import PoolFlags, RewardFlags, RolloutFlags, SamplingFlags
from swiftrl.options.groups.scale import CorrectionFlags, EngineFlags, VllmFlags
from swiftrl.options.groups.vision import VisionFlags
from swiftrl.options.method_table import METHOD_TABLE, MethodSpec
from swiftrl.options.options import GENERATING, SCORING, Options, flags_in
from swiftrl.options.zero import zero_stage

ADAPTER_SHAPE = """
    lora_rank lora_alpha target_modules target_regex target_parameters modules_to_save lora_bias use_rslora use_dora
    init_weights
"""
FIPO = "fipo_decay_rate fipo_clip_range fipo_clip_high_only fipo_safety_threshold"
FREEZING = """
    freeze_parameters freeze_parameters_regex freeze_parameters_ratio trainable_parameters trainable_parameters_regex
    trainable_layers
"""
OFFLOAD_FLAGS = "sleep_level offload_model offload_optimizer gc_collect_after_offload"


def notice_no_effect(options: Options, condition: object, names: str, reason: str) -> None:
    if condition and (given := [f"--{name}" for name in names.split() if name in options.given]):
        notice(f"{', '.join(given)}: no effect {reason}.")


def switched_on(options: Options, names: str) -> str:
    """Keep the names whose values are truthy. Recipes often pass `--sleep_level 0`, which needs no notice."""
    return " ".join(name for name in names.split() if getattr(options, name))


def notice_unused_media_settings(options: Options, model_type: str | None) -> None:
    """Give a notice for media settings that the model ignores. `model_type` is None for a text-only model."""
    names = list(environment.media_settings())
    if model_type is None:
        names += [f"--{name}" for name in flags_in(VisionFlags) if name in options.given]
    else:
        names = [name for name in names if name in environment.QWEN_ONLY.split() and not model_type.startswith("qwen")]
    if names:
        notice(f"{', '.join(names)}: no effect, since the model {'is not Qwen' if model_type else 'takes only text'}.")


def notice_model_flags(options: Options, template_owner: str) -> None:
    reason = f"here: the {template_owner}'s own chat template is used, and --chat_template gives another"
    notice_no_effect(options, True, "template", reason)
    notice_no_effect(options, True, "model_type", "here: the model's config.json says what it is")


def notice_unused_flags(options: Options) -> None:
    no_effect = partial(notice_no_effect, options)
    method, full = options.method, options.tuner_type == "full"
    notice_model_flags(options, template_owner="tokenizer")
    no_effect(method != "sft", "acc_strategy", "outside sft")
    no_effect(not (options.has_sampler or options.generates_in_evaluation), "response_prefix", "without sampling")
    no_effect(
        options.spec.has_teacher and 0 < options.lmbda < 1 and not options.seq_kd,
        "response_prefix",
        "unless --lmbda is 1",
    )
    unpacked = options.spec.has_sampler
    no_effect(unpacked, "packing packing_length", f"in {method.upper()}, whose batches count completions")
    no_effect(options.has_rewards and not options.dataloader_drop_last, "dataloader_drop_last", f"in {method.upper()}")
    no_effect(not options.packing and not unpacked, "packing_length packing_strategy", "without --packing")
    no_effect(full, f"{ADAPTER_SHAPE} lora_dropout lorap_lr_ratio", "with --tuner_type full")
    no_effect(not full, FREEZING, f"with --tuner_type {options.tuner_type}")
    no_effect(options.adapters, ADAPTER_SHAPE, "with --adapters, which brings its own shape")
    named = options.adapters or options.target_regex or "all-linear" not in options.target_modules
    no_effect(named and not full, "freeze_vit freeze_aligner freeze_llm", "on loaded or named adapters")
    no_effect(options.target_regex, "target_modules", "with --target_regex")
    four_bit_flags = "bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_compute_dtype"
    no_effect(options.quant_bits != 4, four_bit_flags, "without 4 bits")
    no_effect(options.padding_free, "attn_impl", "in the language model: packed rows pick their own attention kernel")
    evaluation_flags = "eval_strategy eval_steps per_device_eval_batch_size"
    no_effect(not options.evaluates, evaluation_flags, "without validation data")
    no_effect(not options.eval_use_evalscope, " ".join(flags_in(BenchmarkFlags)), "without --eval_use_evalscope")
    generating = "predict_with_generate do_predict metric"
    evaluating = switched_on(options, "predict_with_generate do_predict eval_use_evalscope")
    no_effect(options.eval_strategy == "no", evaluating, "with --eval_strategy no")
    no_effect(options.has_rewards, generating, f"in {method.upper()}, whose evaluations score by its rewards")
    no_effect(not options.calls_rewards, "metric", "without --predict_with_generate")
    if options.command != "rlhf":
        no_effect(not options.generates_in_evaluation, " ".join(flags_in(GENERATING)), "where nothing is sampled")
        no_effect(not options.calls_rewards, " ".join(flags_in(SCORING)), "without --predict_with_generate")
    no_effect(options.val_dataset, "split_dataset_ratio val_size", "with --val_dataset")
    no_effect(options.streaming, "dataloader_num_workers train_dataloader_shuffle", "with --streaming")
    no_effect(not options.interleave_prob, "stopping_strategy", "without --interleave_prob")
    no_effect(not options.streaming, "shuffle_buffer_size", "without --streaming")
    resume_flags = switched_on(options, "resume_only_model ignore_data_skip")
    no_effect(not options.resume_from_checkpoint, resume_flags, "without resuming")
    no_effect(options.max_steps > 0, "num_train_epochs", "with --max_steps")
    no_effect(options.lr_scheduler_type == "constant", "warmup_ratio warmup_steps", "with a constant schedule")
    _notice_scale_flags(options)
    if options.command == "rlhf":
        _notice_method_flags(options)


def _notice_method_flags(options: Options) -> None:
    method, losses = options.method, set(options.loss_type)
    used = flags_in(*[GENERATING] * options.generates_in_evaluation, *[SCORING] * options.predict_with_generate)
    used_too = [*used, *_of_teacher_server(options)]
    unused = [name for name in _other_methods_flags(options.spec) if name not in used_too]
    notice_no_effect(options, True, " ".join(unused), f"in {method.upper()}")
    smoothed = {"sigmoid", "robust", "exo_pair", "aot", "aot_unpaired", "simpo"}
    sampling = [
        name for name in flags_in(SamplingFlags, VllmFlags, EngineFlags) if name not in ("temperature", *used_too)
    ]
    own_reference = options.tuner_type == "full" or options.ref_model
    for condition, names, reason in (
        (not losses & smoothed, "label_smoothing", "with this --loss_type"),
        ("simpo" not in losses, "simpo_gamma", "with this --loss_type"),
        ("discopop" not in losses, "discopop_tau", "unless --loss_type is discopop"),
        ("sapo" not in losses, "tau_pos tau_neg", "unless --loss_type is sapo"),
        ("fipo" not in losses, FIPO, "unless --loss_type is fipo"),
        ("real" not in losses, "real_tau", "unless --loss_type is real"),
        (losses & {"cispo", "sapo", "real"}, "epsilon delta", "with this --loss_type"),
        (losses & {"sapo", "real"}, "epsilon_high", "with this --loss_type"),
        ("real" in losses, "importance_sampling_level", "with this --loss_type"),
        (not options.chord_sft_dataset, " ".join(flags_in(ChordFlags)), "without --chord_sft_dataset"),
        (not options.dynamic_sample, "max_resample_times", "without --dynamic_sample"),
        (not options.sync_ref_model, "ref_model_sync_steps ref_model_mixup_alpha", "without --sync_ref_model"),
        (not (options.has_reference and own_reference), "offload_ref_model", "without a separate reference model"),
        (not options.reward_model, "offload_reward_model", "without --reward_model"),
        (not options.reward_funcs, "reward_timeout reward_num_workers reward_concurrency", "on reward models"),
        (not options.beta, switched_on(options, "kl_in_reward"), "with --beta 0"),
        (True, "local_rollout_forward_batch_size", "here: training's micro-batches are used"),
        (True, "num_sample_generations", "here: --log_completions true shows samples"),
        (not options.has_teacher, "teacher_kl_coef", "without a teacher"),
        (not options.loads_teacher, "teacher_deepspeed offload_teacher_model", "without --teacher_model"),
        (options.lmbda == 1, "sft_alpha seq_kd", "with --lmbda 1, which leaves the data's responses out"),
        (not options.samples_completions, " ".join(sampling), "with --lmbda 0"),
    ):  # fmt: skip
        notice_no_effect(options, condition, " ".join(name for name in names.split() if name not in unused), reason)


def _of_teacher_server(options: Options) -> list[str]:
    return ["vllm_server_timeout"] if options.has_teacher and options.teacher_model_server else []


def _other_methods_flags(spec: MethodSpec) -> list[str]:
    """The flags that some method reads, and this one does not."""
    names: list[str] = []
    if not spec.has_sampler:
        names += flags_in(SamplingFlags, VllmFlags, EngineFlags)
    if not spec.has_rewards:
        names += flags_in(RolloutFlags, RewardFlags, PoolFlags, CorrectionFlags)
    names += [name for other in METHOD_TABLE.values() for name in other.flags if name not in spec.flags]
    return list(dict.fromkeys(names))


def _notice_scale_flags(options: Options) -> None:
    def no_effect(condition: object, names: str, reason: str) -> None:
        notice_no_effect(options, condition, switched_on(options, names), reason)

    if options.command == "rollout":
        return no_effect(not options.vllm_enable_lora, "vllm_max_lora_rank", "without --vllm_enable_lora")
    samples = options.has_sampler or options.generates_in_evaluation
    without_zero3, engine = zero_stage(options) not in (3, None), options.engine
    unsharded = without_zero3 and not options.fsdp
    no_effect(without_zero3, "zero_hpz_partition_size", "without ZeRO-3")
    if not options.ds3_gather_for_generation and (unsharded or engine or not samples):
        notice_no_effect(options, True, "ds3_gather_for_generation", "unless the sampler runs under ZeRO-3 or FSDP2")
    if not options.has_sampler:
        return None
    vllm_flags = [name for name in flags_in(VllmFlags, EngineFlags) if name not in _of_teacher_server(options)]
    no_effect(not engine, " ".join(vllm_flags), "without --use_vllm true")
    no_effect(engine == "server", OFFLOAD_FLAGS, "with a server, which has its own GPUs")
    own = flags_in(EngineFlags).keys() - {"vllm_enable_lora"}
    no_effect(engine == "server", " ".join(sorted(own)), "here: give that to `swiftrl rollout`")
    server_flags = " ".join(name for name in vllm_flags if "server" in name)
    no_effect(engine == "colocate", server_flags, "when colocated")
    has_columns = engine == "server" and (options.reward_funcs or options.reward_model)
    no_effect(has_columns, "vllm_server_pass_dataset", "here: rewards run in the trainer, and get every column")
    no_effect(engine == "server" and options.vllm_server_base_url, "vllm_server_host vllm_server_port", "beside a URL")
    is_whole = unsharded and not options.splits_layers
    no_effect(engine and is_whole, "move_model_batches", "without sharded weights: they are sent a layer at a time")
    no_effect(engine == "colocate" and not options.vllm_enable_lora, "vllm_max_lora_rank", "without --vllm_enable_lora")
    offloading = options.offload_model or options.offload_optimizer
    no_effect(engine == "colocate" and not offloading, "gc_collect_after_offload", "with nothing offloaded")
    notice_no_effect(options, engine, "sampler_merge_weights sampler_cuda_graphs sampler_max_num_seqs", "with vLLM")
    correction = options.rollout_importance_sampling_mode
    no_effect(not correction, "rollout_importance_sampling_threshold", "without a correction")
