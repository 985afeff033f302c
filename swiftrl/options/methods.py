"""Checks across the flags of `swiftrl rlhf`."""

import math

from swiftrl.console import notice
from swiftrl.errors import UserError, did_you_mean, require
from swiftrl.options.groups.scale import ZERO_PRESETS
from swiftrl.options.options import Options


def check_method(options: Options) -> None:
    method, spec = options.method, options.spec
    _check_loss(options)
    _check_reference(options)
    for name in ("enable_dft_loss", "label_smoothing_factor", "neftune_noise_alpha", "new_special_tokens"):
        require(not getattr(options, name), f"--{name} is for sft. Leave it out.")
    for name in ("ref_adapters", "teacher_adapters"):
        require(len(getattr(options, name)) <= 1, f"--{name} takes one folder. Give one.")
    require(
        not (options.router_aux_loss_coef and (spec.has_score_head or spec.has_teacher)),
        f"--router_aux_loss_coef is not applied in {method}. Leave it out.",
    )
    if options.has_sampler:
        require(options.temperature > 0, "at --temperature 0 nothing is explored. Use a value above 0.")
    if options.has_rewards:
        _check_rewards(options)
    if spec.has_critic:
        _check_ppo(options)
    elif spec.has_rewards:
        _check_grpo(options)
    if options.has_teacher:
        _check_teacher(options)
    if spec.has_teacher:
        _check_gkd(options)
    if method == "kto":
        _check_kto(options)


def _check_loss(options: Options) -> None:
    method, losses, chosen = options.method, options.spec.losses, options.loss_type
    require(
        set(chosen) <= set(losses) and ("loss_weights" in options.spec.flags or len(chosen) <= 1),
        f"--loss_type {' '.join(chosen)} is not a loss of {method}. "
        + (f"Use one of: {', '.join(losses)}." if losses else "Leave it out."),
    )
    require(
        not options.loss_weights or len(options.loss_weights) == len(chosen),
        "--loss_weights needs one value for each --loss_type.",
    )
    require(
        not options.spec.needs_beta or options.beta > 0,
        f"{method.upper()} learns no preference with --beta 0. Use a value above 0, such as 0.1.",
    )
    require(options.label_smoothing < 0.5, "--label_smoothing 0.5 or more erases the preferences. Use less.")
    require(
        not (options.rpo_alpha and "sft" in chosen),
        "--rpo_alpha and --loss_type sft add the same term. Keep one.",
    )


def _check_reference(options: Options) -> None:
    method = options.method
    if not options.has_reference:
        why = f"with --{'kl_coef' if options.spec.has_critic else 'beta'} 0" if options.has_rewards else f"in {method}"
        for name in ("ref_model", "sync_ref_model", "ref_adapters"):
            repeats_policy = name == "ref_adapters" and options.ref_adapters == options.adapters
            if getattr(options, name) and not repeats_policy:
                raise UserError(f"--{name}: there is no reference {why}. Leave it out.")
        return
    if not options.ref_model:  # the reference is the policy with its adapters off, so the base must not change
        require(options.lora_bias == "none", "--lora_bias all would train the reference model too. Leave it out.")
        require(
            options.keeps_base,
            f"with --init_weights {options.init_weights} the reference would not be the starting policy. Leave it out.",
        )
    require(
        not options.sync_ref_model or (options.tuner_type == "full" and not options.ref_adapters),
        "--sync_ref_model moves whole weights. Use --tuner_type full without --ref_adapters, or leave it out.",
    )
    if options.precomputes_reference:
        for name in ("sync_ref_model", "streaming"):
            require(not getattr(options, name), f"--precompute_ref_log_probs does not work with --{name}. Keep one.")


def _check_rewards(options: Options) -> None:
    rewards = options.reward_funcs + options.reward_model
    require(
        rewards or _may_have_environment(options) or options.has_teacher,
        f"{options.method.upper()} needs a reward. Add --reward_model, or --reward_funcs such as `accuracy`.",
    )
    check_reward_flags(options)
    ignores_delta = {"cispo", "sapo", "real"} & set(options.loss_type)
    require(
        options.delta is None or options.delta > 1 + options.epsilon_high or ignores_delta,
        f"--delta must be above 1 + --epsilon_high, {1 + options.epsilon_high:g}, or it would cap every update.",
    )


def _may_have_environment(options: Options) -> bool:
    """Whether an environment may add a reward of its own. A rollout server can name one."""
    on_server = options.engine == "server" and options.vllm_server_pass_dataset
    return bool(options.use_gym_env or options.environment or on_server)


def check_reward_flags(options: Options) -> None:
    rewards = options.reward_funcs + options.reward_model
    require(
        len(options.reward_weights) in (len(rewards), len(rewards) + _may_have_environment(options)),
        f"--reward_weights has {len(options.reward_weights)} values for {len(rewards)} rewards "
        f"({' '.join(rewards)}). Give one for each.",
    )
    require(
        options.reward_timeout or not options.reward_num_workers,
        "--reward_timeout 0 runs rewards in the trainer, and --reward_num_workers outside it. Keep one.",
    )
    for name in ("reward_model_plugin", "reward_adapters"):
        require(
            len(getattr(options, name)) in (0, len(options.reward_model)),
            f"--{name} needs one name for each --reward_model.",
        )


