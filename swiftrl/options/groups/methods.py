"""The flags of single methods."""

from swiftrl.options.flag import DERIVED, flag, flag_group


@flag_group
class PreferenceFlags:
    """Preferences: DPO, KTO, CPO, SimPO and reward models"""

    loss_weights: list[float] = flag([], "DPO: one weight for each --loss_type.")
    rpo_alpha: float | None = flag(None, "DPO: weight of the chosen responses' NLL.", least=0)
    label_smoothing: float = flag(0, "DPO, CPO and SimPO: the chance that a preference is wrong.", least=0, below=1)
    discopop_tau: float = flag(0.05, "DPO: the temperature of the discopop loss.", above=0)
    ld_alpha: float | None = flag(None, "DPO: weight of the tokens beyond the shorter response.", least=0)
    cpo_alpha: float = flag(1, "CPO and SimPO: weight of the chosen responses' NLL.", least=0)
    simpo_gamma: float = flag(1, "SimPO: the target margin.")
    desirable_weight: float = flag(1, "KTO: weight of desirable rows.", least=0)
    undesirable_weight: float = flag(1, "KTO: weight of undesirable rows.", least=0)
    center_rewards_coefficient: float | None = flag(None, "rm: the pull of rewards toward zero.", least=0)


@flag_group
class GrpoFlags:
    """GRPO"""

    advantage_estimator: str = flag("grpo", "The baseline.", choices=("grpo", "rloo", "reinforce_plus_plus"))
    scale_rewards: str = flag(
        DERIVED,
        "The std that advantages are divided by. Default: group; none for rloo, batch for reinforce_plus_plus.",
        choices=("group", "batch", "none", "gdpo"),
        synonyms={"true": "group", "false": "none"},
    )
    kl_in_reward: bool = flag(
        DERIVED, "Subtract the KL term from the reward, not the loss. Default: true, but for the grpo estimator."
    )
    importance_sampling_level: str = flag(
        "token", "The ratio's level; sequence is GSPO.", choices=("token", "sequence", "sequence_token")
    )
    dynamic_sample: bool = flag(False, "Replace groups whose rewards are all equal with groups for other prompts.")
    max_resample_times: int = flag(3, "Further rollouts that --dynamic_sample may take.", least=0)
    top_entropy_quantile: float = flag(1, "Learn only this share of tokens, by entropy.", least=0, most=1)
    tau_pos: float = flag(1, "sapo: the temperature for positive advantages.", above=0)
    tau_neg: float = flag(1.05, "sapo: the temperature for negative advantages.", above=0)
    fipo_decay_rate: float = flag(32, "fipo: half-life, in tokens, of later tokens' influence.", above=0)
    fipo_clip_range: float | None = flag(0.2, "fipo: how far a token's weight may be from 1; 0 for no limit.", least=0)
    fipo_clip_high_only: bool = flag(True, "fipo: keep every weight at 1 or more.")
    fipo_safety_threshold: float | None = flag(
        4, "fipo: above this ratio, a token with a negative advantage gets a weight from 0.8 to 1.", above=0
    )
    teacher_kl_coef: float = flag(1, "With a teacher: weight of its log-ratio in each token's advantage.", least=0)
    real_tau: float = flag(0.5, "real: the temperature.", above=0)


@flag_group
class PpoFlags:
    """PPO"""

    num_ppo_epochs: int = flag(4, "Passes over a rollout.", least=1)
    num_mini_batches: int = flag(1, "Optimizer steps in each PPO epoch.", least=1)
    kl_coef: float = flag(0.05, "The penalty on each token's log-ratio to the reference.", least=0)
    cliprange: float = flag(0.2, "The policy's clip range.", least=0)
    cliprange_value: float = flag(0.2, "The critic's clip range.", least=0)
    vf_coef: float = flag(0.1, "Weight of the critic's loss.", least=0)
    gamma: float = flag(1, "The discount.", least=0, most=1)
    lam: float = flag(0.95, "GAE's lambda.", least=0, most=1)
    whiten_rewards: bool = flag(False, "Scale the tokens' rewards to unit variance. Advantages always are.")
    missing_eos_penalty: float | None = flag(None, "Subtracted from the reward of a truncated completion.")
    critic_model: str | None = flag(
        None, "What the critic starts from. Default: a lone reward model with the policy's tokens, else the policy."
    )
    critic_learning_rate: float | None = flag(None, "The critic's rate. Default: --learning_rate.", least=0)
    ptx_dataset: list[str] = flag([], "Texts or conversations whose pre-training loss is mixed in.")
    ptx_coef: float = flag(0.05, "Weight of the --ptx_dataset loss.", least=0)
    local_rollout_forward_batch_size: int = flag(64, "Not applied: training's micro-batches are used.", least=1)
    num_sample_generations: int = flag(10, "Not applied: --log_completions shows samples.", least=0)


@flag_group
class TeacherFlags:
    """The teacher: GKD and GRPO"""

    teacher_model: str | None = flag(
        None, "The teacher, which needs the student's vocabulary; or its name on the server."
    )
    teacher_adapters: list[str] = flag([], "The teacher's LoRA adapter.")
    offload_teacher_model: bool = flag(False, "Keep the teacher on the CPU between uses. GKD needs its LM head.")
    teacher_model_server: str | None = flag(None, "The teacher's URL, from `swiftrl deploy` or `vllm serve`.")
    teacher_deepspeed: str | None = flag(None, "A ZeRO setting for the teacher that differs from --deepspeed.")


@flag_group
class GkdFlags:
    """GKD"""

    gkd_logits_topk: int | None = flag(None, "Compare only the teacher's k likeliest tokens.", least=2)
    seq_kd: bool = flag(False, "In place of the data's responses, learn from completions that the teacher samples.")
    lmbda: float = flag(0.5, "Share of steps that learn from the student's own samples.", least=0, most=1)
    sft_alpha: float = flag(0, "Weight of an SFT loss, added in the steps that use the data's responses.", least=0)


@flag_group
class ChordFlags:
    """GRPO: CHORD, which mixes in an SFT loss"""

    chord_sft_dataset: list[str] = flag([], "Conversations to learn too: the loss is (1 - mu) GRPO + mu SFT.")
    chord_sft_per_device_train_batch_size: int | None = flag(
        None, "Its rows for each of the step's micro-batches. Default: --per_device_train_batch_size.", least=1
    )
    chord_mu_warmup_steps: int = flag(0, "The steps in which mu rises from 0 to its peak.", least=0)
    chord_mu_decay_steps: int = flag(200, "The steps in which it then falls, along a cosine.", least=0)
    chord_mu_peak: float = flag(0.9, "The highest mu.", least=0, most=1)
    chord_mu_valley: float = flag(0.05, "The mu that remains.", least=0, most=1)
    chord_enable_phi_function: bool = flag(False, "Weight each SFT token by p (1 - p), where p is its probability.")
