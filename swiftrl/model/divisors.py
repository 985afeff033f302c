"""Over how many ranks a model's rows, layers and experts can be split. It reads a model that has no weights."""

import math
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from swiftrl.errors import require
from swiftrl.model import families
from swiftrl.model.parts import text_part
from swiftrl.model.source import ModelSource
from swiftrl.options.options import Options
from swiftrl.options.parallel import SIZES, nearest

QUANTISED = "its weights are stored quantised"


@dataclass(frozen=True)
class Divisor:
    count: int  # which the number of ranks must divide
    what: str = ""
    obstacle: str | None = None  # why the model cannot be split in this way at all

    @classmethod
    def none(cls, obstacle: str) -> "Divisor":
        return cls(1, obstacle=obstacle)


@dataclass(frozen=True)
class Divisors:
    sequence: Divisor
    tensor: Divisor
    expert: Divisor
    is_quantised: bool

    @classmethod
    def of(cls, options: Options, source: ModelSource, model: PreTrainedModel) -> "Divisors":
        """The weights of `model` that the run freezes must be frozen already."""
        text = text_part(model)
        if source.quantisation:
            return cls(_heads(text), Divisor.none(QUANTISED), Divisor.none(QUANTISED), is_quantised=True)
        return cls(_heads(text), _key_heads(text), _experts(options, text), is_quantised=False)

    def allow(self, sequence: int, tensor: int, expert: int) -> bool:
        splits_heads = sequence == 1 or self.sequence.count % (sequence * tensor) == 0
        return splits_heads and self.tensor.count % tensor == self.expert.count % expert == 0


def check_divisors(options: Options, source: ModelSource, model: PreTrainedModel) -> None:
    require(not (options.fsdp and source.quantisation), f"--fsdp cannot shard this model: {QUANTISED}. Leave it out.")
    if options.parallel_sizes == (1, 1, 1):
        return
    own, ranks, tensor = Divisors.of(options, source, model), options.world_size, options.deepspeed_autotp_size
    # Tensor parallelism has already split the heads and the ranks that sequence parallelism splits further.
    checked = (own.sequence, tensor), (own.tensor, 1), (own.expert, 1)
    for flag, size, (divisor, taken) in reversed(list(zip(SIZES, options.parallel_sizes, checked, strict=True))):
        if size == 1:
            continue
        instead = "Leave it out" if flag == SIZES[0] else "Use --fsdp fsdp2 or --deepspeed zero3 instead"
        require(not divisor.obstacle, f"--{flag} cannot split this model: {divisor.obstacle}. {instead}.")
        count = divisor.count // taken
        require(
            count % size == 0,
            f"--{flag} {size} does not divide {count}, which follows from the model's {divisor.what}. "
            f"Use {nearest(size, math.gcd(count, ranks // taken))}.",
        )


def _heads(text: PreTrainedModel) -> Divisor:
    config = text.config
    if obstacle := families.packing_obstacle(text, config):
        return Divisor.none(obstacle)
    if families.rope_follows_length(text):
        return Divisor.none("its rotary embedding depends on the length of the row")
    layers = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]
    counts = [getattr(layer, "num_attention_heads", 1) for layer in layers]
    for mixer in filter(families.recurrent_kind, text.modules()):
        counts += [child.in_channels for child in mixer.children() if isinstance(child, nn.Conv1d)]
        counts += [len(mixer.A_log)] if hasattr(mixer, "A_log") else []  # one for each head
    return Divisor(math.gcd(*counts), "number of heads")


def _key_heads(text: PreTrainedModel) -> Divisor:
    if (kind := text.config.model_type) not in families.TENSOR_PARALLEL:
        return Divisor.none(f"it is a {kind}, and only {', '.join(families.TENSOR_PARALLEL)} are tested")
    return Divisor(text.config.num_key_value_heads, "number of key heads")


def _experts(options: Options, text: PreTrainedModel) -> Divisor:
    experts = [weight for name, weight in text.named_parameters() if name.endswith("experts.down_proj")]
    if (kind := text.config.model_type) not in families.EXPERT_PARALLEL or not experts:
        return Divisor.none(f"it is a {kind}, and only the mixtures {', '.join(families.EXPERT_PARALLEL)} are tested")
    if options.router_aux_loss_coef and kind in families.WITHOUT_SPLIT_ROUTER_LOGITS:
        return Divisor.none("its router would then give no logits for --router_aux_loss_coef")
    if options.tuner_type == "full" and not any(weight.requires_grad for weight in experts):
        return Divisor.none("DeepSpeed needs some experts to train, and all are frozen")
    return Divisor(math.gcd(*map(len, experts)), "number of experts")
