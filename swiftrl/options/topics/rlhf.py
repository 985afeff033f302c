"""The flags that only `swiftrl rlhf` has."""

from swiftrl.options.flag import DERIVED, flag, topic

DPO_LOSSES = (
    "sigmoid", "hinge", "ipo", "robust", "exo_pair", "nca_pair", "bco_pair", "sppo_hard", "aot", "aot_unpaired",
    "apo_zero", "apo_down", "discopop", "sft",
)  # fmt: skip
# Each method's losses, its default first.
LOSSES = {
    "dpo": DPO_LOSSES,
    "grpo": ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "fipo", "real"),
    "cpo": ("sigmoid", "hinge", "ipo", "simpo"),
    "simpo": ("simpo",),
    "kto": ("kto",),
}
OTHER_LOSSES = tuple(sorted({loss for losses in LOSSES.values() for loss in losses} - {"sigmoid", "grpo"}))


@topic
class MethodFlags:
    """Method"""

    rlhf_type: str = flag(
        "dpo", "The method.", choices=("dpo", "grpo"), unbuilt=("kto", "orpo", "simpo", "cpo", "rm", "ppo", "gkd")
    )
    beta: float = flag(
        DERIVED, "Strength of the pull toward the starting policy. Default: 0.1 for DPO, 0.04 for GRPO.", least=0
    )
    loss_type: list[str] = flag(
        DERIVED, "The loss. Default: sigmoid for DPO, grpo for GRPO.", choices=("sigmoid", "grpo"), unbuilt=OTHER_LOSSES
    )


@topic
class GrpoFlags:
    """GRPO"""

    num_generations: int = flag(8, "Completions sampled for each prompt: the size of a group.", least=2)
    num_generations_eval: int = flag(DERIVED, "The same, in evaluation. Default: --num_generations.", least=1)
    steps_per_generation: int = flag(
        DERIVED, "Micro-batches sampled at once. Default: --gradient_accumulation_steps.", least=1
    )
    generation_batch_size: int = flag(DERIVED, "The same, as completions over all devices.", least=1)
    num_iterations: int = flag(1, "Times to train on each rollout.", least=1)
    epsilon: float = flag(0.2, "The probability ratio is clipped below at 1 - epsilon.", least=0)
    epsilon_high: float = flag(DERIVED, "It is clipped above at 1 + epsilon_high. Default: --epsilon.", least=0)
    log_completions: bool = flag(False, "Write completions.jsonl at each log, and show replies after evaluations.")


@topic
class SamplingFlags:
    """GRPO: sampling"""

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


@topic
class RewardFlags:
    """GRPO: rewards"""

    reward_funcs: list[str] = flag(
        [],
        "Rewards to sum: accuracy, format, cosine, repetition, soft_overlong, react_format, toolbench, math, "
        "a name that a plugin registers, or FILE.py:function.",
    )
    reward_model: list[str] = flag([], "Sequence classifiers whose first logit is a further reward.")
    reward_model_plugin: list[str] = flag([], "For each of them, the rm_plugins entry that calls it.")
    reward_weights: list[float] = flag([], "One weight for each reward, then for each reward model. Default: all 1.")
    cosine_min_len_value_correct: float = flag(1.0, "cosine: the value of a correct completion of no length.")
    cosine_max_len_value_correct: float = flag(0.5, "cosine: the value of a correct one of --cosine_max_len tokens.")
    cosine_min_len_value_wrong: float = flag(-0.5, "cosine: the value of a wrong completion of no length.")
    cosine_max_len_value_wrong: float = flag(0.0, "cosine: the value of a wrong one of --cosine_max_len tokens.")
    cosine_max_len: int = flag(DERIVED, "cosine: the far end. Default: --max_completion_length.", least=1)
    repetition_n_grams: int = flag(3, "repetition: words in an n-gram.", least=1)
    repetition_max_penalty: float = flag(-1.0, "repetition: the value if every n-gram is a repeat.", most=0)
    soft_max_length: int = flag(
        DERIVED, "soft_overlong: the length that scores -1. Default: --max_completion_length.", least=1
    )
    soft_cache_length: int | None = flag(
        None, "soft_overlong: the penalty starts this many tokens before --soft_max_length.", least=1
    )
