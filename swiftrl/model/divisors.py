"""Over how many ranks a model's rows, layers and experts can be split. It reads a model that has no weights."""

import math
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from swiftrl.errors import require
from swiftrl.model import families
from swiftrl.model.parts import text_part
from swiftrl.options.options import Options
from swiftrl.options.parallel import nearest


@dataclass(frozen=True)
class Divisors:
    """Each size must divide its count. A count of 1 means that the model cannot be split in that way."""

    heads: int  # of the attention layers, and the heads and channels of recurrent layers
    key_heads: int  # for tensor parallelism
    experts: int
    row_obstacle: str | None = None  # why a row cannot be split

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Divisors":
        config, text = model.config.get_text_config(), text_part(model)
        obstacle = families.packing_obstacle(text, config)
        if families.rope_follows_length(text):
            obstacle = "its rotary embedding depends on the length of the row"
        layers = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]
        counts = [getattr(layer, "num_attention_heads", 1) for layer in layers]
        for mixer in filter(families.recurrent_kind, text.modules()):
            counts += [child.in_channels for child in mixer.children() if isinstance(child, nn.Conv1d)]
            counts += [len(mixer.A_log)] if hasattr(mixer, "A_log") else []
        experts = [len(weight) for name, weight in text.named_parameters() if name.endswith("experts.down_proj")]
        return cls(
            1 if obstacle else math.gcd(*counts),
            config.num_key_value_heads if config.model_type in families.TENSOR_PARALLEL else 1,
            math.gcd(*experts) if config.model_type in families.EXPERT_PARALLEL and experts else 1,
            obstacle,
        )

    def allow(self, sequence: int, tensor: int, expert: int) -> bool:
        return not (self.key_heads % tensor or self.heads % (sequence * tensor) or self.experts % expert)


def check_divisors(options: Options, model: PreTrainedModel) -> None:
    sequence, tensor, expert = options.parallel_sizes
    if sequence == tensor == expert == 1:
        return
    own, ranks, kind = Divisors.of(model), options.world_size, model.config.get_text_config().model_type
    for flag, size, tested in (
        ("deepspeed_autotp_size", tensor, families.TENSOR_PARALLEL),
        ("expert_parallel_size", expert, families.EXPERT_PARALLEL),
    ):
        require(
            size == 1 or kind in tested,
            f"--{flag} is for {', '.join(tested)}, and this model is {kind}. Use --fsdp fsdp2 or --deepspeed zero3.",
        )
    require(
        sequence == 1 or not own.row_obstacle,
        f"--sequence_parallel_size cannot split this model's rows: {own.row_obstacle}. Leave it out.",
    )
    for flag, size, count, what, room in (
        ("deepspeed_autotp_size", tensor, own.key_heads, "key heads", ranks),
        ("sequence_parallel_size", sequence, own.heads // tensor, "heads" + " a rank" * (tensor > 1), ranks // tensor),
        ("expert_parallel_size", expert, own.experts, "experts", ranks),
    ):
        require(
            size == 1 or count % size == 0,
            f"--{flag} {size} does not divide the model's {count} {what}. Use {nearest(size, math.gcd(count, room))}.",
        )
