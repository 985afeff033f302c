"""A model's language head, for TRL's chunked kernels. Neither builds all tokens' logits at once."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from trl.kernels import ChunkedLogProbFunction
from trl.kernels.chunked_divergence import VOCAB_CHUNK_SIZE, ChunkedDivergenceFunction

from swiftrl.model import shards

NEVER = -1e4  # the logit of a token that a model lacks


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor | None
    scale: float
    cap: float | None

    @classmethod
    def of(cls, model: Any) -> "Head":
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        return cls(layer.weight, layer.bias, _logit_scale(config), getattr(config, "final_logit_softcapping", None))

    def copy(self, size: int) -> "Head":
        """Whole on this rank, for this many tokens. Models of one family pad their vocabularies differently."""
        with shards.gathered([self.weight, self.bias]):
            extra = size - len(self.weight)
            bias = self.weight.new_zeros(len(self.weight)) if self.bias is None and extra > 0 else self.bias
            weight = pad(self.weight.detach(), (0, 0, 0, extra))
            bias = None if bias is None else pad(bias.detach(), (0, extra), value=NEVER)
            for tensor in (weight, bias) if shards.is_sharded(self.weight) else ():
                if tensor is not None:  # under ZeRO-3 the kernels ask each weight whether it is whole
                    vars(tensor)["ds_status"] = vars(self.weight)["ds_status"]
        return replace(self, weight=weight, bias=bias)

    def log_probs(self, states: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        return ChunkedLogProbFunction.apply(
            states, self.weight, self.bias, targets, temperature, VOCAB_CHUNK_SIZE, self.cap, self.scale,
            ("log_probs",), None, None,
        )[0]  # fmt: skip

    def divergence(self, states: Tensor, teacher: "Head", theirs: Tensor, beta: float, temperature: float) -> Tensor:
        """For each token: the forward KL at `beta` 0, the reverse at 1, and Jensen-Shannon's in between."""
        return ChunkedDivergenceFunction.apply(
            states, self.weight, self.bias, theirs, teacher.weight, teacher.bias, float(beta), temperature, self.scale,
            self.cap, teacher.scale, teacher.cap,
        )[0]  # fmt: skip


def _logit_scale(config: Any) -> float:
    if divisor := getattr(config, "logits_scaling", None):
        return divisor if config.model_type == "hyperclovax" else 1 / divisor
    factors = (getattr(config, name, None) for name in ("logit_scale", "output_multiplier", "lm_head_multiplier"))
    return next(filter(None, factors), 1.0)
