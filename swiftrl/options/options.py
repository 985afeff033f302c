"""One flat record of a run's options, and the flag groups that each command has."""

from dataclasses import dataclass, field
from typing import Any

from swiftrl.options import environment
from swiftrl.options.flag import Flag, flags_of, subset
from swiftrl.options.groups.agents import SandboxFlags, SchedulerFlags, ToolFlags
from swiftrl.options.groups.data import DataFlags, PreviewFlags, TemplateFlags
from swiftrl.options.groups.evaluation import (
    BenchmarkFlags,
    CandidateFlags,
    CompareFlags,
    EvalFlags,
    MetricFlags,
    PredictFlags,
    SampleFlags,
)
from swiftrl.options.groups.extensions import ExtensionFlags, LossFlags
from swiftrl.options.groups.inference import (
    BackendFlags,
    CheckpointFlags,
    DecodingFlags,
    DeployFlags,
    ExportFlags,
    GroupFlags,
    InferFlags,
    QuantiseFlags,
)
from swiftrl.options.groups.methods import ChordFlags, GkdFlags, GrpoFlags, PpoFlags, PreferenceFlags, TeacherFlags
from swiftrl.options.groups.model import ModelFlags, SourceFlags, TunerFlags
from swiftrl.options.groups.planning import AutoFlags, PlanFlags
from swiftrl.options.groups.rlhf import MethodFlags, PoolFlags, ReferenceFlags, RewardFlags, RolloutFlags, SamplingFlags
from swiftrl.options.groups.scale import CorrectionFlags, EngineFlags, ParallelFlags, ServerFlags, VllmFlags, ZeroFlags
from swiftrl.options.groups.tasks import TaskFlags, TaskLossFlags
from swiftrl.options.groups.training import CheckingFlags, OutputFlags, SpeedFlags, TrainingFlags
from swiftrl.options.groups.vision import VisionFlags
from swiftrl.options.method_table import METHOD_TABLE, TASKS, MethodSpec, RowKind
from swiftrl.redact import redacted_flag

COMMON = (
    SourceFlags, ModelFlags, TunerFlags, DataFlags, TemplateFlags, VisionFlags, TrainingFlags, SpeedFlags, ZeroFlags,
    ParallelFlags, AutoFlags, OutputFlags, PredictFlags, MetricFlags, BenchmarkFlags, LossFlags, ExtensionFlags,
    TaskFlags, CheckingFlags,
)  # fmt: skip
EPISODES = (SchedulerFlags, ToolFlags, SandboxFlags)
RLHF = (
    PreferenceFlags, ReferenceFlags, RolloutFlags, GrpoFlags, PpoFlags, GkdFlags, SamplingFlags, RewardFlags, PoolFlags,
    ChordFlags, TeacherFlags, *EPISODES, VllmFlags, EngineFlags, CorrectionFlags,
)  # fmt: skip
LOADING = subset(
    "Loading and sampling",
    (ModelFlags, SpeedFlags, TrainingFlags, SamplingFlags),
    "use_cpu quant_method quant_bits bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_compute_dtype model_kwargs "
    "attn_impl experts_impl seed stop_words ddp_timeout",
)
PROMPTING = subset(
    "Rows and prompts",
    (DataFlags, TemplateFlags),
    without="streaming shuffle_buffer_size loss_scale packing packing_length packing_strategy add_non_thinking_prefix "
    "interleave_prob stopping_strategy",
)
IMAGES = subset("Images", (VisionFlags,), "max_pixels processor_kwargs norm_bbox")
SCORING = subset("Rewards", (RewardFlags, PoolFlags), without="offload_reward_model")
PLAYING = subset("Episodes: tools and limits", (ToolFlags,), without="void_turn_filter")
SERVING = subset("vLLM", (EngineFlags,), without="vllm_enable_lora vllm_max_lora_rank")
TEMPLATE = subset(
    "The template and the processor", (TemplateFlags, VisionFlags), "chat_template template processor_kwargs"
)
DEFAULTS = subset("Defaults of each request", (TemplateFlags,), "system enable_thinking")
GENERATING = subset(
    "Sampling, for those evaluations", (SamplingFlags,), without="response_length sampler_merge_weights"
)
BATCHES = subset("Batches", (InferFlags,), "max_batch_size write_batch_size pass_threshold")
COMPARED = subset("Rows and scores", (InferFlags, MetricFlags), "load_data_args metric")
CHOOSING = subset("A score without a reward", (MetricFlags,), "metric")
ASKING = subset(
    "Questions", (TemplateFlags, ServerFlags), "chat_template template system enable_thinking response_prefix api_key"
)
BNB = subset("bitsandbytes", (ModelFlags,), "bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_compute_dtype")
CALIBRATION = subset(
    "Rows for calibration",
    (DataFlags, TemplateFlags),
    "dataset columns dataset_encoding custom_dataset_info dataset_dir dataset_num_proc data_seed strict "
    "external_plugins max_length",
)
OLLAMA = subset("Defaults in the Modelfile", (DecodingFlags, DEFAULTS), without="max_new_tokens")
FORMATS = (QuantiseFlags, BNB, CALIBRATION, OLLAMA)
RUNNING = (SourceFlags, CheckpointFlags, BackendFlags, DecodingFlags, LOADING, IMAGES, SERVING, CheckingFlags)
LENGTH = subset("Long texts, for a --task_type", (TemplateFlags,), "max_length truncation_strategy")
ON_ROWS = (*RUNNING, PROMPTING, SCORING)
AGENTS = (SchedulerFlags, PLAYING, SandboxFlags)
GENERATING_COMMANDS = ("infer", "sample", "compare", "eval")
AFTER_TRAINING: dict[str, tuple[type, ...]] = {
    "infer": (InferFlags, GroupFlags, MetricFlags, *ON_ROWS, *AGENTS, TaskFlags),
    "sample": (SampleFlags, CandidateFlags, CHOOSING, BATCHES, *ON_ROWS, SandboxFlags),
    "compare": (CompareFlags, COMPARED, GroupFlags, BATCHES, *ON_ROWS, *AGENTS),
    "eval": (BenchmarkFlags, EvalFlags, ASKING, *RUNNING),
    "export": (SourceFlags, CheckpointFlags, ExportFlags, *FORMATS, TEMPLATE, TaskFlags, CheckingFlags),
    "deploy": (
        SourceFlags, CheckpointFlags, BackendFlags, ServerFlags, DecodingFlags, DEFAULTS, TEMPLATE, SERVING,
        DeployFlags, TaskFlags, LENGTH, CheckingFlags,
    ),
}  # fmt: skip
FLAG_GROUPS: dict[str, tuple[type, ...]] = {
    "sft": (*COMMON, TaskLossFlags, GENERATING, SCORING),
    "pt": (*COMMON, GENERATING, SCORING),
    "rlhf": (MethodFlags, *COMMON, *RLHF),
    "rollout": (SourceFlags, ServerFlags, EngineFlags, SchedulerFlags, CheckingFlags),
    # `data` takes every training flag, so that a training command can be previewed by changing one word.
    "data": (PreviewFlags, MethodFlags, *COMMON, TaskLossFlags, *RLHF),
    **AFTER_TRAINING,
}
PLANNED_TURNS = 4  # of a multi-turn episode without --max_turns
PLANNED_OBSERVATION = 64, 256  # tokens; between these, the memory plan takes an observation to be as long as a reply
LORA = ("lora", "lora_llm")  # values of --tuner_type
UNRECORDED = ("print_config", "api_key", "hub_token")