def _check_kto(options: Options) -> None:
    require(
        options.global_batch > 1,
        "KTO's KL pairs each prompt with another row's response, and a step has one row. Use a larger batch.",
    )
    require(options.desirable_weight or options.undesirable_weight, "both of KTO's weights are 0. Raise one.")


def _check_grpo(options: Options) -> None:
    require(
        options.num_generations > 1 or options.has_teacher,
        "--num_generations must be at least 2 in GRPO, which compares completions.",
    )
    if options.has_teacher:
        compares = options.num_generations > 1 and options.scores_completions
        require(
            compares or options.teacher_kl_coef, "with --teacher_kl_coef 0 there is nothing to learn from. Raise it."
        )
        require(compares or not options.dynamic_sample, "--dynamic_sample needs groups with rewards. Leave it out.")
        require(
            compares or not (options.kl_in_reward and options.beta),
            "a KL term in the reward needs groups with rewards. Add --kl_in_reward false.",
        )
        require("real" not in options.loss_type, "--loss_type real has no per-token advantage for a teacher. Keep one.")
        if options.scores_completions and not compares:
            notice("with one completion a prompt, rewards are only logged, and the teacher is all that is learnt from.")
    require(options.top_entropy_quantile > 0, "--top_entropy_quantile 0 would leave no token to learn. Try 0.2.")
    require(
        options.scale_rewards != "gdpo" or (options.advantage_estimator == "grpo" and not options.kl_in_reward),
        "--scale_rewards gdpo is an estimator of its own. Leave out --advantage_estimator and --kl_in_reward.",
    )
    require(
        "cispo" not in options.loss_type or options.epsilon_high >= 1,
        "in cispo --epsilon_high is the cap on the ratio itself, and below 1 would cut every token. Try 5.",
    )
    for name in ("streaming", "async_generate"):
        require(
            not (options.dynamic_sample and getattr(options, name)),
            f"--dynamic_sample draws further prompts on demand, which --{name} rules out. Keep one.",
        )
    if "real" in options.loss_type:
        _check_real(options)


def _check_real(options: Options) -> None:
    batch, group = options.per_device_train_batch_size, options.num_generations
    require(
        batch % group == 0,
        f"--loss_type real needs whole groups in each micro-batch, and --per_device_train_batch_size {batch} is not a "
        f"multiple of --num_generations {group}. Use {math.ceil(batch / group) * group}, or leave it out.",
    )
    for name, is_on in (
        ("top_entropy_quantile", options.top_entropy_quantile < 1),
        ("off_policy_sequence_mask_delta", options.off_policy_sequence_mask_delta is not None),
    ):
        require(not is_on, f"--{name} masks tokens' losses, and --loss_type real has one loss a group. Keep one.")


def _check_ppo(options: Options) -> None:
    require(
        options.ptx_dataset or "ptx_coef" not in options.given or not options.ptx_coef,
        "--ptx_coef needs --ptx_dataset.",
    )
    steps = options.num_mini_batches * options.gradient_accumulation_steps
    require(
        "num_mini_batches" not in options.given or options.steps_per_generation == steps,
        f"--num_mini_batches makes a rollout {steps} micro-batches, and --steps_per_generation or "
        f"--generation_batch_size makes it {options.steps_per_generation}. Keep one.",
    )


def _check_teacher(options: Options) -> None:
    if url := options.teacher_model_server:
        require(not options.teacher_adapters, "--teacher_adapters is for a local teacher. Give it to the server.")
        require(
            url.startswith(("http://", "https://")),
            "--teacher_model_server takes one URL, such as http://127.0.0.1:8000. Several teachers are not supported.",
        )
    elif options.teacher_deepspeed:
        require(options.deepspeed, "--teacher_deepspeed needs the student under DeepSpeed too. Add --deepspeed zero0.")
        name = options.teacher_deepspeed
        require(
            name in ZERO_PRESETS or name.endswith(".json") or name.lstrip().startswith("{"),
            f"--teacher_deepspeed {name} is neither a preset nor a JSON file.{did_you_mean(name, ZERO_PRESETS)}",
        )


def _check_gkd(options: Options) -> None:
    require(options.has_teacher, "GKD needs a teacher. Add --teacher_model.")
    require(
        options.gkd_logits_topk or not options.teacher_model_server,
        "a server gives only its likeliest tokens. Add --gkd_logits_topk, up to the server's --max_logprobs (20).",
    )
    require(options.beta <= 1, "in GKD --beta runs from 0, the forward KL, to 1, the reverse KL. Use a value between.")
    require(options.temperature > 0, "GKD divides logits by --temperature. Use a value above 0.")
    require(not options.async_generate, "--async_generate is for GRPO and PPO. Leave it out.")
