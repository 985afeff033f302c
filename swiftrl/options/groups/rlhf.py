"""The flags that only `swiftrl rlhf` has."""

from swiftrl.options.flag import DERIVED, flag, flag_group
from swiftrl.options.method_table import RLHF_TYPES


@flag_group
class MethodFlags:
    """Method"""

    rlhf_type: str = flag("dpo", "The method; docs/methods.md compares them.", choices=RLHF_TYPES)
    beta: float = flag(
        DERIVED,
        "Strength of the pull toward the reference; ORPO: weight of the odds ratio; GKD: 0 is the forward KL, 1 the "
        "reverse. Default: 0.04 for GRPO, 2 for SimPO, 0.5 for GKD, else 0.1.",
        least=0,
    )


@flag_group
class ReferenceFlags:
    """The reference: DPO, KTO, GRPO and PPO"""

    ref_model: str | None = flag(None, "The reference model. Default: the policy as it starts.")
    ref_adapters: list[str] = flag([], "The reference's adapter. Default: that of --adapters, without --ref_model.")
    precompute_ref_log_probs: bool = flag(False, "DPO: score all pairs before training, and free the reference.")
    offload_ref_model: bool = flag(False, "GRPO and PPO: keep a separate reference on the CPU between uses.")
    sync_ref_model: bool = flag(False, "Move the reference toward the policy now and then. It needs full tuning.")
    ref_model_sync_steps: int = flag(512, "Steps between syncs of the reference.", least=1)
    ref_model_mixup_alpha: float = flag(0.6, "The policy's weight in each sync.", least=0, most=1)


@flag_group
class RolloutFlags:
    """Rollouts: GRPO and PPO"""

    num_generations: int = flag(DERIVED, "Completions for each prompt: a group. Default: 8; 1 for PPO.", least=1)
    num_generations_eval: int = flag(DERIVED, "The same, in evaluation. Default: --num_generations.", least=1)
    steps_per_generation: int = flag(
        DERIVED, "Micro-batches sampled at once. Default: those of one step, times PPO's --num_mini_batches.", least=1
    )
    generation_batch_size: int = flag(DERIVED, "The same, as completions over all devices.", least=1)
    num_iterations: int = flag(1, "Times to train on each rollout. PPO calls it --num_ppo_epochs.", least=1)
    epsilon: float = flag(0.2, "The probability ratio is clipped below at 1 - epsilon. PPO: --cliprange.", least=0)
    epsilon_high: float = flag(
        DERIVED, "It is clipped above at 1 + this; in cispo, at this. Default: --epsilon; 5 for cispo.", least=0
    )
    delta: float | None = flag(None, "A cap on the ratio that holds for negative advantages too.", above=0)
    overlong_filter: bool = flag(False, "Do not learn from completions that ran out of tokens.")
    off_policy_sequence_mask_delta: float | None = flag(
        None, "Drop a bad completion once its mean log-probability has fallen this far below the sampler's."
    )
    log_completions: bool = flag(False, "Write completions.jsonl at each log, and show samples after evaluations.")


@flag_group
class SamplingFlags:
    """Sampling: GRPO, PPO and GKD"""

    max_completion_length: int = flag(512, "Most tokens in a completion.", least=1)
    max_new_tokens: int | None = flag(None, "The same, and it wins over --max_completion_length.", least=1)
    response_length: int | None = flag(None, "The same, and it wins over both.", least=1)
    temperature: float = flag(0.9, "Logits are divided by this, in sampling and in the loss.", least=0)
    top_k: int = flag(-1, "Sample among the k likeliest tokens; -1 or 0 is off.", least=-1)
    top_p: float = flag(1.0, "Sample among the likeliest tokens that make up this probability.", above=0, most=1)
    min_p: float = flag(0.0, "Leave out tokens less than this many times as likely as the best.", least=0, most=1)
    repetition_penalty: float = flag(1.0, "Above 1, tokens already in the row become less likely.", above=0)
    stop_words: list[str] = flag([], "Texts that end a completion, and stay in it.")
    sampler_merge_weights: bool = flag(
        True, "Sample from a copy of the weights with LoRA merged in. False is slower, and saves that copy's memory."
    )
    sampler_cuda_graphs: bool = flag(True, "On a GPU, replay each decoding step as a CUDA graph. False is slower.")
    sampler_max_num_seqs: int | None = flag(
        None,
        "Completions that the built-in sampler decodes at once; others start as those finish. Default: all that fit.",
        least=1,
    )


@flag_group
class RewardFlags:
    """Rewards: GRPO and PPO"""

    reward_funcs: list[str] = flag(
        [],
        "Rewards to sum: accuracy, format, cosine, repetition, soft_overlong, react_format, toolbench, math, "
        "python_tests, a name that a plugin registers, or FILE.py:function.",
    )
    reward_model: list[str] = flag([], "Further rewards: checkpoints of --rlhf_type rm, or sequence classifiers.")
    reward_adapters: list[str] = flag([], "A LoRA adapter for each reward model.")
    offload_reward_model: bool = flag(False, "Offload the reward models to the CPU between uses.")
    reward_model_plugin: list[str] = flag([], "For each reward model, the rm_plugins entry that calls it.")
    reward_weights: list[float] = flag([], "One weight for each reward, then for each reward model. Default: all 1.")
    cosine_min_len_value_correct: float = flag(1.0, "cosine: the value of a correct completion of no length.")
    cosine_max_len_value_correct: float = flag(0.5, "cosine: the value of a correct one of --cosine_max_len tokens.")
    cosine_min_len_value_wrong: float = flag(-0.5, "cosine: the value of a wrong completion of no length.")
    cosine_max_len_value_wrong: float = flag(0.0, "cosine: the value of a wrong one of --cosine_max_len tokens.")
    cosine_max_len: int = flag(DERIVED, "cosine: its longest length. Default: --max_completion_length.", least=1)
    repetition_n_grams: int = flag(3, "repetition: words in an n-gram.", least=1)
    repetition_max_penalty: float = flag(-1.0, "repetition: the value if every n-gram is a repeat.", most=0)
    soft_max_length: int = flag(
        DERIVED, "soft_overlong: the length that scores -1. Default: --max_completion_length.", least=1
    )
    soft_cache_length: int | None = flag(
        None, "soft_overlong: the penalty starts this many tokens before --soft_max_length.", least=1
    )


@flag_group
class PoolFlags:
    """Running the rewards: GRPO and PPO"""

    reward_timeout: float = flag(
        1800, "Seconds that a reward's call may take. 0 runs it in the trainer, with no limit.", least=0
    )
    reward_on_error: str = flag(
        "stop",
        "If a reward raises, hangs or dies: save and stop, or leave those completions unscored.",
        choices=("stop", "skip"),
    )
    reward_num_workers: int = flag(
        0, "Score each group as it finishes, in this many processes a rank. 0 scores a whole rollout in one.",
        least=0, most=1024,
    )  # fmt: skip
    reward_concurrency: int = flag(32, "Async calls that each of those processes has under way at once.", least=1)