def flags_in(*groups: type) -> dict[str, Flag]:
    return {flag.name: flag for group in groups for flag in flags_of(group)}


@dataclass(frozen=True)
class Quantisation:
    """What an export is quantised to. In Options, the same names say how the base is loaded."""

    quant_method: str | None = None
    quant_bits: int | None = None
    bnb_4bit_quant_type: str = "nf4"
    bnb_4bit_use_double_quant: bool = True
    bnb_4bit_compute_dtype: str | None = None


@dataclass(frozen=True)
class Options(
    SourceFlags, ModelFlags, TunerFlags, DataFlags, TemplateFlags, PreviewFlags, TrainingFlags, SpeedFlags,
    OutputFlags, CheckingFlags, MethodFlags, PreferenceFlags, ReferenceFlags, RolloutFlags, GrpoFlags, PpoFlags,
    GkdFlags, SamplingFlags, RewardFlags, VisionFlags, ZeroFlags, VllmFlags, EngineFlags, CorrectionFlags, ServerFlags,
    AutoFlags, PlanFlags, PoolFlags, TeacherFlags, CheckpointFlags, BackendFlags, InferFlags, ExportFlags,
    SchedulerFlags, ToolFlags, SandboxFlags, MetricFlags, PredictFlags, BenchmarkFlags, EvalFlags, SampleFlags,
    QuantiseFlags, DeployFlags, ParallelFlags, TaskFlags, TaskLossFlags, LossFlags, ExtensionFlags, ChordFlags,
):  # fmt: skip
    """All flags in one flat record, because args.json is flat and reward plugins read them as `args.<flag>`.

    A function that resolves a flag, or learns something of the model, device or data, returns a new record.
    """

    command: str = "sft"
    given: frozenset[str] = frozenset()  # the flags that the user set
    config_file: str | None = None
    words: tuple[str, ...] = ()  # the command line
    chosen: str = ""  # the flags that --auto_parallel added
    context_limit: int | None = None  # --max_model_len, where an adapter's own length sets its RoPE scaling
    planned_share: float = 0.4  # of GPU memory, for a colocated vLLM without --vllm_gpu_memory_utilization
    downloaded: dict[str, str] = field(default_factory=dict)  # maps each downloaded adapter's folder to its hub id
    served_adapters: dict[str, str] = field(default_factory=dict)  # each one's folder by name, if deploy has several
    target: Quantisation = Quantisation()
    needs_weights: bool = True  # false for `plan` and `data`, which download no weights
    continued_run: str | None = None  # the run folder that `--resume_from_checkpoint auto` found
    data_fingerprint: str | None = None  # of the rows' tokens and columns
    target_fingerprint: str | None = None  # of their labels, loss weights and media
    template_time: str | None = None  # the current time as the chat template sees it, in ISO format
    has_audio: bool = False  # in the data; only then do the --freeze_* flags apply to the audio parts
    template_for_media: bool = False  # for an embedding that nothing has told whether to use the chat template
    is_thinker: bool = False  # the model is the part of an Omni model that writes text
    trained_on_reasoning: bool = False  # true of this run or of its checkpoint; thinking is then on at inference
    template_decides_thinking: bool = False  # true for checkpoints whose args.json has no `preserve_thinking`

    @property
    def trains(self) -> bool:
        return self.command not in AFTER_TRAINING

    @property
    def has_task(self) -> bool:
        """Whether the model classifies, embeds or reranks, and so writes no text."""
        return self.task_type in TASKS

    @property
    def has_adapters(self) -> bool:
        return self.tuner_type != "full"

    @property
    def method(self) -> str:
        if self.has_task:
            return self.task_type
        if self.command in GENERATING_COMMANDS:
            return "infer"
        return self.rlhf_type if self.command == "rlhf" or "rlhf_type" in self.given else "sft"

    @property
    def spec(self) -> MethodSpec:
        return METHOD_TABLE[self.method]

    @property
    def has_rewards(self) -> bool:
        return self.spec.has_rewards

    @property
    def calls_rewards(self) -> bool:
        """In training: to learn from them, or only to score an evaluation's completions."""
        return self.has_rewards or self.predict_with_generate

    @property
    def scores_completions(self) -> bool:
        return bool(self.reward_funcs or self.reward_model or self.metric or self.has_agent)

    @property
    def generates_in_evaluation(self) -> bool:
        return self.predict_with_generate or self.eval_use_evalscope

    @property
    def runs_on_ranks(self) -> bool:
        """Whether there is a process group, which a colocated vLLM then joins."""
        return self.trains or self.world_size > 1

    @property
    def has_sampler(self) -> bool:
        return self.lmbda > 0 if self.spec.has_teacher else self.spec.has_sampler

    @property
    def has_teacher(self) -> bool:
        names_one = self.teacher_model or self.teacher_adapters or self.teacher_model_server
        return "teacher_model" in self.spec.flags and bool(names_one)

    @property
    def loads_teacher(self) -> bool:
        return self.has_teacher and not self.teacher_model_server

    @property
    def teacher_samples(self) -> bool:
        return self.spec.has_teacher and self.seq_kd and self.lmbda < 1

    @property
    def samples_completions(self) -> bool:
        """From the policy, or from the teacher."""
        return self.has_sampler or self.teacher_samples

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment or self.tool_config_path or self.mcp_servers)

    @property
    def has_agent(self) -> bool:
        """Whether a completion is a multi-turn episode."""
        return self.has_tools or bool(self.multi_turn_scheduler)

    @property
    def episode_length(self) -> int:
        """The tokens that are expected to follow a prompt at most."""
        if not self.has_agent or self.completion_length_limit_scope == "total":
            return self.max_completion_length
        turns = self.max_turns or PLANNED_TURNS
        least, most = PLANNED_OBSERVATION
        observations = (turns - 1) * min(max(least, self.max_completion_length), most, self.max_observation_length)
        return min(
            turns * self.max_completion_length + observations, (self.max_length or 2**31) + self.max_completion_length
        )

    @property
    def has_reference(self) -> bool:
        """With rewards, the reference is only for the KL term, which may be off."""
        return self.spec.has_reference and (not self.has_rewards or self.kl_weight > 0)

    @property
    def precomputes_reference(self) -> bool:
        return self.precompute_ref_log_probs and "precompute_ref_log_probs" in self.spec.flags

    @property
    def names_reference(self) -> bool:
        """Whether swiftrl loads the reference as a separate model, from --ref_model and --ref_adapters.

        TRL loads full tuning's reference, unless that must first be given a longer context, or be sharded or split.
        """
        is_split = self.fsdp or self.sequence_parallel_size * self.expert_parallel_size > 1
        is_changed = self.rope_scaling or self.is_thinker or is_split
        not_by_trl = self.ref_adapters or (is_changed and self.has_reference)
        return bool(self.ref_model or (not_by_trl and self.tuner_type == "full"))

    @property
    def trl_prepares_reference(self) -> bool:
        """Under expert parallelism DeepSpeed refuses the bfloat16 config that TRL would give a model of its own."""
        return self.has_reference and not (self.expert_parallel_size > 1 and self.tuner_type == "full")

    @property
    def keeps_base(self) -> bool:
        """Whether switching off the new adapters gives back the model as it was before training."""
        return self.lora_bias == "none" and self.init_weights in ("true", "gaussian", "orthogonal")

    @property
    def kl_weight(self) -> float:
        return self.kl_coef if self.spec.has_critic else self.beta

    @property
    def data_method(self) -> str:
        """The method whose row format the data must have. GKD that only samples needs only prompts, as GRPO does."""
        return "grpo" if self.spec.has_teacher and (self.lmbda == 1 or self.seq_kd) else self.method

    @property
    def row_kind(self) -> RowKind:
        return METHOD_TABLE[self.data_method].rows

    @property
    def micro_batch_term(self) -> str | None:
        """The name of a loss term that is computed per micro-batch, if any. It forbids resizing the micro-batches."""
        if self.spec.micro_batch_term:
            return self.spec.micro_batch_term
        flags, losses = self.spec.flags, set(self.loss_type)
        has_nll_weight = any(getattr(self, name) for name in ("cpo_alpha", "rpo_alpha") if name in flags)
        terms = {
            "the NLL term": has_nll_weight or "sft" in losses,
            "the loss": losses & {"aot", "aot_unpaired", "bnpo", "real"},
            "--top_entropy_quantile": "top_entropy_quantile" in flags and self.top_entropy_quantile < 1,
            "load balancing": self.router_aux_loss_coef and not self.packing,
        }
        return next((name for name, present in terms.items() if present), None)

    @property
    def has_token_budget(self) -> bool:
        """Whether swiftrl may size micro-batches in tokens. Not if the loss needs full logits."""
        return not (self.micro_batch_term or self.router_aux_loss_coef or self.needs_full_logits)

    @property
    def has_plugin_loss(self) -> bool:
        return self.command != "rlhf" and not set(self.loss_type) <= set(self.spec.losses)

    @property
    def needs_full_logits(self) -> bool:
        return bool(self.label_smoothing_factor) or (self.has_plugin_loss and not self.has_task)

    @property
    def world_size(self) -> int:
        return environment.world_size()

    @property
    def parallel_sizes(self) -> tuple[int, int, int]:
        """Sequence, tensor and expert."""
        return self.sequence_parallel_size, self.deepspeed_autotp_size, self.expert_parallel_size

    @property
    def splits_layers(self) -> bool:
        """Whether ranks hold parts of layers, under tensor or expert parallelism."""
        return self.deepspeed_autotp_size * self.expert_parallel_size > 1

    @property
    def context_cap(self) -> int | None:
        """The user's limit on the context's size."""
        return self.context_limit or self.max_model_len

    @property
    def model_parallel_size(self) -> int:
        """The ranks that run each micro-batch together."""
        return self.sequence_parallel_size * self.deepspeed_autotp_size

    @property
    def loading_ranks(self) -> int:
        """The ranks that load rows of their own, as in ms-swift. With rollouts all do, so that all sample and score."""
        return self.world_size if self.has_rewards else max(1, self.world_size // self.model_parallel_size)

    @property
    def global_batch(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.loading_ranks

    @property
    def engine(self) -> str | None:
        """Where vLLM samples: colocate or server. None if it does not."""
        return self.vllm_mode if self.use_vllm and self.has_sampler else None

    @property
    def has_validation(self) -> bool:
        return bool(self.val_dataset or self.split_dataset_ratio or self.val_size)

    @property
    def evaluates(self) -> bool:
        return self.has_validation or self.eval_use_evalscope

    @property
    def unfrozen_parts(self) -> set[str]:
        """The parts of a vision-language model that no --freeze_* flag freezes."""
        parts = {part for part in ("vit", "aligner", "llm") if not getattr(self, f"freeze_{part}")}
        return parts | {f"audio_{part}" for part in parts - {"llm"} if self.has_audio}

    def as_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in flags_in(*FLAG_GROUPS[self.command]) if name not in UNRECORDED}
        if "loss_type" in values and len(self.loss_type) < 2:  # as ms-swift writes it
            values["loss_type"] = next(iter(self.loss_type), None)
        if self.command == "export":
            values |= vars(self.target)
        if self.auto_parallel:
            values["auto_parallel_flags"] = self.chosen
        values = {name: redacted_flag(name, value) for name, value in values.items()}
        ranks = {"world_size": self.world_size, "loading_ranks": self.loading_ranks}
        return {"command": self.command, **values, **ranks, "env": environment.media_settings()}
