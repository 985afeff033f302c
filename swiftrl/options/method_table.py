"""What each method needs. It imports no torch, so that flags and data can be checked quickly.

To add an --rlhf_type, write its class in swiftrl/methods, and give it a row in `METHOD_TABLE`.
"""

from dataclasses import dataclass
from typing import Literal

from swiftrl.options.flag import flags_of
from swiftrl.options.groups.methods import ChordFlags, GkdFlags, GrpoFlags, PpoFlags, TeacherFlags

RowKind = Literal["conversations", "labelled", "pairs", "prompts", "texts"]


@dataclass(frozen=True)
class MethodSpec:
    path: str  # of its class, which is imported only when it trains
    rows: RowKind
    losses: tuple[str, ...] = ()  # the choices of --loss_type, with the default first
    flags: tuple[str, ...] = ()  # those that it reads and some other methods do not, beside sampling and rewards
    needs_beta: bool = False  # true if it learns nothing with --beta 0
    micro_batch_term: str | None = None  # the name of a term of its loss that is always computed per micro-batch

    has_reference: bool = False
    has_sampler: bool = False
    has_rewards: bool = False
    has_teacher: bool = False
    has_critic: bool = False
    has_score_head: bool = False

    # The defaults of the flags with these names.
    beta: float = 0.1
    lora_dropout: float = 0.0
    loss_scale: str = "last_round"
    truncation_strategy: str = "delete"
    num_generations: int = 8


def _names(group: type) -> tuple[str, ...]:
    return tuple(flag.name for flag in flags_of(group))


DPO_LOSSES = (
    "sigmoid", "hinge", "ipo", "robust", "exo_pair", "nca_pair", "bco_pair", "sppo_hard", "aot", "aot_unpaired",
    "apo_zero", "apo_down", "discopop", "sft",
)  # fmt: skip
DPO_FLAGS = ("loss_weights", "rpo_alpha", "ld_alpha", "discopop_tau", "precompute_ref_log_probs", "label_smoothing")
CPO_FLAGS = ("label_smoothing", "cpo_alpha", "simpo_gamma")
REFERENCE_FREE = "swiftrl.methods.reference_free:ReferenceFreePreference"
TASK = "swiftrl.methods.task:TaskMethod"
EMBEDDING_LOSSES = ("infonce", "cosine_similarity", "contrastive", "online_contrastive")
RERANKER_LOSSES = ("pointwise_reranker", "listwise_reranker")

METHOD_TABLE = {
    "sft": MethodSpec(
        "swiftrl.methods.sft:Sft", "conversations", ("cross_entropy",), lora_dropout=0.05, loss_scale="default",
    ),
    "infer": MethodSpec("", "prompts", has_sampler=True),  # it trains nothing, but reads rows and samples
    "dpo": MethodSpec(
        "swiftrl.methods.dpo:Dpo", "pairs", DPO_LOSSES, flags=(*DPO_FLAGS, "beta"), needs_beta=True, has_reference=True,
    ),
    "kto": MethodSpec(
        "swiftrl.methods.kto:Kto", "labelled", ("kto",), flags=("desirable_weight", "undesirable_weight", "beta"),
        needs_beta=True, micro_batch_term="KTO's KL", has_reference=True,
    ),
    "orpo": MethodSpec(REFERENCE_FREE, "pairs", flags=("beta",), micro_batch_term="the NLL term", loss_scale="default"),
    "simpo": MethodSpec(REFERENCE_FREE, "pairs", ("simpo",), flags=(*CPO_FLAGS, "beta"), needs_beta=True, beta=2.0),
    "cpo": MethodSpec(
        REFERENCE_FREE, "pairs", ("sigmoid", "hinge", "ipo", "simpo"), flags=(*CPO_FLAGS, "beta"), needs_beta=True,
    ),
    "rm": MethodSpec(
        "swiftrl.methods.rm:RewardModelling", "pairs", flags=("center_rewards_coefficient",), has_score_head=True,
    ),
    "grpo": MethodSpec(
        "swiftrl.methods.grpo:Grpo", "prompts", ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "fipo", "real"),
        flags=(*_names(GrpoFlags), *_names(ChordFlags), *_names(TeacherFlags), "offload_ref_model", "beta"),
        has_reference=True, has_sampler=True, has_rewards=True, beta=0.04, truncation_strategy="left",
    ),
    "ppo": MethodSpec(
        "swiftrl.methods.ppo:Ppo", "prompts", flags=(*_names(PpoFlags), "offload_ref_model"),
        has_reference=True, has_sampler=True, has_rewards=True, has_critic=True, num_generations=1,
    ),
    "gkd": MethodSpec(
        "swiftrl.methods.gkd:Gkd", "conversations", flags=(*_names(GkdFlags), *_names(TeacherFlags), "beta"),
        has_sampler=True, has_teacher=True, beta=0.5,
    ),
    "seq_cls": MethodSpec(TASK, "texts", ("cross_entropy",), has_score_head=True, lora_dropout=0.05),
    "embedding": MethodSpec(TASK, "texts", EMBEDDING_LOSSES, lora_dropout=0.05),
    "reranker": MethodSpec(TASK, "texts", RERANKER_LOSSES, has_score_head=True, lora_dropout=0.05),
    "generative_reranker": MethodSpec(TASK, "texts", RERANKER_LOSSES, lora_dropout=0.05),
}  # fmt: skip
TASKS = tuple(name for name, spec in METHOD_TABLE.items() if spec.path == TASK)
RLHF_TYPES = tuple(name for name in METHOD_TABLE if name not in ("sft", "infer", *TASKS))
