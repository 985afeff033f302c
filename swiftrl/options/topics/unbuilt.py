"""Flags that parse and resolve, so that a command can be checked, but whose features are not built.

A real run stops by name if one of them is moved off its default.
"""

from swiftrl.options.flag import flag, topic


@topic
class PartialResumeFlags:
    """Partial resuming (not built: a run stops on this)"""

    resume_only_model: bool = flag(False, "Resume the weights and the place in the data, but not the optimizer.")


@topic
class FurtherMethodFlags:
    """Further methods and losses (not built: a run stops on these)"""

    ref_model: str | None = flag(None, "Another reference model.")
    ref_adapters: list[str] = flag([], "The reference's adapters. Those of --adapters are the default, and do run.")
    reward_adapters: list[str] = flag([], "The reward model's adapters.")
    loss_weights: list[float] = flag([], "DPO: one weight for each --loss_type.")
    rpo_alpha: float | None = flag(None, "DPO: weight of the chosen replies' NLL.", least=0)
    label_smoothing: float = flag(0, "DPO: the chance that a preference is wrong.", least=0, below=1)
    ld_alpha: float | None = flag(None, "DPO: weight of the tokens beyond the shorter reply.", least=0)
    cpo_alpha: float = flag(1, "CPO and SimPO: weight of the NLL term.", least=0)
    simpo_gamma: float = flag(1, "SimPO: the target margin.")
    desirable_weight: float = flag(1, "KTO: weight of desirable rows.", least=0)
    undesirable_weight: float = flag(1, "KTO: weight of undesirable rows.", least=0)
    center_rewards_coefficient: float | None = flag(None, "Reward model: the pull of rewards toward zero.", least=0)
    num_ppo_epochs: int = flag(4, "PPO: passes over a rollout.", least=1)
    num_mini_batches: int = flag(1, "PPO: updates in each pass.", least=1)
    kl_coef: float = flag(0.05, "PPO: the KL penalty.", least=0)
    cliprange: float = flag(0.2, "PPO: the policy's clip range.", least=0)
    cliprange_value: float = flag(0.2, "PPO: the critic's clip range.", least=0)
    vf_coef: float = flag(0.1, "PPO: weight of the critic's loss.", least=0)
    gamma: float = flag(1, "PPO: the discount.", least=0, most=1)
    lam: float = flag(0.95, "PPO: GAE's lambda.", least=0, most=1)
    whiten_rewards: bool = flag(False, "PPO: standardise rewards.")
    missing_eos_penalty: float | None = flag(None, "PPO: the cost of a reply that does not end.")
    local_rollout_forward_batch_size: int = flag(64, "PPO: rows in a rollout's scoring pass.", least=1)
    num_sample_generations: int = flag(10, "PPO: times to show samples.", least=0)
    teacher_model: str | None = flag(None, "GKD: the teacher.")
    teacher_deepspeed: str | None = flag(None, "GKD: the teacher's ZeRO setting.")
    offload_teacher_model: bool = flag(False, "GKD: keep the teacher on the CPU between uses.")
    teacher_adapters: list[str] = flag([], "GKD: the teacher's adapters.")
    teacher_model_server: str | None = flag(None, "GKD: the URL of a teacher that is served elsewhere.")
    teacher_kl_coef: float = flag(1, "GRPO with a teacher: weight of the KL to it.", least=0)
    gkd_logits_topk: int | None = flag(None, "GKD: compare only the teacher's likeliest tokens.", least=1)
    seq_kd: bool = flag(False, "GKD: learn from replies that the teacher samples.")
    lmbda: float = flag(0.5, "GKD: share of batches that the student samples.", least=0, most=1)
    sft_alpha: float = flag(0, "GKD: weight of an added SFT loss.", least=0)
    advantage_estimator: str = flag("grpo", "GRPO: the baseline.", choices=("grpo", "rloo", "reinforce_plus_plus"))
    scale_rewards: str = flag(
        "group",
        "GRPO: the spread that advantages are divided by.",
        choices=("group", "batch", "none", "gdpo"),
        synonyms={"true": "group", "false": "none"},
    )
    kl_in_reward: bool = flag(False, "GRPO: subtract the KL term from the reward, not the loss.")
    importance_sampling_level: str = flag(
        "token", "GRPO: sequence is GSPO.", choices=("token", "sequence", "sequence_token")
    )
    delta: float | None = flag(None, "GRPO: a second cap on the probability ratio.", above=0)
    dynamic_sample: bool = flag(False, "GRPO: replace groups whose rewards are all equal.")
    max_resample_times: int = flag(3, "GRPO: rounds of that.", least=0)
    overlong_filter: bool = flag(False, "GRPO: do not learn from truncated completions.")
    top_entropy_quantile: float = flag(1, "GRPO: learn only this share of tokens, by entropy.", least=0, most=1)
    tau_pos: float = flag(1, "SAPO: temperature for positive advantages.", above=0)
    tau_neg: float = flag(1.05, "SAPO: temperature for the others.", above=0)
    real_tau: float = flag(0.5, "REAL: the temperature.", above=0)
    fipo_decay_rate: float = flag(32, "FIPO: half-life, in tokens, of later tokens' influence.", above=0)
    off_policy_sequence_mask_delta: float | None = flag(None, "GRPO: mask bad completions that have drifted this far.")
    sync_ref_model: bool = flag(False, "Move the reference toward the policy now and then.")
    ref_model_sync_steps: int = flag(512, "Steps between those moves.", least=1)
    ref_model_mixup_alpha: float = flag(0.6, "How far each goes.", least=0, most=1)
